"""The cost at and around an optimum, for standard errors, likelihood-ratio tests and profiles."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlr.core import derivatives, hessians
from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import compute_newton_direction
from jaxlr.core.precision import get_cost_scale
from jaxlr.core.problem import Problem
from jaxlr.core.solvers import exact_newton, firth, newton_loop
from jaxlr.core.solvers.direction_solver import build_step_objective
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.negative_curvature import unclip_inverse_factor
from jaxlr.core.solvers.solver_state import (
    SearchDirection,
    SolverState,
    StoppingCriteria,
    extract_solution,
    init_solver_state,
)

_TOL = 1e-7
_MAX_STEPS = 100


class CostSummary(NamedTuple):
    cost: Array
    loss: Array  # J without Firth's term.
    total_weight: Array
    cost_at_zero: Array
    cost_scale: Array  # From `get_cost_scale`: finite and non-negative.


class RestrictedFit(NamedTuple):
    theta: Array  # In the user's units.
    cost: Array
    profile_derivative: Array  # Of the restricted minimum, in the fixed value of the contrast.
    status: Array


def compute_costs(problem: Problem, theta: Array) -> CostSummary:
    constants, zero = problem.constants, jnp.zeros((), theta.dtype)
    iterate = derivatives.evaluate_iterate(problem, zero, theta, jnp.zeros_like(theta))
    total = firth.add_jeffreys_term(problem, iterate) if problem.family.is_firth else iterate
    return CostSummary(
        cost=total.cost,
        loss=iterate.cost,
        total_weight=constants.total_weight,
        cost_at_zero=constants.cost_at_zero,
        cost_scale=get_cost_scale(problem),
    )


def compute_costs_and_covariance_factor(
    problem: Problem, theta: Array
) -> tuple[CostSummary, Array]:
    """Also return a factor of the summed loss's inverse Hessian. Each column is a user's theta."""
    factor = exact_newton.compute_inverse_hessian_factor(problem, theta)
    factor = jax.vmap(problem.step_to_user, 1, -1)(factor)
    return compute_costs(problem, theta), factor / jnp.sqrt(problem.constants.total_weight)


def minimize_restricted_cost(
    problem: Problem, theta: Array, fixed_mask: Array, contrast: Array
) -> RestrictedFit:
    """Minimize J, fixing sum(contrast * theta) and the coefficients of the columns in the mask."""
    free_mask = problem.constants.free_mask * ~problem.expand_column_values(fixed_mask)
    normal = jax.grad(lambda step: jnp.sum(contrast * problem.step_to_user(step)))(theta)
    normal *= free_mask

    def compute_multiplier(iterate: Iterate) -> Array:
        return dot(iterate.gradient, normal) / dot(normal, normal)

    def compute_direction(_: SolverState, iterate: Iterate) -> tuple[SearchDirection, None]:
        floor, is_damped = exact_newton.compute_curvature_floor(iterate)
        compute_hessian = partial(hessians.compute_hessian, problem, iterate.theta, floor=floor)
        factorization = exact_newton.factorize_exact_hessian(compute_hessian, free_mask)
        # H can be indefinite along `normal` at a restricted minimum, so that is no failure.
        factor = unclip_inverse_factor(
            problem, iterate, factorization.inverse_factor, compute_hessian, free_mask
        ).matrix
        whitened_normal = dot(normal, factor)
        whitened_normal = jnp.nan_to_num(whitened_normal / jnp.linalg.norm(whitened_normal))
        factor -= jnp.outer(dot(factor, whitened_normal), whitened_normal)
        # The gradient stays large along `normal`, and its rounding error would dominate the rest.
        gradient = iterate.gradient - jnp.nan_to_num(compute_multiplier(iterate)) * normal
        if problem.family.is_firth:
            projected = iterate._replace(gradient=gradient)
            return firth.compute_exact_firth_direction(problem, projected, factor), None
        vector = compute_newton_direction(factor, gradient)
        is_resolved, is_singular = factorization.is_positive_definite, jnp.zeros((), bool)
        return SearchDirection(vector, is_resolved & ~is_damped, is_resolved, is_singular), None

    criteria = StoppingCriteria(jnp.asarray(_TOL), jnp.int32(_MAX_STEPS), jnp.zeros(()))
    objective = build_step_objective(problem, criteria.recession_tolerance)
    if problem.family.is_firth:
        objective = objective._replace(evaluate=partial(firth.evaluate_firth_iterate, problem))
    take_step = partial(newton_loop.take_newton_step, objective, compute_direction, criteria)
    state = newton_loop.run_loop(take_step, init_solver_state(theta, None)).state
    return RestrictedFit(
        theta=problem.to_user(extract_solution(state)),
        cost=state.iterate.cost,
        profile_derivative=compute_multiplier(state.iterate),
        status=state.status,
    )
