"""The effect of the gradient's rounding error on the fitted means."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import get_epsilon
from jaxlr.core.derivatives import evaluate_iterate
from jaxlr.core.hessians import compute_hessian
from jaxlr.core.linalg.cholesky import apply_inverse_hessian, factorize_hessian
from jaxlr.core.linalg.conjugate_gradients import solve_linear_system
from jaxlr.core.precision import estimate_gradient_noise
from jaxlr.core.problem import Problem
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE
from jaxlr.core.solvers.hessian_systems import build_hessian_system
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.subsampling import draw_uniform

# A random vector has a larger component than this along any one direction.
_RELATIVE_RESIDUAL = 1e-4

type _LinearSolver = Callable[[Array], tuple[Array, Array]]  # v -> (H^-1 v, whether it is valid).


def measure_noise_step(problem: Problem, iterate: Iterate) -> Array:
    """Return the `max_relative_change` of a Newton step on a gradient of rounding error only.

    The first solve finds the signs that H^-1 amplifies most, as in Hager's norm estimator. The
    result is infinite if a solve fails.
    """
    theta = iterate.theta
    problem = problem.restrict_to_active_set(theta)
    diagonal, solve = _build_linear_solver(problem, theta)
    # The rounding error of z changes each row's gradient in proportion to its curvature, whose
    # mean is the intercept's entry. That term dominates if the curvature is unbounded.
    predictor_noise = get_epsilon(theta) * problem.constants.predictor_scale * jnp.sqrt(diagonal[0])
    noise = jnp.maximum(estimate_gradient_noise(problem, iterate.cost), predictor_noise)
    noise *= jnp.sqrt(diagonal)

    def amplify(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        step, is_valid = solve(noise * jnp.where(index == 0, carry[0], jnp.sign(carry[0])))
        return step, is_valid & carry[1]

    initial = (draw_uniform(theta.shape, theta.dtype) - 0.5, jnp.ones((), bool))
    step, is_valid = lax.fori_loop(0, 2, amplify, initial)
    change = evaluate_iterate(problem, jnp.zeros((), theta.dtype), theta, step).max_relative_change
    return jnp.where(is_valid, change, jnp.inf)


def _build_linear_solver(problem: Problem, theta: Array) -> tuple[Array, _LinearSolver]:
    """Return the diagonal of the Hessian H, and a solver on the free parameters."""
    free_mask = problem.constants.free_mask
    is_large = problem.parameter_count > MAX_AUTO_HESSIAN_SIZE
    if problem.costs.is_streamed:  # Each product of conjugate gradients takes a pass.
        is_large = problem.costs.column_count * problem.family.predictor_count > MAX_HESSIAN_SIZE
    if is_large:
        system = build_hessian_system(problem, theta)
        return system.diagonal, lambda vector: solve_linear_system(
            system, free_mask > 0, vector, _RELATIVE_RESIDUAL
        )
    hessian = compute_hessian(problem, theta)
    factorization = factorize_hessian(hessian, free_mask, get_epsilon(theta))
    return factorization.diagonal, lambda vector: (
        apply_inverse_hessian(factorization.inverse_factor, vector),
        factorization.is_positive_definite,
    )
