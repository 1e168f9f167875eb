"""A preconditioner for a sparse X with few entries in a row, as categorical columns give.

It is the Hessian, except that the block of the rare columns is replaced by a diagonal bound. That
is exact if a row has at most one rare entry. Eliminating the diagonal leaves a small dense matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlr.core import derivatives, hessians
from jaxlr.core.arrays import dot, gather_rows
from jaxlr.core.linalg.cholesky import apply_inverse_hessian, factorize_hessian
from jaxlr.core.matrices import row_blocks
from jaxlr.core.objective import compute_linear_predictor
from jaxlr.core.problem import Problem

MAX_AGE = 2  # Of the factors, as in `PreconditionerCache`. They cost about 40 products with H.
_MIN_FREQUENT_COUNT, _MAX_FREQUENT_COUNT = 64, 640
_CROSS_ELEMENTS_PER_ENTRY = 2  # With more, applying it would cost more than a product with X.
_DAMPING = 1e-10  # It covers the rounding error of the elimination.


class SchurFactors(NamedTuple):
    """The parameters are in `order`: the frequent ones, and then the rare ones.

    Attributes:
        rare_diagonal: The bound D on the rare parameters' block.
        cross: D^-1 times the block of the rare and the frequent parameters.
        inverse_factor: That of the Schur complement of D.
    """

    order: Array
    rare_diagonal: Array
    cross: Array
    inverse_factor: Array


def is_applicable(problem: Problem) -> bool:
    """Under an L1 penalty, the active set would make the factors wrong in every round."""
    is_smooth_scalar = not problem.family.predictor_size and problem.constants.l1 is None
    if problem.data.X.get_short_rows() is None or problem.costs.is_streamed or not is_smooth_scalar:
        return False
    return _MIN_FREQUENT_COUNT <= _count_frequent_parameters(problem) < problem.parameter_count


def _count_frequent_parameters(problem: Problem) -> int:
    count = _CROSS_ELEMENTS_PER_ENTRY * problem.costs.element_count // problem.parameter_count
    return min(count, _MAX_FREQUENT_COUNT)


def allocate_factors(problem: Problem) -> SchurFactors:
    size, count = problem.parameter_count, _count_frequent_parameters(problem)
    zeros = partial(jnp.zeros, dtype=problem.data.y.dtype)
    order = jnp.zeros(size, jnp.int32)
    return SchurFactors(
        order, zeros(size - count), zeros((size - count, count)), zeros((count, count))
    )


def compute_factors(problem: Problem, theta: Array) -> SchurFactors:
    short_rows, rows = problem.data.X.get_short_rows(), row_blocks.get_full_block(problem)
    assert short_rows is not None and rows is not None
    size, count = problem.parameter_count, _count_frequent_parameters(problem)
    z = compute_linear_predictor(theta, rows, problem.layout)
    curvature = jnp.maximum(hessians.compute_row_curvature(problem.family, z, rows), 0)

    # Each of these has a row for the intercept and for each entry, and a column for each data row.
    order = problem.layout.expand_column_values(short_rows.columns_by_frequency + 1)
    parameters = jnp.pad(short_rows.indices.T + 1, ((1, 0), (0, 0)))
    ranks = gather_rows(
        jnp.zeros_like(order).at[order].set(jnp.arange(size, dtype=order.dtype)), parameters
    )
    scales = problem.layout.expand_column_values(problem.constants.standardization.inverse_scale, 1)
    values = jnp.pad(short_rows.values.T, ((1, 0), (0, 0)), constant_values=1)
    values *= gather_rows(scales * problem.constants.free_mask, parameters)

    def add_pair(lower: Array, pair: Array) -> tuple[Array, None]:
        first, second = ranks[pair[0]], ranks[pair[1]]
        column = jnp.minimum(first, second)
        index = jnp.where(column < count, jnp.maximum(first, second) * count + column, len(lower))
        terms = curvature * values[pair[0]] * values[pair[1]]
        return lower.at[index].add(terms, mode="drop", wrap_negative_indices=False), None

    pairs = jnp.array(np.tril_indices(len(ranks)), jnp.int32).T
    lower = lax.scan(add_pair, jnp.zeros(size * count, theta.dtype), pairs)[0].reshape(size, count)
    # For a vector x with m nonzero entries, x x' is at most m * diag(x ** 2).
    rare_counts = jnp.sum((ranks >= count) & (values != 0), axis=0, dtype=theta.dtype)
    squares = (curvature * rare_counts)[None] * values * values
    l2_diagonal = derivatives.compute_l2_hessian_diagonal(problem, theta)[order]
    rare_diagonal = l2_diagonal.at[ranks].add(squares, mode="promise_in_bounds")[count:]
    rare_diagonal = jnp.where(rare_diagonal > 0, rare_diagonal, 1)

    block = hessians.mirror_lower_triangle(lower[:count]) + jnp.diag(l2_diagonal[:count])
    cross = lower[count:] / rare_diagonal[:, None]
    complement = block - dot(lower[count:].T, cross) + _DAMPING * jnp.diag(jnp.diagonal(block))
    factorization = factorize_hessian(complement, problem.constants.free_mask[order[:count]], 0.0)
    return SchurFactors(order, rare_diagonal, cross, factorization.inverse_factor)


def build_preconditioner(factors: SchurFactors) -> Callable[[Array], Array]:
    def precondition(vector: Array) -> Array:
        frequent, rare = jnp.split(vector[factors.order], [len(factors.inverse_factor)])
        frequent = apply_inverse_hessian(
            factors.inverse_factor, frequent - dot(rare, factors.cross)
        )
        rare = rare / factors.rare_diagonal - dot(factors.cross, frequent)
        return vector.at[factors.order].set(jnp.concatenate([frequent, rare]), unique_indices=True)

    return precondition
