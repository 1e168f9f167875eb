"""The influence of each row on the optimum."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import broadcast_rows, dot
from jaxlr.core.matrices.block_reduction import reduce_indexed_blocks
from jaxlr.core.objective import RowBlock, compute_linear_predictor
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.exact_newton import compute_inverse_hessian_factor

_MIN_RESIDUAL_VARIANCE = 1e-12  # 1 - leverage. At 0, a leave-one-out gradient is 0 / 0.


def compute_row_loss_gradients(problem: Problem, theta: Array) -> Array:
    """Return the derivative of the summed loss in each row's z, in the user's layout."""
    return _convert_gradients(
        problem, _map_rows(problem, partial(_compute_gradients, problem, theta))
    )


def compute_hc3_loss_gradients(problem: Problem, theta: Array, as_counts: Array) -> Array:
    """Return `compute_row_loss_gradients`, each divided by 1 - the row's leverage."""
    inverse_factor = compute_inverse_hessian_factor(problem, theta)

    def compute_for_block(rows: RowBlock) -> Array:
        covariances = _compute_predictor_covariances(problem, inverse_factor, rows)
        return _compute_loo_gradients(problem, theta, rows, covariances, as_counts)

    return _convert_gradients(problem, _map_rows(problem, compute_for_block))


def compute_loo_predictor_changes(problem: Problem, theta: Array) -> Array:
    """Return the change in each row's z from one Newton step on all the other rows."""
    problem = problem.restrict_to_active_set(theta)
    inverse_factor = compute_inverse_hessian_factor(problem, theta)

    def compute_for_block(rows: RowBlock) -> Array:
        covariances = _compute_predictor_covariances(problem, inverse_factor, rows)
        gradients = _compute_loo_gradients(problem, theta, rows, covariances)
        return jnp.sum(covariances * gradients[:, None], axis=2)

    return problem.family.expand_scores(_map_rows(problem, compute_for_block))


def _compute_gradients(problem: Problem, theta: Array, rows: RowBlock) -> Array:
    """Return the derivative of each row's weighted loss in its z."""
    z = compute_linear_predictor(problem.unflatten_parameters(theta), rows, problem.layout)
    gradients = jax.vmap(jax.grad(problem.family.compute_loss))(z, rows.y)
    return broadcast_rows(rows.weights, gradients) * gradients


def _compute_predictor_covariances(
    problem: Problem, inverse_factor: Array, rows: RowBlock
) -> Array:
    """Return each row's covariance matrix of z, where theta has covariance H^-1 = W W'."""
    design, count = rows.design, problem.family.predictor_count
    if problem.layout.has_thresholds:
        intercepts, coef = problem.layout.split_parameters(inverse_factor.T)
        products = dot(rows.dense_X, coef.T)
        mixed = dot(products, intercepts)
        variances = jnp.sum(products * products, axis=1)[:, None, None]
        return dot(intercepts.T, intercepts)[None] + mixed[:, None] + mixed[..., None] + variances
    if count == 1:
        return jnp.sum(jnp.square(dot(design, inverse_factor)), axis=1)[:, None, None]

    def compute_for_class(covariance_rows: Array) -> Array:
        products = dot(design, covariance_rows).reshape(len(design), count, -1)
        return jnp.sum(products * design[:, None], axis=2)

    covariance = dot(inverse_factor, inverse_factor.T).reshape(count, -1, len(inverse_factor))
    return lax.map(compute_for_class, covariance).transpose(1, 0, 2)


def _compute_loo_gradients(
    problem: Problem,
    theta: Array,
    rows: RowBlock,
    covariances: Array,
    as_counts: Array | bool = False,
) -> Array:
    """Return each row's loss gradient after one Newton step without that row, as a matrix.

    With `as_counts`, the step omits one unit of the row's weight.
    """
    z = compute_linear_predictor(problem.unflatten_parameters(theta), rows, problem.layout)
    hessians = jax.vmap(jax.hessian(problem.family.compute_loss))(z, rows.y)
    unit_weights = (rows.weights > 0) / problem.constants.total_weight
    omitted_weights = jnp.where(as_counts, unit_weights, rows.weights)
    hessians = hessians.reshape(covariances.shape) * omitted_weights[:, None, None]
    gradients = _compute_gradients(problem, theta, rows).reshape(len(z), -1)
    leverages = jnp.sum(hessians[..., None] * covariances[:, None], axis=2)
    residual = jnp.eye(gradients.shape[1])[None] - leverages
    if gradients.shape[1] == 1:
        gradients, determinants = gradients / residual[:, 0], residual[:, 0, 0]
    else:
        gradients = jnp.linalg.solve(residual, gradients[..., None])[..., 0]
        determinants = jnp.linalg.det(residual)
    return jnp.where(determinants[:, None] > _MIN_RESIDUAL_VARIANCE, gradients, jnp.nan)


def _convert_gradients(problem: Problem, gradients: Array) -> Array:
    """Convert gradients of the mean loss in the solver's z to the summed loss in the user's."""
    family = problem.family
    transpose = jax.vjp(family.reduce_scores, family.expand_scores(gradients))[1]
    return transpose(gradients)[0] * problem.constants.total_weight


def _map_rows(problem: Problem, function: Callable[[RowBlock], Array]) -> Array:
    """Collect per-row values in the shape of z. They must be 0 for rows of weight 0."""
    y, shape = problem.data.y, problem.family.predictor_shape

    def accumulate(values: Array, rows: RowBlock, indices: Array) -> Array:
        return values.at[indices].add(function(rows).reshape(-1, *shape))

    return reduce_indexed_blocks(problem, accumulate, jnp.zeros((len(y), *shape), y.dtype))
