"""Copying batches of any size into the fixed-shape blocks of a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlr.core.matrices.stream import BlockFormat, DenseFormat, SparseFormat, StreamedBlock
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.storage_statistics import to_canonical_csr
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.features import FeatureMatrix


class BlockPacker(ABC):
    """Packs the batches of one pass. No block refers to memory that belongs to the source."""

    def __init__(self, block_format: BlockFormat) -> None:
        self._format = block_format
        self._block, self._filled_count = allocate_block(block_format), 0

    def pack_partition(self, partition: Dataset, owns_memory: bool) -> Iterator[StreamedBlock]:
        """Yield the blocks that these rows complete. `owns_memory` is as in `Batch`."""
        X, start = self._convert_matrix(partition), 0
        arrays = (partition.y.astype(np.float64), partition.row_weights, partition.offset)
        while start < X.row_count:
            count = self._write_rows(X, start, owns_memory)
            rows = slice(start, start + count)
            target = slice(self._filled_count, self._filled_count + count)
            for block_values, values in zip(self._block[1:], arrays, strict=True):
                if values is not None:
                    block_values[target] = values[rows]
            start, self._filled_count = rows.stop, target.stop
            if start < X.row_count or self._filled_count == self._format.block_size:
                yield from self.flush_block()

    def flush_block(self) -> Iterator[StreamedBlock]:
        """Yield the current block if it has rows."""
        if self._filled_count:
            block = self._block
            self._block, self._filled_count = allocate_block(self._format), 0
            yield block

    def _convert_matrix(self, partition: Dataset) -> FeatureMatrix:
        return partition.X

    @abstractmethod
    def _write_rows(self, X: FeatureMatrix, start: int, owns_memory: bool) -> int:
        """Append as many rows from `start` as the block has room for, and return their count."""


class DensePacker(BlockPacker):
    _format: DenseFormat

    def _write_rows(self, X: FeatureMatrix, start: int, owns_memory: bool) -> int:
        block_size, is_row_major = self._format.block_size, self._format.is_row_major
        count = min(X.row_count - start, block_size - self._filled_count)
        rows = X.get_dense_block(slice(start, start + count))
        if owns_memory and count == block_size and rows.dtype == np.float64:
            self._block = self._block._replace(X=rows if is_row_major else rows.T)
        else:
            target = self._block.X if is_row_major else self._block.X.T
            target[self._filled_count : self._filled_count + count] = rows
        return count


class SparsePacker(BlockPacker):
    """`center` is 0 for every column that has a zero."""

    _format: SparseFormat

    def __init__(self, block_format: SparseFormat, center: FloatArray) -> None:
        super().__init__(block_format)
        self._center = center if center.any() else None

    def _convert_matrix(self, partition: Dataset) -> FeatureMatrix:
        matrix = to_canonical_csr(partition.X.values)
        entry_counts = np.diff(matrix.indptr)
        if entry_counts.max() > self._format.entry_capacity:
            raise ValueError(
                "The data changed between passes: a row has more nonzeros than any in the first. "
                "Read from a fixed snapshot, with no random sampling or noise."
            )
        values = matrix.data if self._center is None else matrix.data - self._center[matrix.indices]
        if not (active_mask := partition.row_weights > 0).all():  # Their loss could overflow.
            values = np.where(np.repeat(active_mask, entry_counts), values, 0)
        arrays = (values, matrix.indices, matrix.indptr)
        return FeatureMatrix(type(matrix)(arrays, shape=matrix.shape), None)

    def _write_rows(self, X: FeatureMatrix, start: int, owns_memory: bool) -> int:
        matrix, target, first_row = X.values, self._block.X, self._filled_count
        used_count = int(target.chunk_indptr[first_row])
        indptr = matrix.indptr[start : start + self._format.block_size - first_row + 1]
        ends = indptr[1:].astype(np.int64) - indptr[0] + used_count
        count = int(np.searchsorted(ends, self._format.entry_capacity, "right"))
        if count:
            entries, stop = slice(indptr[0], indptr[count]), ends[count - 1]
            rows = np.arange(first_row, first_row + count, dtype=np.int32)
            target.indices[used_count:stop, 0] = matrix.indices[entries]
            target.values[used_count:stop, 0] = matrix.data[entries]
            target.segment_ids[used_count:stop] = np.repeat(rows, np.diff(indptr[: count + 1]))
            target.chunk_indptr[first_row + 1 : first_row + count + 1] = ends[:count]
        return count

    def flush_block(self) -> Iterator[StreamedBlock]:
        indptr = self._block.X.chunk_indptr
        indptr[self._filled_count :] = indptr[self._filled_count]
        return super().flush_block()


def allocate_block(block_format: BlockFormat) -> StreamedBlock:
    """Return a block of padding."""

    def allocate_zeros(array_type: Any) -> Any:
        return np.zeros(array_type.shape, array_type.dtype)

    return jax.tree.map(allocate_zeros, block_format.get_block_types())
