"""The Hessian as a linear operator with a preconditioner, for conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core import derivatives, hessians
from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import factorize_hessian
from jaxlr.core.linalg.conjugate_gradients import LinearSystem
from jaxlr.core.matrices import row_blocks
from jaxlr.core.objective import compute_linear_predictor
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.problem import Problem
from jaxlr.core.solvers import kronecker, schur
from jaxlr.core.subsampling import draw_row_indices

_ROWS_PER_FREQUENT_COLUMN = 32
_SINGLE_INTERCEPT_LAYOUT = ParameterLayout()

type _Preconditioner = Callable[[Array], Array]


class PreconditionerCache(NamedTuple):
    """The part of a preconditioner that is worth keeping while theta changes little.

    Attributes:
        factors: For `build_hessian_system`. It is None if the preconditioner has no such part.
        age: The sum of `max_relative_change` since they were computed.
    """

    factors: Any
    age: Array


def _select_preconditioner(problem: Problem) -> Any:
    """Return the module whose factors apply to this problem, or None."""
    return next((each for each in (kronecker, schur) if each.is_applicable(problem)), None)


def init_preconditioner_cache(problem: Problem) -> PreconditionerCache:
    preconditioner = _select_preconditioner(problem)
    factors = None if preconditioner is None else preconditioner.allocate_factors(problem)
    return PreconditionerCache(factors, jnp.full((), jnp.inf, problem.data.y.dtype))


def update_preconditioner_cache(
    problem: Problem, theta: Array, cache: PreconditionerCache, change: Array
) -> PreconditionerCache:
    if (preconditioner := _select_preconditioner(problem)) is None:
        return cache
    return lax.cond(
        cache.age + change < preconditioner.MAX_AGE,
        lambda: cache._replace(age=cache.age + change),
        lambda: PreconditionerCache(
            preconditioner.compute_factors(problem, theta), jnp.zeros_like(change)
        ),
    )


def build_hessian_system(problem: Problem, theta: Array, factors: Any = None) -> LinearSystem:
    if kronecker.is_applicable(problem):
        factors = factors or kronecker.compute_factors(problem, theta)
        return kronecker.build_system(problem, theta, factors)
    l2_diagonal = derivatives.compute_l2_hessian_diagonal(problem, theta)
    diagonal = hessians.compute_hessian_diagonal(problem, theta)
    diagonal = jnp.where(diagonal > 0, diagonal, 1)
    matvec = derivatives.make_hessian_matvec(problem, theta)

    if schur.is_applicable(problem):
        precondition = schur.build_preconditioner(factors or schur.compute_factors(problem, theta))
        return LinearSystem(matvec, diagonal, precondition, diagonal)
    has_frequent_columns = problem.data.X.get_frequent_columns() is not None
    if has_frequent_columns and (rows := row_blocks.get_full_block(problem)):
        z = compute_linear_predictor(problem.unflatten_parameters(theta), rows, problem.layout)
        curvature = hessians.compute_row_curvature(problem.family, z, rows)
        curvature = jnp.maximum(curvature.reshape(len(curvature), -1).mean(axis=1), 0)
        has_thresholds = problem.layout.has_thresholds
        build = _build_threshold_preconditioner if has_thresholds else _build_block_preconditioner
        precondition = build(problem, curvature, diagonal, l2_diagonal)
        return LinearSystem(matvec, diagonal, precondition, diagonal)
    # With far fewer rows than columns, H is the penalty plus a matrix of low rank. Scaling by the
    # penalty alone keeps all the other eigenvalues equal.
    column_count = problem.count_free_parameters() / problem.family.predictor_count
    is_wide = 4 * problem.data.row_count.astype(theta.dtype) < 3 * column_count
    scales_by_penalty = is_wide & (l2_diagonal > 0) & (problem.constants.l1 is None)
    scale = jnp.where(scales_by_penalty, l2_diagonal, diagonal)
    return LinearSystem(matvec, diagonal, lambda vector: vector / scale, scale)


def _build_block_preconditioner(
    problem: Problem, curvature: Array, diagonal: Array, l2_diagonal: Array
) -> _Preconditioner:
    """Invert the diagonal, except for a dense block of one intercept and the frequent columns.

    Those columns overlap in most rows. Their correlations come from rows drawn in proportion to
    `curvature`. All vectors have `_SINGLE_INTERCEPT_LAYOUT`, once for each predictor.
    """
    X, predictor_count = problem.data.X, problem.family.predictor_count
    columns = X.get_frequent_columns()
    assert columns is not None
    indices = _SINGLE_INTERCEPT_LAYOUT.expand_column_values(columns + 1)
    row_count = min(_ROWS_PER_FREQUENT_COLUMN * len(indices), 2 * problem.costs.row_count)
    row_indices = draw_row_indices(problem.data._replace(weights=curvature), row_count)
    inverse_scale = problem.constants.standardization.inverse_scale[columns]
    design = X.take_frequent_columns(row_indices) * inverse_scale[None]
    design = _SINGLE_INTERCEPT_LAYOUT.expand_column_values(design, 1)
    block = dot(design.T, design) * (jnp.sum(curvature) / row_count)

    def average_predictors(values: Array) -> Array:
        return values.reshape(predictor_count, -1)[:, indices].mean(axis=0)

    # The curvature of one more row covers a column that the draw missed.
    block += jnp.diag(average_predictors(l2_diagonal) + average_predictors(diagonal) / row_count)
    factorization = factorize_hessian(block, jnp.ones_like(block[0]), 0.0)
    factor = jnp.sqrt(factorization.diagonal)[:, None] * factorization.inverse_factor
    inverse_correlation = dot(factor, factor.T)
    scale = lax.rsqrt(diagonal).reshape(predictor_count, -1)

    def precondition(vector: Array) -> Array:
        scaled = scale * vector.reshape(scale.shape)
        decorrelated = scaled.at[:, indices].set(dot(scaled[:, indices], inverse_correlation))
        return (scale * decorrelated).ravel()

    return precondition


def _build_threshold_preconditioner(
    problem: Problem, curvature: Array, diagonal: Array, l2_diagonal: Array
) -> _Preconditioner:
    """Treat a shift of all thresholds as the intercept, and add the inverse of their diagonal."""
    layout, single = problem.layout, _SINGLE_INTERCEPT_LAYOUT
    shift_curvature = jnp.sum(curvature) + jnp.finfo(curvature.dtype).tiny
    precondition_shift = _build_block_preconditioner(
        problem,
        curvature,
        single.join_parameters(shift_curvature, layout.get_coefficients(diagonal)),
        single.expand_column_values(layout.get_coefficients(l2_diagonal)),
    )

    def precondition(vector: Array) -> Array:
        intercepts, coef = layout.split_parameters(vector)
        reduced = precondition_shift(single.join_parameters(jnp.sum(intercepts), coef))
        shift, coef = single.split_parameters(reduced)
        return layout.join_parameters(shift + intercepts / layout.get_thresholds(diagonal), coef)

    return precondition
