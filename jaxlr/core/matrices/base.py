"""The interface of a storage of X.

A new storage is a subclass of `DesignMatrix` that is registered as a pytree. The abstract methods
suffice for every solver, through dense blocks. It overrides the others to be faster than that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import slice_rows
from jaxlr.core.matrices.blocks import MatrixBlock
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.platform_config import PlatformConfig
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE

MAX_COPIED_ELEMENT_COUNT = 5 * 10**6  # The memory of a copy of X is negligible up to this size.

ELEMENTS_PER_PREDICTOR = 4  # The temporary values of a row for each entry of its z.


class BlockUsage(Enum):
    """What a reduction does with X. It determines the type and the size of the blocks."""

    DENSE = auto()  # Anything, on the elements of large dense blocks.
    GRAM = auto()  # `matvec` and `compute_gram`, with no basis.
    MATVEC = auto()  # `matvec`, its transpose and `compute_gram_diagonal`.
    HESSIAN_MATVEC = auto()  # The second derivative of a function of `matvec`, in one direction.
    ABSOLUTE_MATVEC = auto()  # `matvec` and `multiply_absolute`.

    def selects_sparse_blocks(self, costs: StorageCosts) -> bool:
        return costs.has_sparse_gram and self in (BlockUsage.GRAM, BlockUsage.MATVEC)


class ShortRows(NamedTuple):
    """All rows of a sparse X, each padded with zeros to the same few entries."""

    indices: Array
    values: Array
    columns_by_frequency: Array  # Every column, by decreasing count of entries.


class DesignMatrix(ABC):
    """The rows of X, which can be followed by rows of padding.

    Attributes:
        borrows_memory: Whether it is a view of the caller's NumPy array, and so is on a CPU.
    """

    borrows_memory: ClassVar[bool] = False

    @property
    @abstractmethod
    def column_count(self) -> int: ...

    @property
    @abstractmethod
    def min_row_count(self) -> int:
        """A lower bound on `readable_row_count` that is known at trace time."""

    @abstractmethod
    def take_rows(self, indices: Array) -> Array:
        """Return the rows at `indices`, which must be in range, as a dense array."""

    @abstractmethod
    def to_block(self, center: Array, inverse_scale: Array) -> MatrixBlock:
        """Return all rows, standardized, as a block that supports both modes of autodiff."""

    @property
    def readable_row_count(self) -> int | Array:
        """The number of stored rows, with any padding."""
        return self.min_row_count

    @property
    def max_block_size(self) -> int:
        return self.min_row_count

    @property
    def is_column_major(self) -> bool:
        """Whether the memory of a result of `get_block` is in Fortran order."""
        return False

    def get_block(self, start: Array, size: int) -> Array:
        """Return `size` rows as a dense array. `get_row_indices` gives their indices."""
        return self.take_rows(start + jnp.arange(size, dtype=start.dtype))

    def estimate_costs(self, predictor_size: int) -> StorageCosts:
        """Describe the storage for a model with this `BaseFamily.predictor_size`."""
        shape = self.min_row_count, self.column_count
        return StorageCosts(*shape, element_count=math.prod(shape))

    def choose_block_size(
        self, row_count: int, predictor_size: int, config: PlatformConfig, usage: BlockUsage
    ) -> int:
        """Return the size of the fewest equal blocks that cover `row_count` rows.

        A block takes about `config.block_bytes`, with `predictor_size` entries of z in each row.
        """
        column_count, shard_count = self.column_count, self.shard_count
        # With smaller blocks, adding to a (columns, columns) Hessian would take most of the time.
        min_size = column_count // 2 if column_count <= MAX_AUTO_HESSIAN_SIZE else 8
        row_bytes = 8 * (max(column_count, 1) + ELEMENTS_PER_PREDICTOR * predictor_size)
        max_size = max(config.block_bytes // row_bytes, min_size)
        max_size = min(max_size, self.max_block_size // shard_count)
        shard_row_count = math.ceil(row_count / shard_count)
        return shard_count * math.ceil(shard_row_count / math.ceil(shard_row_count / max_size))

    def standardize_rows(self, rows: Array, center: Array, inverse_scale: Array) -> Array:
        """Convert a result of `get_block` or `take_rows` to the solver's coordinates."""
        return standardize_columns(rows, center, inverse_scale)

    # The remaining defaults are those of a dense storage.

    def get_column_statistics(self) -> tuple[Array, Array] | None:
        """Return the center and the scale of each column, or None to have them estimated."""
        return None

    def get_operator(self, center: Array, inverse_scale: Array) -> MatrixBlock | None:
        """Return all rows, standardized, for `BlockUsage.MATVEC`, or None if that needs a copy."""
        return None

    def get_sparse_block(
        self, start: Array, size: int, center: Array, inverse_scale: Array
    ) -> MatrixBlock:
        """Return standardized rows in a sparse form. It requires `StorageCosts.has_sparse_gram`."""
        raise NotImplementedError

    def get_sparse_rows(self, inverse_scale: Array) -> MatrixBlock | None:
        """Return all rows as a `SparseRowBlock`, or None if the storage is dense."""
        return None

    def get_frequent_columns(self) -> Array | None:
        """Return the indices of the columns with the most non-zero entries, or None if dense."""
        return None

    def get_short_rows(self) -> ShortRows | None:
        """Return None unless X is sparse with few entries in every row."""
        return None

    def take_frequent_columns(self, indices: Array) -> Array:
        """Return those columns of the rows at `indices`, as a dense array."""
        return self.take_rows(indices)[:, self.get_frequent_columns()]

    # The remaining defaults are those of a single device.

    @property
    def shard_count(self) -> int:
        return 1

    def get_row_indices(self, start: Array, size: int) -> tuple[Array, Array]:
        """Return the index in X of each row of a block, and its position in a pass.

        A row belongs to an earlier block too if its position is before the end of that block.
        """
        indices = start + jnp.arange(size, dtype=start.dtype)
        return indices, indices

    def slice_row_values(self, values: Array, start: Array, size: int) -> Array:
        """Return the entries of `values`, one per row, that belong to `get_block(start, size)`."""
        return slice_rows(values, start, size)

    def compute_cumulative_sum(self, values: Array) -> Array:
        """Return the cumulative sum of one value per row."""
        return jnp.cumsum(values)

    def map_shards[V, T](self, function: Callable[[Array, DesignMatrix, V], T], values: V) -> T:
        """Stack `function(is_first_shard, rows of X, rows of values)` over the shards."""
        return jax.tree.map(lambda leaf: leaf[None], function(jnp.ones((), bool), self, values))

    def replicate[T](self, values: T) -> T:
        """Give each device that holds rows of X a full copy of `values`."""
        return values


def standardize_columns(rows: Array, center: Array, inverse_scale: Array) -> Array:
    return (rows - center[None]) * inverse_scale[None]
