"""The Newton step under an L1 penalty or bounds, from a dense Hessian."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import get_epsilon
from jaxlr.core.linalg.cholesky import factorize_hessian, get_hessian_relative_error
from jaxlr.core.precision import estimate_gradient_noise
from jaxlr.core.problem import Problem
from jaxlr.core.solvers import active_set
from jaxlr.core.solvers.breakpoints import build_breakpoints
from jaxlr.core.solvers.convergence import get_cancellation_threshold
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.quadratic_models import make_cholesky_model, make_qr_model


def solve_l1_subproblem(
    problem: Problem,
    hessian: Array,
    iterate: Iterate,
    max_rounds: Array | int = active_set.MAX_ROUNDS,
) -> tuple[Array, Array]:
    """Return the proximal Newton step by Cholesky, and whether it is accurate."""
    is_calibrated, theta = problem.family.has_calibrated_loss, iterate.theta
    # With no reliable estimate of the noise, every ill-conditioned subproblem is left to QR.
    noise = estimate_gradient_noise(problem, iterate.cost) if is_calibrated else 0.0
    model = make_cholesky_model(hessian, noise)
    breakpoints = build_breakpoints(problem, theta, jnp.diagonal(hessian))
    step, is_solved = active_set.minimize_quadratic(
        model, breakpoints, iterate, problem.constants.free_mask, max_rounds
    )
    # Huge coefficients cancel one another, and then even a gradient within rounding error matters.
    if not is_calibrated:
        max_coefficient = get_cancellation_threshold(problem.family)
        return step, is_solved & (jnp.max(jnp.abs(theta)) < max_coefficient)
    size = jnp.max(jnp.abs(theta) * jnp.sqrt(jnp.abs(jnp.diagonal(hessian))))
    max_size = get_epsilon(size) ** -0.3 * problem.constants.predictor_scale
    return step, is_solved & (size < max_size)


def compute_proximal_step(
    problem: Problem,
    hessian: Array,
    compute_hessian: Callable[[Array], Array] | None,
    iterate: Iterate,
    sampled: Array | bool,
    is_full_rank: Array,
) -> tuple[Array, Array, Array]:
    """Return the step, whether it is accurate, and whether the unpenalized columns are independent.

    Where Cholesky fails on a Hessian of all rows, QR is used if there is a `compute_hessian`,
    which maps a basis to basis' H basis. With `is_full_rank`, the caller has tested the rank, and
    bounded columns may be dependent.
    """
    free_mask = problem.constants.free_mask
    unpenalized_mask = jnp.where(
        problem.rank_test_mask & ~(is_full_rank & problem.constrained_mask), free_mask, 0
    )
    relative_error = get_hessian_relative_error(free_mask)
    is_independent = lax.cond(
        jnp.any((unpenalized_mask > 0) & problem.coefficient_mask),
        lambda: factorize_hessian(hessian, unpenalized_mask, relative_error).is_positive_definite,
        lambda: jnp.ones((), bool),
    )
    step, is_solved = solve_l1_subproblem(problem, hessian, iterate)
    if compute_hessian is None:
        return step, is_solved, is_independent

    def solve_by_qr() -> tuple[Array, Array, Array]:
        noise = estimate_gradient_noise(problem, iterate.cost)
        model, are_independent = make_qr_model(hessian, compute_hessian, free_mask, noise)
        breakpoints = build_breakpoints(problem, iterate.theta, jnp.diagonal(hessian))
        result = active_set.solve_by_single_pivots(model, breakpoints, iterate, free_mask, step)
        return *result, are_independent(unpenalized_mask > 0)

    is_final = (is_solved & is_independent) | sampled | ~iterate.is_finite
    return lax.cond(is_final, lambda: (step, is_solved, is_independent), solve_by_qr)
