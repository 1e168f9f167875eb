"""Blocks of a sparse X whose products skip its zeros."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlr.core.arrays import broadcast_rows, dot, gather_rows, make_static_field
from jaxlr.core.matrices.blocks import GramOptions, MatrixBlock
from jaxlr.core.matrices.chunked_csr import ChunkedCSR


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledSparseOperator(MatrixBlock):
    """All rows of a sparse X, with each column multiplied by its `inverse_scale`.

    Attributes:
        has_custom_vjp: Whether reverse mode gathers from `transpose`. That is faster than a
            scatter, but rules out forward mode other than over reverse mode.
    """

    matrix: ChunkedCSR
    transpose: ChunkedCSR
    inverse_scale: Array
    has_custom_vjp: bool = make_static_field()

    def matvec(self, coef: Array) -> Array:
        coef = broadcast_rows(self.inverse_scale, coef) * coef
        if self.has_custom_vjp:
            return _multiply_with_custom_vjp(self.matrix, self.transpose, coef)
        return self.matrix.matvec(coef)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        chunk_scales = gather_rows(self.inverse_scale, self.transpose.segment_ids)
        return self.transpose.matvec(weights, lambda values: jnp.square(values * chunk_scales))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EllpackBlock(MatrixBlock):
    """Sparse rows with a small, fixed entry count, in increasing order of their columns.

    Attributes:
        indices: The column of each entry, with shape (rows, entries).
        values: The entries, before they are multiplied by their column's `inverse_scale`.
    """

    indices: Array
    values: Array
    inverse_scale: Array

    def matvec(self, coef: Array) -> Array:
        # XLA would duplicate a sum, with its gathers, in each consumer. It computes a dot once.
        terms = self.values * gather_rows(self.inverse_scale * coef, self.indices)
        return dot(terms, lax.optimization_barrier(jnp.ones(terms.shape[1], terms.dtype)))

    def compute_gram(
        self, weights: Array, options: GramOptions, initial: Array | None = None
    ) -> Array:
        assert options.basis is None
        size = len(self.inverse_scale) + 1
        initial = jnp.zeros((size, size), weights.dtype) if initial is None else initial
        intercept_padding = ((1, 0), (0, 0))
        indices = jnp.pad(self.indices.T + 1, intercept_padding)
        values = (self.values * gather_rows(self.inverse_scale, self.indices)).T
        values = jnp.pad(values, intercept_padding, constant_values=1)
        get_entry = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

        def add_pair(gram: Array, pair: Array) -> tuple[Array, None]:
            entries = gram.at[get_entry(indices, pair[0]) * size + get_entry(indices, pair[1])]
            terms = weights * get_entry(values, pair[0]) * get_entry(values, pair[1])
            return entries.add(terms, mode="promise_in_bounds", wrap_negative_indices=False), None

        pairs = jnp.array(np.tril_indices(len(indices)), jnp.int32).T
        return lax.scan(add_pair, initial.ravel(), pairs)[0].reshape(size, size)

    def compute_gram_diagonal(self, weights: Array) -> Array:
        values = self.values * gather_rows(self.inverse_scale, self.indices)
        terms = weights[:, None] * jnp.square(values)
        return jnp.zeros_like(self.inverse_scale).at[self.indices].add(terms)


# Without the checkpoint, jax.linearize would keep a copy of every slice of X.
_multiply_checkpointed = jax.checkpoint(ChunkedCSR.matvec, prevent_cse=False)


@jax.custom_vjp
def _multiply_with_custom_vjp(matrix: ChunkedCSR, transpose: ChunkedCSR, coef: Array) -> Array:
    return matrix.matvec(coef)


_multiply_with_custom_vjp.defvjp(
    lambda matrix, transpose, coef: (_multiply_checkpointed(matrix, coef), transpose),
    lambda transpose, cotangent: (None, None, _multiply_checkpointed(transpose, cotangent)),
)
