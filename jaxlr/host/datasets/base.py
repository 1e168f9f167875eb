"""`Dataset`: the rows of a fit, whether they are in memory, streamed or on several processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.parameters import ParameterLayout
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.device_transfer import RowValues
from jaxlr.host.validation.arrays import BoolArray, FloatArray
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.weights import compute_max_penalty

SMALL_ELEMENT_THRESHOLD = 40_000


class SpanningRows(NamedTuple):
    """A matrix whose active rows have the rank of all the rows of a dataset."""

    X: FeatureMatrix
    active_mask: BoolArray | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(ABC):
    """Validated rows. If `is_partitioned`, the arrays hold only a sample of them.

    A dense X can still contain NaN, which the solver's first pass detects at no extra cost.

    Attributes:
        row_values: y, the weights and the offset, which can be on an accelerator. The properties
            `y`, `weights` and `offset` return NumPy arrays, and transfer them if necessary.
        classes: The labels that an encoded y refers to, or None if the response has no classes.
        active_mask: True for each row of positive weight, or None if all rows have one.
        weight_scale: The power of 2 by which the user's weights and penalties were divided, which
            does not change J.
        device: A JAX device, or a sharding that splits the rows among several.
        index: The row index of the pandas arguments, or None.
    """

    X: FeatureMatrix
    row_values: RowValues
    classes: NDArray[Any] | None
    device: Any
    active_mask: BoolArray | None = None
    weight_scale: float = 1.0
    index: Any = None

    is_partitioned: ClassVar[bool]

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows of positive weight, in all partitions."""

    @property
    @abstractmethod
    def total_weight(self) -> float:
        """The sum of the weights of all partitions, divided by `weight_scale`."""

    @abstractmethod
    def map_partitions[T](self, function: Callable[[Dataset], T]) -> Iterator[T]:
        """Yield `function` of each non-empty partition in row order, as an in-memory dataset."""

    @abstractmethod
    def get_spanning_rows(self) -> SpanningRows:
        """Return in-memory rows on which the unpenalized columns have their full-data rank."""

    @abstractmethod
    def to_device(self, spec: ModelSpec, preserves_columns: bool = False) -> DeviceDataset:
        """Return the rows as the solver reads them. Call with 64-bit types enabled.

        Args:
            preserves_columns: If False, columns of zeros may be appended, and the columns of a
                sparse X that have no zeros are centered if there is an intercept.
        """

    def with_matrix_cache(self, is_enabled: bool = True) -> Self:
        """Return a dataset with an empty cache of the device's X, or with no cache.

        A cache holds a copy of X, which later changes to X do not reach. A dataset that outlives
        a call of the public API must not have one.
        """
        return self

    def raise_pending_error(self) -> None:  # noqa: B027
        """Raise any exception that occurred while a compiled program was reading the rows."""

    def write_checkpoint(self, theta: FloatArray) -> None:  # noqa: B027
        """Record a theta from which an interrupted fit can resume, if the fit has a checkpoint."""

    @property
    def y(self) -> NDArray[Any]:
        return _fetch_to_host(self.row_values.y)

    @property
    def weights(self) -> FloatArray | None:
        return _fetch_to_host(self.row_values.weights)

    @property
    def offset(self) -> FloatArray | None:
        return _fetch_to_host(self.row_values.offset)

    @property
    def has_offset(self) -> bool:
        return self.row_values.offset is not None

    @property
    def row_weights(self) -> FloatArray:
        """`weights`, or ones if there are none."""
        return np.ones(self.X.row_count) if (weights := self.weights) is None else weights

    @property
    def max_penalty(self) -> float | None:
        """The bound on a penalty, or None if the weights have a scale that requires none."""
        return None if self.weight_scale == 1 else compute_max_penalty(self.total_weight)

    @property
    def is_small(self) -> bool:
        element_count = self.X.row_count * self.X.column_count
        return element_count < SMALL_ELEMENT_THRESHOLD and not self.is_partitioned

    @property
    def is_on_one_device(self) -> bool:
        return not self.is_partitioned and not isinstance(self.device, Sharding)

    def compute_linear_predictor(self, theta: FloatArray, layout: ParameterLayout) -> FloatArray:
        """Return z for the rows of `X`, with the offset."""
        z, offset = self.X.apply_coefficients(theta, layout), self.offset
        return z if offset is None else z + layout.expand_row_values(offset)


class PartitionTotals(NamedTuple):
    """Properties of all partitions together."""

    row_count: int
    unscaled_total_weight: float
    spanning_rows: FeatureMatrix
    min_relative_weight: float


@dataclass(frozen=True, eq=False, kw_only=True)
class PartitionedDataset(Dataset):
    """Rows that are never in one process's memory at once."""

    totals: PartitionTotals
    device_dataset: DeviceDataset

    is_partitioned = True

    @property
    def row_count(self) -> int:
        return self.totals.row_count

    @property
    def total_weight(self) -> float:
        return self.totals.unscaled_total_weight / self.weight_scale

    def get_spanning_rows(self) -> SpanningRows:
        return SpanningRows(self.totals.spanning_rows)

    def to_device(self, spec: ModelSpec, preserves_columns: bool = False) -> DeviceDataset:
        return self.device_dataset


def get_dataset_fields(dataset: Dataset) -> dict[str, Any]:
    """Return the arguments that give another implementation of `Dataset` the same arrays."""
    return {field.name: getattr(dataset, field.name) for field in fields(Dataset)}


def _fetch_to_host(values: Any) -> Any:
    return jax.device_get(values) if isinstance(values, jax.Array) else values
