"""A block of sparse rows of any lengths, which needs no transposed copy."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import broadcast_rows, gather_rows, make_static_field, slice_rows
from jaxlr.core.matrices.blocks import GramOptions, MatrixBlock
from jaxlr.core.matrices.chunked_csr import ChunkedCSR

_GRAM_TILE_LENGTH = 4096  # In entries. A long row increases the work of only its own tiles.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRowBlock(MatrixBlock):
    """Standardized rows. No row may have two nonzero entries in one column."""

    matrix: ChunkedCSR
    column_count: int = make_static_field()

    def matvec(self, coef: Array) -> Array:
        return self._sum_rows(self.matrix.values.ravel(), coef)

    def multiply_absolute(self, coef: Array) -> Array:
        return self._sum_rows(jnp.abs(self.matrix.values.ravel()), coef)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        squares = jnp.square(self.matrix.values.ravel())
        return self._sum_columns(squares, weights)

    def multiply_transpose(self, values: Array) -> Array:
        return self._sum_columns(self.matrix.values.ravel(), values)

    def compute_gram(
        self, weights: Array, options: GramOptions, initial: Array | None = None
    ) -> Array:
        """Add the product of each entry with itself and with each later entry of its row."""
        assert options.basis is None
        matrix, size, rows = self.matrix, self.column_count + 1, self._get_entry_rows()
        gram = jnp.zeros((size, size), weights.dtype) if initial is None else initial
        gram = gram.at[:, 0].add(jnp.append(jnp.sum(weights), self.multiply_transpose(weights)))
        row_ends = gather_rows(matrix.chunk_indptr[1:], rows) * matrix.values.shape[1]
        remaining_counts = row_ends - jnp.arange(len(rows), dtype=jnp.int32)
        values, columns = matrix.values.ravel(), matrix.indices.ravel() + 1
        weighted = values * gather_rows(weights, rows)
        length = min(_GRAM_TILE_LENGTH, len(rows))
        # After the padding, a tile at any lag is in range.
        values, columns, weighted, remaining_counts = (
            jnp.pad(array, (0, length)) for array in (values, columns, weighted, remaining_counts)
        )

        def add_tile(tile_index: Array, gram: Array) -> Array:
            start = tile_index * length
            first_columns, first_values, counts = (
                slice_rows(array, start, length) for array in (columns, weighted, remaining_counts)
            )

            def add_lag(lag: Array, gram: Array) -> Array:
                second_columns = slice_rows(columns, start + lag, length)
                terms = first_values * slice_rows(values, start + lag, length)
                positions = jnp.maximum(first_columns, second_columns) * size
                positions += jnp.minimum(first_columns, second_columns)
                return _add_at(gram, positions, jnp.where(lag < counts, terms, 0))

            return lax.fori_loop(jnp.int32(0), jnp.max(counts), add_lag, gram)

        tile_count = jnp.int32(math.ceil(len(rows) / length))
        return lax.fori_loop(jnp.int32(0), tile_count, add_tile, gram.ravel()).reshape(size, size)

    def densify_rows(self, indices: Array) -> Array:
        return self.matrix.densify_rows(indices, self.column_count)

    def _get_entry_rows(self) -> Array:
        return jnp.repeat(self.matrix.segment_ids, self.matrix.values.shape[1])

    def _sum_rows(self, entries: Array, coef: Array) -> Array:
        # As in `ChunkedCSR.matvec`. Its unrolled gathers would each transpose to a full vector.
        coef = lax.optimization_barrier(coef.ravel()).reshape(coef.shape)
        terms = gather_rows(coef, self.matrix.indices.ravel())
        terms *= broadcast_rows(entries, terms)
        zeros = jnp.zeros((self.matrix.row_count, *coef.shape[1:]), terms.dtype)
        return _add_at(zeros, self._get_entry_rows(), terms)

    def _sum_columns(self, entries: Array, row_values: Array) -> Array:
        terms = gather_rows(row_values, self._get_entry_rows())
        terms *= broadcast_rows(entries, terms)
        zeros = jnp.zeros((self.column_count, *row_values.shape[1:]), terms.dtype)
        return _add_at(zeros, self.matrix.indices.ravel(), terms)


def build_sparse_row_block(matrix: ChunkedCSR, inverse_scale: Array) -> SparseRowBlock:
    """Scale a matrix whose entries are centered already."""
    values = matrix.values * gather_rows(inverse_scale, matrix.indices)
    return SparseRowBlock(replace(matrix, values=values), len(inverse_scale))


def _add_at(target: Array, indices: Array, terms: Array) -> Array:
    return target.at[indices].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
