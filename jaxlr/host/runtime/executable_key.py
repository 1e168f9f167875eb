"""The key of a stored executable: a hash of everything on which its machine code depends."""

import functools
import hashlib
import io
import os
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jaxlib import xla_client

from jaxlr.core.families.custom import FrozenFamily
from jaxlr.core.families.traced_function import TracedFunction
from jaxlr.core.matrices.stream import BlockStream

_VERSIONED_PACKAGES = ("jaxlr", "jax", "jaxlib", "numpy", "builtins", "copyreg", "functools")


class Signature(NamedTuple):
    """What distinguishes the executables of one function in one process.

    Attributes:
        constants: The static arguments.
        structure: The pytree of the other arguments.
        types: The shape, dtype and weak type of each leaf.
    """

    constants: tuple[Any, ...]
    structure: Any
    types: tuple[Any, ...]
    device: Any
    uses_one_core: bool
    is_optimized: bool


def compute_key(name: str, signature: Signature) -> str | None:
    """Return None if the program must not be stored."""
    if not Path(__file__).with_suffix(".py").is_file():  # For example, in a zip archive.
        return None
    versions = (sys.version, jax.__version__, jaxlib.__version__, np.__version__)
    values = jax.config.values | {"jax_default_device": None}  # The signature has the device.
    settings = repr((os.environ.get("XLA_FLAGS"), sorted(values.items())))
    pickler = _KeyPickler(buffer := io.BytesIO())
    pickler.fast = True  # With a memo, the bytes would depend on the identity of equal objects.
    try:
        program = (name, signature._replace(device=_describe_device(signature.device)))
        pickler.dump((program, _source_hash, versions, settings))
    except Exception:  # Any object that cannot be identified only costs a compilation.
        return None
    return hashlib.sha256(buffer.getvalue()).hexdigest()


class _KeyPickler(pickle.Pickler):
    """Rejects functions and classes that the source hash and the versions do not cover."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FrozenFamily):
            return tuple, ([_lower_derivatives(obj.loss), _lower_derivatives(obj.mean)],)
        is_code = isinstance(obj, type | FunctionType)
        is_unknown = is_code and str(obj.__module__).partition(".")[0] not in _VERSIONED_PACKAGES
        if is_unknown or obj is BlockStream:  # A stream's callback is valid in one process only.
            raise pickle.PicklingError(obj)
        return NotImplemented


def _lower_derivatives(function: TracedFunction) -> str:
    """Return the code of a user's function and of its derivatives, which can have custom rules."""

    def differentiate(*arguments: Any) -> Any:
        gradient = jax.grad(function)
        return function(*arguments), gradient(*arguments), jax.grad(gradient)(*arguments)

    arguments = [np.zeros((), variable.aval.dtype) for variable in function.jaxpr.invars]
    text = jax.jit(differentiate).lower(*arguments).as_text()
    # An executable would hold a copy of a captured array, which may be the user's data.
    if "callback" in text or function.captures_array:
        raise pickle.PicklingError(function)
    return text


@functools.cache
def _describe_device(device: Any) -> tuple[Any, ...]:
    """The topology includes a CPU's instruction set. JAX's own cache uses the same fingerprint."""
    fingerprint = xla_client.get_topology_for_devices([device]).fingerprint()
    return device.id, device.device_kind, device.client.platform_version, fingerprint


def is_source_unchanged() -> bool:
    """Return False after an edit or an upgrade, when the running code may be of either version."""
    return _hash_source() == _source_hash


def _hash_source() -> str:
    paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


_source_hash = _hash_source()
