"""The Laplace approximation of a ridge fit's posterior, differentiable in its arguments."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlr.core.arrays import dot
from jaxlr.core.families.custom import Family
from jaxlr.core.optimum import Optimum
from jaxlr.core.penalties import compute_jeffreys_penalty
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.core.solution import Solution
from jaxlr.core.solve import solve_and_apply
from jaxlr.core.validation import ModelOptions, SolveArguments

_HESSIAN_BATCH_ELEMENT_COUNT = 2**22  # Bounds batch size * rows * predictors.


class LaplaceApproximation(NamedTuple):
    """The result of `solve_laplace`; a pytree.

    Attributes:
        solution: The posterior mode, as `solve` returns it.
        covariance: The posterior covariance of `solution.theta`, with that shape twice.
        log_evidence: The log marginal likelihood of y.
    """

    solution: Solution
    covariance: Array
    log_evidence: Array


def solve_laplace(
    X: ArrayLike,
    y: ArrayLike,
    *,
    l2: ArrayLike,
    family: str | Family = "binomial",
    class_count: int | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    init: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 100,
) -> LaplaceApproximation:
    """Fit as `solve` does, and approximate the posterior by a normal distribution at its mode.

    The prior of a coefficient is normal with variance 1 / l2. The intercept, and a coefficient
    with l2 = 0, have a flat prior of density 1. The gaussian family has noise variance 1. If the
    fit does not converge, the covariance and the log evidence are NaN.
    """
    arguments = SolveArguments(X, y, l2, 0, weights, offset)
    options = ModelOptions(family, intercept, class_count=class_count)
    return solve_and_apply(_approximate_posterior, arguments, init, options, "auto", tol, max_steps)


def _approximate_posterior(optimum: Optimum) -> LaplaceApproximation:
    solution, arguments, problem = optimum.solution, optimum.arguments, optimum.problem
    free_mask, total_weight = problem.constants.free_mask, arguments.total_weight
    identity = jnp.eye(problem.parameter_count, dtype=free_mask.dtype)
    hessian = jnp.where(jnp.outer(free_mask, free_mask) > 0, _compute_hessian(optimum), identity)
    lower = jnp.linalg.cholesky(hessian)
    inverse_lower = lax.linalg.triangular_solve(lower, identity, lower=True, left_side=True)
    factor = jax.vmap(problem.step_to_user)(inverse_lower * free_mask[None])
    factor = factor[..., -solution.theta.shape[-1] :].reshape(problem.parameter_count, -1)
    covariance = (dot(factor.T, factor) / total_weight).reshape(2 * solution.theta.shape)

    # The Jeffreys penalty is minus half the same log determinant, divided by the total weight.
    inverse_scale = problem.constants.standardization.inverse_scale
    jeffreys_penalty = compute_jeffreys_penalty(
        2 * jnp.sum(jnp.log(jnp.diagonal(lower))),
        inverse_scale,
        problem.unflatten_parameters(free_mask),
        total_weight,
        problem.layout,
    )
    l2 = problem.expand_column_values(jnp.broadcast_to(arguments.l2, inverse_scale.shape))
    log_priors = jnp.log(jnp.where(l2 > 0, l2, 2 * math.pi))  # A flat prior does not cancel 2 pi.
    log_evidence = total_weight * (jeffreys_penalty - solution.cost)
    log_evidence += jnp.sum(free_mask * log_priors) / 2 - _sum_log_normalizers(optimum)
    validity = jnp.where(solution.converged, jnp.ones_like(log_evidence), jnp.nan)
    return LaplaceApproximation(solution, covariance * validity, log_evidence * validity)


def _sum_log_normalizers(optimum: Optimum) -> Array:
    normalizers = optimum.problem.family.compute_log_normalizer(optimum.arguments.y)
    if (weights := optimum.arguments.weights) is None:
        return jnp.sum(normalizers)
    return dot(weights, jnp.where((weights > 0) | jnp.isfinite(normalizers), normalizers, 0))


def _compute_hessian(optimum: Optimum) -> Array:
    """Return `jax.hessian` of J, a batch of columns at a time to bound the memory."""
    problem, theta = optimum.problem, optimum.theta
    if problem.parameter_count > MAX_HESSIAN_SIZE:
        raise ValueError(
            f"X and y give {problem.parameter_count} parameters, but solve_laplace forms a "
            f"dense covariance and takes at most {MAX_HESSIAN_SIZE}. Use fewer columns or classes."
        )

    @jax.checkpoint
    def multiply(vector: Array) -> Array:
        return jax.jvp(jax.grad(optimum.compute_cost), (theta,), (vector,))[1]

    batch_size = _HESSIAN_BATCH_ELEMENT_COUNT // optimum.arguments.y.size
    batch_size = min(max(batch_size, 1), problem.parameter_count)
    return lax.map(
        multiply, jnp.eye(problem.parameter_count, dtype=theta.dtype), batch_size=batch_size
    )
