"""A dataset whose partitions are on the processes of JAX's distributed runtime.

Every process runs this code, and reaches each collective operation in the same order.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxlr.core.families.registry import get_family
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.shape_validation import check_row_values
from jaxlr.host.datasets.base import Dataset, PartitionedDataset, get_dataset_fields
from jaxlr.host.datasets.batch import Batch, align_columns, read_batch
from jaxlr.host.datasets.summary import DatasetSummary
from jaxlr.host.family_probe import are_probes_equal, compute_family_probe
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.device_transfer import RowValues, build_device_dataset, build_sharded_matrix
from jaxlr.host.runtime.devices import enable_float64, make_row_sharding
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.fit_arguments import ModelArguments
from jaxlr.host.validation.response_encoders import get_response_encoder

_PRESERVED_ERROR_TYPES = (ValueError, TypeError, MemoryError)


@dataclass(frozen=True, eq=False, kw_only=True)
class DistributedDataset(PartitionedDataset):
    """A dataset with a partition for each process."""

    local_partition: Dataset

    def map_partitions[T](self, function: Callable[[Dataset], T]) -> Iterator[T]:
        partitions = [self.local_partition] if self.local_partition.X.row_count else []
        return chain.from_iterable(gather_from_processes(lambda: [*map(function, partitions)]))


class _ProcessReport(NamedTuple):
    """What each process sends to the others before a fit."""

    summary: DatasetSummary
    row_count: int
    settings: dict[str, Any]  # These must be equal on all processes.
    family_probe: FloatArray | None


def gather_from_processes[T](function: Callable[[], T]) -> list[T]:
    """Return the result of `function` on every process, or raise on all if it fails on any."""
    try:
        message, local_error = pickle.dumps((function(), None)), None
    except Exception as error:
        error_types = (each for each in _PRESERVED_ERROR_TYPES if isinstance(error, each))
        failure = (next(error_types, RuntimeError), str(error))
        message, local_error = pickle.dumps((None, failure)), error
    # The length is rounded up to a power of 2, as each distinct length compiles a program.
    length = 2 ** max(int(process_allgather(np.int32(len(message))).max()).bit_length(), 12)
    messages = process_allgather(np.frombuffer(message.ljust(length), np.uint8))
    results = []
    for process_index, (result, failure) in enumerate(map(pickle.loads, messages)):
        if failure is not None:
            error_type, text = failure
            raise error_type(f"On process {process_index}: {text}") from local_error
        results.append(result)
    return results


def read_distributed(
    X: Any, row_values: RowValues, arguments: ModelArguments, solver_arguments: dict[str, Any]
) -> tuple[DistributedDataset, ModelSpec]:
    """Validate this process's rows. `solver_arguments` holds method, tol and max_steps."""
    if not jax.distributed.is_initialized():
        raise RuntimeError(
            "distributed=True needs JAX's runtime. Call jax.distributed.initialize() first."
        )
    local_batches: list[Batch] = []

    def read_local_rows() -> _ProcessReport:
        batch = read_batch(get_response_encoder(arguments.family), X, *row_values)
        if is_sparse(batch.X.values) or not isinstance(solver_arguments["method"], str):
            raise ValueError("distributed=True takes neither a sparse X nor an optax optimizer.")
        local_batches.append(batch)
        settings = solver_arguments | {"offset": row_values.offset is not None}
        return _summarize_partition(batch, arguments, settings)

    reports = gather_from_processes(read_local_rows)
    _check_settings_agree(reports)
    (batch,) = local_batches
    summary = DatasetSummary()
    for report in reports:
        summary.merge(report.summary, arguments)
    encoding, spec = summary.resolve_model(arguments)
    assert summary.column_template is not None and summary.spanning_rows is not None
    if batch.X.row_count:
        batch = align_columns(summary.column_template, batch)
    else:
        offset = None if row_values.offset is None else np.empty((0, *spec.theta_shape[:-1]))
        batch = batch._replace(X=summary.column_template, offset=offset)
    gather_from_processes(
        lambda: check_row_values("offset", batch.offset, batch.X.row_count, spec.family.score_count)
    )
    partition = batch.to_dataset(encoding).with_matrix_cache(False)
    max_row_count = max(report.row_count for report in reports)
    dataset = DistributedDataset(
        **get_dataset_fields(_build_sample(summary.spanning_rows, partition).to_dataset(encoding)),
        totals=summary.get_totals(),
        device_dataset=_build_global_dataset(partition, max_row_count),
        local_partition=partition,
    )
    return dataset, spec


def _summarize_partition(
    batch: Batch, arguments: ModelArguments, settings: dict[str, Any]
) -> _ProcessReport:
    summary = DatasetSummary()
    if batch.X.row_count:
        batch.X.check_finite()
        summary.add_batch(batch, arguments)
    family_name = None if arguments.family is None else get_family(arguments.family).name
    settings = arguments._replace(family=family_name)._asdict() | settings
    settings["device count"] = jax.local_device_count()
    settings = {name: np.asarray(value).tolist() for name, value in settings.items()}
    family_probe = compute_family_probe(arguments.family)
    return _ProcessReport(summary, batch.X.row_count, settings, family_probe)


def _check_settings_agree(reports: list[_ProcessReport]) -> None:
    first = reports[0]
    differences = [
        name
        for name, value in first.settings.items()
        if any(report.settings[name] != value for report in reports)
    ]
    if not all(are_probes_equal(first.family_probe, report.family_probe) for report in reports):
        differences = list(dict.fromkeys(["family", *differences]))
    if differences:
        raise ValueError(
            f"The processes differ in {', '.join(differences)}. Pass the same values on all."
        )


def _build_sample(spanning_rows: Batch, partition: Dataset) -> Batch:
    """Return the rows that every process holds. A placeholder records that there is an offset."""
    if (offset := partition.offset) is None:
        return spanning_rows
    return spanning_rows._replace(offset=np.zeros((spanning_rows.X.row_count, *offset.shape[1:])))


def _build_global_dataset(partition: Dataset, max_row_count: int) -> DeviceDataset:
    sharding = make_row_sharding(jax.devices())
    with enable_float64():
        X = build_sharded_matrix(partition.X.values, sharding, max_row_count)
        # Another process's padding lies among the rows, so only the weights mark it.
        return build_device_dataset(X._replace(row_count=X.padded_row_count), partition.row_values)
