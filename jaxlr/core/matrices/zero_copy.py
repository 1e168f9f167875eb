"""A NumPy matrix that XLA reads on a CPU without a copy."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from jaxlr.core.arrays import CACHE_LINE_BYTES, DeviceInput, make_static_field, slice_rows
from jaxlr.core.matrices.base import ELEMENTS_PER_PREDICTOR, BlockUsage, DesignMatrix
from jaxlr.core.matrices.blocks import DenseBlock
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.platform_config import PlatformConfig

MIN_VIEWED_BYTES = 2**21  # Copying a smaller matrix is as fast.
MIN_VIEWED_ROW_COUNT = 64

_CORE_CACHE_BYTES = 2**18
_MIN_ROWS_PER_PREDICTOR = 6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ZeroCopyMatrix(DesignMatrix):
    """A C- or Fortran-ordered matrix, as two overlapping one-dimensional views of its memory.

    The views have the same length for a whole shape bucket of row counts, so one compiled program
    reads all such matrices in place. A contiguous range of a block is entirely in one of them.

    Attributes:
        head_start, tail_start: The offset of each view from X[0, 0], in elements.
        min_shape: `min_row_count` and `column_count`.
    """

    head: DeviceInput
    tail: DeviceInput
    head_start: DeviceInput
    tail_start: DeviceInput
    row_count: DeviceInput
    min_shape: tuple[int, int] = make_static_field()
    is_row_major: bool = make_static_field()

    borrows_memory = True

    @property
    def column_count(self) -> int:
        return self.min_shape[1]

    @property
    def min_row_count(self) -> int:
        return self.min_shape[0]

    @property
    def readable_row_count(self) -> Array:
        return self.row_count

    @property
    def max_block_size(self) -> int:
        return self.min_row_count // 3

    @property
    def is_column_major(self) -> bool:
        return not self.is_row_major

    def get_block(self, start: Array, size: int) -> Array:
        column_count = self.column_count
        if self.is_row_major:
            elements = self._read_range(start * column_count, size * column_count)
            return elements.reshape(size, column_count)
        read_column = jax.vmap(lambda column_start: self._read_range(column_start + start, size))
        return read_column(self._compute_column_starts()).T

    def take_rows(self, indices: Array) -> Array:
        count = self.column_count
        if self.is_row_major:
            return jax.vmap(lambda index: self._read_range(index * count, count))(indices)
        offsets = self._compute_column_starts()[:, None] + indices[None, :]
        return jax.vmap(jax.vmap(lambda offset: self._read_range(offset, 1)[0]))(offsets).T

    def to_array(self) -> Array:
        """Return a copy of X, which must have exactly `min_row_count` rows."""
        size = math.prod(self.min_shape)
        first_half = slice_rows(self.head, -self.head_start, size // 2)
        second_half = slice_rows(self.tail, size // 2 - self.tail_start, size - size // 2)
        elements = jnp.concatenate([first_half, second_half])
        return elements.reshape(self.min_shape, order="C" if self.is_row_major else "F")

    def to_block(self, center: Array, inverse_scale: Array) -> DenseBlock:
        return DenseBlock(self.standardize_rows(self.to_array(), center, inverse_scale))

    def estimate_costs(self, predictor_size: int) -> StorageCosts:
        return StorageCosts(*self.min_shape, math.prod(self.min_shape), is_partitionable=True)

    def choose_block_size(
        self, row_count: int, predictor_size: int, config: PlatformConfig, usage: BlockUsage
    ) -> int:
        size = super().choose_block_size(row_count, predictor_size, config, usage)
        if usage is not BlockUsage.MATVEC:
            return size
        # XLA would split a large block among cores, which is slow if they share no cache.
        row_bytes = 8 * (self.column_count + ELEMENTS_PER_PREDICTOR * predictor_size + 8)
        # Short ranges of each column would defeat hardware prefetching.
        min_size = 16 if self.is_row_major else 512
        # Each block also reads theta and adds to a gradient, which have a row for each class.
        min_size = max(min_size, _MIN_ROWS_PER_PREDICTOR * predictor_size)
        return min(size, max(_CORE_CACHE_BYTES // row_bytes, min_size))

    def _compute_column_starts(self) -> Array:
        return jnp.arange(self.column_count) * self.row_count

    def _read_range(self, start: Array, length: int) -> Array:
        # A slice that is out of range is clamped to the end of its view, which stays in cache.
        is_in_head = start - self.head_start + length <= len(self.head)
        return jnp.where(
            is_in_head,
            slice_rows(self.head, start - self.head_start, length),
            slice_rows(self.tail, start - self.tail_start, length),
        )


def view_matrix(X: NDArray[Any], min_row_count: int) -> ZeroCopyMatrix:
    """Return two aligned views of X, each with about the size of `min_row_count` rows."""
    if not (X.flags.forc and X.flags.aligned):
        X = X.copy(order="K")
    row_count, column_count = X.shape
    line_size = CACHE_LINE_BYTES // X.itemsize
    # Extend X's memory to whole cache lines. The extra bytes share a line, and so a page, with
    # bytes of X: they are always readable, and the solver never uses them.
    prefix_size = X.ctypes.data % CACHE_LINE_BYTES // X.itemsize
    aligned_start = as_strided(X.ravel("K"), (2,), (-prefix_size * X.itemsize,))[1:]
    total_size = math.ceil((prefix_size + X.size) / line_size) * line_size
    memory = as_strided(aligned_start, (total_size,), (X.itemsize,), writeable=False)

    view_size = min_row_count * column_count // line_size * line_size
    return ZeroCopyMatrix(
        head=memory[:view_size],
        tail=memory[total_size - view_size :],
        head_start=np.int64(-prefix_size),
        tail_start=np.int64(total_size - view_size - prefix_size),
        row_count=np.int64(row_count),
        min_shape=(min_row_count, column_count),
        is_row_major=X.flags.c_contiguous,
    )
