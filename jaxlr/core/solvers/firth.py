"""Firth's method: J plus the Jeffreys term, which is a function of J's own Hessian.

That Hessian is a sum over blocks of rows, so reverse mode is applied in two stages: from the term
to the sum, and from the sum to theta one block at a time.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core import derivatives, hessians
from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import apply_inverse_hessian
from jaxlr.core.linalg.conjugate_gradients import (
    LinearSystem,
    get_accurate_tolerance,
    solve_linear_system,
)
from jaxlr.core.matrices.block_reduction import reduce_blocks
from jaxlr.core.objective import RowBlock, compute_linear_predictor
from jaxlr.core.penalties import compute_jeffreys_penalty, compute_log_determinant
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.exact_newton import compute_inverse_hessian_factor
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.solver_state import SearchDirection

_SINGULAR_COST = 1e10  # The term is infinite there, but NONFINITE would name the wrong cause.


def evaluate_firth_iterate(problem: Problem, theta: Array, step: Array) -> Iterate:
    """Return what `derivatives.evaluate_iterate` does, with the Jeffreys term."""
    iterate = derivatives.evaluate_iterate(problem, jnp.zeros((), theta.dtype), theta, step)
    return add_jeffreys_term(problem, iterate)


def add_jeffreys_term(problem: Problem, iterate: Iterate) -> Iterate:
    free_mask = problem.constants.free_mask
    inverse_factor = compute_inverse_hessian_factor(problem, iterate.theta)  # It is triangular.
    pivots = jnp.where(free_mask > 0, jnp.diagonal(inverse_factor), 1)
    term = _compute_term(problem, -2 * jnp.sum(jnp.log(jnp.abs(pivots))))
    gradient = _compute_term_gradient(problem, inverse_factor, jnp.diag(free_mask), iterate.theta)
    is_finite = jnp.isfinite(term)
    return iterate._replace(
        cost=iterate.cost + jnp.where(is_finite, term, _SINGULAR_COST),
        gradient=iterate.gradient + jnp.where(is_finite, gradient, 0),
    )


def make_firth_system_solver(
    problem: Problem, theta: Array, inverse_factor: Array
) -> Callable[[Array], tuple[Array, Array]]:
    """Return the map from v to (H^-1 v, converged), where H includes the Jeffreys term.

    `inverse_factor` is that of the preconditioner. The solution stays in its column space.
    """
    basis = compute_inverse_hessian_factor(problem, theta)
    multiply_without_term = derivatives.make_hessian_matvec(problem, theta)

    def compute_gradient(theta: Array) -> Array:
        hessian = hessians.compute_hessian(problem, theta, basis)
        return _compute_term_gradient(problem, basis, hessian, theta)

    def multiply(vector: Array) -> Array:
        return multiply_without_term(vector) + jax.jvp(compute_gradient, (theta,), (vector,))[1]

    precondition = partial(apply_inverse_hessian, inverse_factor)
    return partial(
        solve_linear_system,
        LinearSystem(multiply, jnp.zeros_like(theta), precondition),
        problem.constants.free_mask > 0,
        relative_tolerance=get_accurate_tolerance(theta),
        max_iterations=2 * problem.parameter_count + 10,
        # The term is not convex. A step of one standard error leaves the region of a saddle.
        negative_curvature_step_norm=lax.rsqrt(problem.constants.total_weight),
    )


def compute_exact_firth_direction(
    problem: Problem, iterate: Iterate, inverse_factor: Array
) -> SearchDirection:
    solve = make_firth_system_solver(problem, iterate.theta, inverse_factor)
    vector, is_solved = solve(-iterate.gradient)
    return SearchDirection(vector, is_solved, is_solved, jnp.zeros((), bool))


def _compute_term(problem: Problem, log_determinant: Array) -> Array:
    constants = problem.constants
    return compute_jeffreys_penalty(
        log_determinant,
        constants.standardization.inverse_scale,
        constants.free_mask,
        constants.total_weight,
        problem.layout,
    )


def _compute_term_gradient(problem: Problem, basis: Array, hessian: Array, theta: Array) -> Array:
    """Return the gradient of the term, where `hessian` is basis' H basis for J's H at theta."""
    free_mask = problem.constants.free_mask

    def compute_term(hessian: Array) -> Array:
        return _compute_term(problem, compute_log_determinant(hessian, free_mask))

    hessian_cotangent = jax.grad(compute_term)(hessian)

    def accumulate(gradient: Array, rows: RowBlock) -> Array:
        design = dot(rows.design, basis)
        row_cotangents = jnp.sum(dot(design, hessian_cotangent) * design, axis=1)

        def compute_contribution(theta: Array) -> Array:
            z = compute_linear_predictor(theta, rows, problem.layout)
            return dot(row_cotangents, hessians.compute_row_curvature(problem.family, z, rows))

        return gradient + jax.grad(compute_contribution)(theta)

    return reduce_blocks(problem, accumulate, jnp.zeros_like(theta)) * free_mask
