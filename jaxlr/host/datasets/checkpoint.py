"""The checkpoint of `fit_batches`: a JSON file with theta and the options, and with no rows."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlr.host.atomic_file import check_writable, open_atomic
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.batch_source import BatchSource
from jaxlr.host.datasets.checksum import Checksum, RowHasher
from jaxlr.host.family_probe import are_probes_equal, compute_family_probe
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray

FORMAT, VERSION = "jaxlr checkpoint", 2
_MAX_UNRECOGNIZED_BYTES = 2**24  # A wrong path can be that of a large data file.
_FILE_PREFIX = json.dumps({"format": FORMAT}).removesuffix("}").encode()


class FitIdentity(NamedTuple):
    """The data and the options that the result of a fit depends on."""

    options: dict[str, Any]
    family_probe: FloatArray | None
    hasher: RowHasher
    checksum: Checksum


class Checkpoint(NamedTuple):
    identity: FitIdentity
    theta: FloatArray


def build_fit_identity(
    source: BatchSource, dataset: Dataset, spec: ModelSpec, tol: float
) -> FitIdentity:
    """`source` must have completed a pass."""
    assert source.hasher is not None and source.checksum is not None
    options = {
        "family": spec.family.name,
        "l2": spec.l2.tolist(),
        "l1": None if spec.l1 is None else spec.l1.tolist(),
        "intercept": spec.intercept,
        "tol": float(tol),
        "columns": dataset.X.names and [*map(str, dataset.X.names)],
        "classes": None if dataset.classes is None else [*map(str, dataset.classes)],
        "offset": dataset.has_offset or None,  # None equals the missing key of an older file.
    }
    return FitIdentity(options, compute_family_probe(spec.family), source.hasher, source.checksum)


def write_checkpoint(path: str | PathLike[str], identity: FitIdentity, theta: FloatArray) -> None:
    content = {
        "format": FORMAT,
        "version": VERSION,
        "options": identity.options,
        "theta": theta.tolist(),
        "probe": identity.hasher.factors.tolist(),
        "limit": min(identity.hasher.max_projection, 1e308),
        "fingerprint": identity.checksum,
    }
    if identity.family_probe is not None:  # As text, since JSON has no NaN or infinity.
        content["family_probe"] = [*map(repr, identity.family_probe.tolist())]
    with open_atomic(path) as file:
        file.write(json.dumps(content).encode())


def read_checkpoint(path: str | PathLike[str]) -> Checkpoint | None:
    """Return None if the file does not exist."""
    if not isinstance(path, str | PathLike):
        raise TypeError(f"checkpoint must be the path of a file, not a {type(path).__name__}.")
    _, file_status = check_writable(path)  # Fail before the first pass, not after it.
    if file_status is None:
        return None
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_UNRECOGNIZED_BYTES)
            content += file.read() if content.startswith(_FILE_PREFIX) else b""
            return _decode_checkpoint(json.loads(content))
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{type(error).__name__}: {error!s:.100}"  # The repr can hold the whole file.
        raise ValueError(
            f"{path} is not a checkpoint that this jaxlr reads ({cause}). Choose another path."
        ) from error


def _decode_checkpoint(content: Any) -> Checkpoint:
    if content["format"] != FORMAT or content["version"] not in range(1, VERSION + 1):
        raise ValueError("it has another format, or a newer version")
    factors, theta = (np.array(content[key], np.float64) for key in ("probe", "theta"))
    if factors.ndim != 1 or not np.isfinite(theta).all():
        raise ValueError("its coefficients are damaged")
    hasher = RowHasher(factors, np.inf if content["version"] == 1 else float(content["limit"]))
    family_probe = content.get("family_probe")
    family_probe = None if family_probe is None else np.array(family_probe, np.float64)
    checksum = Checksum(*content["fingerprint"])
    return Checkpoint(FitIdentity(dict(content["options"]), family_probe, hasher, checksum), theta)


def resume_from_checkpoint(
    path: str | PathLike[str], saved: Checkpoint, identity: FitIdentity, spec: ModelSpec
) -> ModelSpec:
    """Return `spec` with the saved theta as its `init`, or raise if that is from another fit."""
    options, family_probe, _, checksum = saved.identity
    differences = [] if identity.checksum.matches(checksum) else ["data"]
    differences += [name for name, value in identity.options.items() if options.get(name) != value]
    if "family" not in differences and not are_probes_equal(family_probe, identity.family_probe):
        differences.append("family functions")
    if not differences and saved.theta.shape != spec.theta_shape:
        differences.append("parameter shapes")
    if differences:
        raise ValueError(
            f"The checkpoint {path} is from a fit with other {', '.join(differences)}. Delete it, "
            "or choose another path."
        )
    # A checkpoint includes a step that no line search has tested.
    return spec._replace(init=saved.theta) if spec.has_ordered_thresholds(saved.theta) else spec
