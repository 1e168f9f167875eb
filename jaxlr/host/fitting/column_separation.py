"""The search for separation in a partitioned dataset, on its unpenalized columns alone.

The search keeps dense copies of several rows for each parameter. With all columns of a wide X,
those would be larger than a Hessian.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.host.datasets.base import Dataset, PartitionedDataset, get_dataset_fields
from jaxlr.host.datasets.in_memory import replace_features
from jaxlr.host.diagnostics.separation import find_separation
from jaxlr.host.diagnostics.separation_report import SeparationReport
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix


@dataclass(frozen=True, eq=False, kw_only=True)
class _ColumnSubset(PartitionedDataset):
    """Some columns of `source`. Only its sample and its partitions are restricted to them."""

    source: Dataset
    columns: IndexArray

    def map_partitions[T](self, function: Callable[[Dataset], T]) -> Iterator[T]:
        return self.source.map_partitions(
            lambda partition: function(_select_columns(partition, self.columns))
        )


def find_column_separation(
    dataset: Dataset,
    spec: ModelSpec,
    columns: IndexArray,
    theta: FloatArray,
    step: FloatArray,
    max_parameter_count: int,
) -> SeparationReport | None:
    """Return the result of `find_separation`, in memory that depends only on `columns`."""
    if not isinstance(dataset, PartitionedDataset) or theta.size <= MAX_HESSIAN_SIZE:
        return find_separation(dataset, spec, columns, theta, step, max_parameter_count)
    fields: dict[str, Any] = get_dataset_fields(_select_columns(dataset, columns))
    fields |= {"totals": dataset.totals, "device_dataset": dataset.device_dataset}
    subset = _ColumnSubset(**fields, source=dataset, columns=columns)
    indices = spec.get_parameter_indices(columns)
    report = find_separation(
        subset,
        spec._replace(l2=np.zeros(len(columns)), l1=None, init=None),
        np.arange(len(columns)),
        theta[..., indices],
        step[..., indices],
        max_parameter_count,
    )
    return None if report is None else report._replace(columns=columns[report.columns])


def _select_columns(dataset: Dataset, columns: IndexArray) -> Dataset:
    return replace_features(dataset, FeatureMatrix(dataset.X.values[:, columns], None))
