"""A compressed sparse row format whose product with a vector is mostly gathers.

XLA's scatter is ten times slower than its gather. Each row is split into chunks of equal length,
the last padded with zeros, which leaves one scatter for each chunk instead of each entry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import DeviceInput, broadcast_rows, gather_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChunkedCSR:
    """A sparse matrix, which is X or its transpose.

    Attributes:
        indices: The column of each entry, with shape (chunks, chunk length).
        values: The entries, with the same shape.
        segment_ids: The row of each chunk.
        chunk_indptr: The first chunk of each row, followed by the number of chunks in use.
    """

    indices: DeviceInput
    values: DeviceInput
    segment_ids: DeviceInput
    chunk_indptr: DeviceInput

    @property
    def row_count(self) -> int:
        return self.chunk_indptr.shape[0] - 1

    def matvec(self, operand: Array, transform: Callable[[Array], Array] = lambda x: x) -> Array:
        """Multiply by a vector or a matrix. `transform` first maps one entry of every chunk."""
        # XLA would otherwise compute an entry of `operand` again each time that it is gathered.
        # A flat array is row-major, so the entries of one row are adjacent.
        operand = lax.optimization_barrier(operand.ravel()).reshape(operand.shape)
        sums: Any = 0
        # Unrolled, the sum becomes one fused loop. jnp.sum would store every product first.
        for k in range(self.values.shape[1]):
            gathered = gather_rows(operand, self.indices[:, k])
            sums += broadcast_rows(transform(self.values[:, k]), gathered) * gathered
        return jax.ops.segment_sum(
            sums, self.segment_ids, self.row_count, True, mode="promise_in_bounds"
        )

    def densify_rows(
        self, row_indices: Array, column_count: int, column_map: Array | None = None
    ) -> Array:
        """Return rows as a dense array with `column_count` columns.

        `column_map` gives the output column of each column, which is dropped if it is out of range.
        """
        starts, ends = self.chunk_indptr[row_indices], self.chunk_indptr[row_indices + 1]
        output_rows = jnp.arange(len(row_indices), dtype=jnp.int32)[:, None]

        def add_chunks(k: Array, dense: Array) -> Array:
            chunks = jnp.minimum(starts + k, len(self.values) - 1)
            columns = gather_rows(self.indices, chunks)
            columns = columns if column_map is None else gather_rows(column_map, columns)
            values = jnp.where((starts + k < ends)[:, None], gather_rows(self.values, chunks), 0)
            entries = dense.at[output_rows, columns]
            return entries.add(values, mode="drop", wrap_negative_indices=False)

        zeros = jnp.zeros((len(row_indices), column_count), self.values.dtype)
        return lax.fori_loop(jnp.int32(0), jnp.max(ends - starts), add_chunks, zeros)
