"""Newton's method with conjugate gradients, where a dense Hessian is too large or too slow."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core import derivatives
from jaxlr.core.arrays import dot, get_epsilon
from jaxlr.core.linalg.cholesky import get_dependence_threshold
from jaxlr.core.linalg.conjugate_gradients import (
    MAX_FORCING_TERM,
    LinearSystem,
    compute_residual_limit,
    estimate_min_eigenvalue,
    get_accurate_tolerance,
    solve_linear_system,
)
from jaxlr.core.precision import estimate_cost_magnitude
from jaxlr.core.problem import Problem
from jaxlr.core.solvers import active_set, kronecker
from jaxlr.core.solvers.breakpoints import build_breakpoints, get_min_damping
from jaxlr.core.solvers.convergence import SHORT_STEP_THRESHOLD
from jaxlr.core.solvers.direction_solver import (
    DirectionSolver,
    replace_failure_with_nan,
)
from jaxlr.core.solvers.hessian_systems import (
    build_hessian_system,
    init_preconditioner_cache,
    update_preconditioner_cache,
)
from jaxlr.core.solvers.implicit_differentiation import InverseHessianMap
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.solver_state import SearchDirection, SolverState

_MAX_RESIDUAL_PER_TOL = 1e-5
_TF32_TOLERANCE, _FLOAT32_TOLERANCE = 1e-3, 1e-5  # The relative residuals that products can reach.
_MAX_FAST_STEPS = 40
_RESIDUAL_SLACK, _MIN_USEFUL_REDUCTION = 2, 5  # Factors on the norm of a verified residual.
_NOISE_CHANGE_ULPS = 1e4  # After a smaller step, the gradient is mostly rounding error.
# The active-set search is cheap and damped while the steps are large.
_NEAR_MAX_ROUNDS, _FAR_MAX_ROUNDS = 30, 3
_FIRST_STEP_DAMPING, _LARGE_STEP_DAMPING = 1e-2, 1e-3
_LARGE_STEP_THRESHOLD = 0.1


class NewtonCGState(NamedTuple):
    is_exhausted: Array  # Whether a solve has reached its iteration limit or the dtype's precision.
    is_full_rank: Array  # Whether dependent columns have been ruled out.
    needs_full_precision: Array  # Whether `fast_matvec` has proved too inaccurate.
    min_eigenvalue: Array  # From `estimate_min_eigenvalue` near the optimum, and NaN until then.
    model: Any  # What `build_system` keeps from one step to the next.


class ModelSolution(NamedTuple):
    vector: Array
    is_solved: Array
    has_failed: Array | bool
    cg_state: NewtonCGState


class NewtonCGSolver(DirectionSolver):
    def attach_constants(self, problem: Problem) -> Problem:
        return kronecker.attach_float32_rows(problem)

    def init_state(
        self, problem: Problem, theta: Array, is_full_rank: Array, is_warm_start: Array
    ) -> NewtonCGState:
        false, nan = jnp.zeros((), bool), jnp.full((), jnp.nan, theta.dtype)
        return NewtonCGState(false, is_full_rank, false, nan, self.init_model(problem))

    def update_penalties(
        self, problem: Problem, previous_l2: Array, direction_state: NewtonCGState
    ) -> NewtonCGState:
        return self.init_state(
            problem, previous_l2, direction_state.is_full_rank, jnp.ones((), bool)
        )

    def should_fall_back(self, state: SolverState) -> Array:
        is_exhausted, max_steps = state.direction_state.is_exhausted, self.config.max_trial_steps
        return is_exhausted if max_steps is None else is_exhausted | (state.steps >= max_steps)

    def solve_hessian_system(self, problem: Problem, theta: Array) -> InverseHessianMap:
        system, is_free = build_hessian_system(problem, theta), problem.constants.free_mask > 0
        tolerance = get_accurate_tolerance(theta)
        return replace_failure_with_nan(
            partial(solve_linear_system, system, is_free, relative_tolerance=tolerance)
        )

    def compute_direction(
        self, problem: Problem, tol: Array, state: SolverState, iterate: Iterate
    ) -> tuple[SearchDirection, NewtonCGState]:
        system, model = self.build_system(problem, state, iterate)
        cg_state, min_eigenvalue, is_singular = self.check_conditioning(
            problem, system, state.direction_state._replace(model=model), state, iterate
        )
        # A start that is not finite gives no information about the rank.
        is_full_rank = state.direction_state.is_full_rank | iterate.is_finite
        cg_state = cg_state._replace(is_full_rank=cg_state.is_full_rank & is_full_rank)
        is_near = is_near_optimum(state, iterate)
        tolerances = _choose_tolerances(problem, tol, iterate.cost, min_eigenvalue, is_near)
        vector, is_solved, has_failed, cg_state = self.minimize_model(
            problem,
            system,
            state._replace(direction_state=cg_state),
            iterate,
            tolerances,
            min_eigenvalue,
        )
        is_conditioned = min_eigenvalue > _get_min_resolved_eigenvalue(problem, system)
        is_exact = is_solved & is_near
        direction = SearchDirection(vector, is_exact, is_exact & is_conditioned, is_singular)
        return direction, cg_state._replace(is_exhausted=has_failed | (is_near & ~is_conditioned))

    # A subclass overrides the remaining methods to use another model of the Hessian.

    def init_model(self, problem: Problem) -> Any:
        return init_preconditioner_cache(problem)

    def build_system(
        self, problem: Problem, state: SolverState, iterate: Iterate
    ) -> tuple[LinearSystem, Any]:
        """Return the Hessian at `iterate`, and the new `NewtonCGState.model`."""
        cache = state.direction_state.model
        change = jnp.where(state.steps < 0, jnp.inf, iterate.max_relative_change)
        cache = update_preconditioner_cache(problem, iterate.theta, cache, change)
        return build_hessian_system(problem, iterate.theta, cache.factors), cache

    def check_conditioning(
        self,
        problem: Problem,
        system: LinearSystem,
        cg_state: NewtonCGState,
        state: SolverState,
        iterate: Iterate,
    ) -> tuple[NewtonCGState, Array, Array]:
        is_near, max_iterations = is_near_optimum(state, iterate), self.config.max_cg_iterations
        return _check_conditioning(
            problem, system, cg_state, iterate.theta, is_near, max_iterations
        )

    def minimize_model(
        self,
        problem: Problem,
        system: LinearSystem,
        state: SolverState,
        iterate: Iterate,
        tolerances: tuple[Array, Array],
        min_eigenvalue: Array,
    ) -> ModelSolution:
        cg_state: NewtonCGState = state.direction_state
        free_mask, change = problem.constants.free_mask, iterate.max_relative_change
        is_near, max_iterations = is_near_optimum(state, iterate), self.config.max_cg_iterations
        if system.fast_matvec is not None:
            is_fast = system.is_fast_accurate & ~cg_state.needs_full_precision
            # Once the gradient is mostly rounding error, repeated rough solves gain no accuracy.
            is_noise = is_near & (change < _NOISE_CHANGE_ULPS * get_epsilon(change))
            is_fast &= (state.steps < _MAX_FAST_STEPS) & ~is_noise
            vector, is_solved, is_useful = _solve_in_mixed_precision(
                problem, system, -iterate.gradient, tolerances, is_fast, is_near, max_iterations
            )
            needs_full_precision = cg_state.needs_full_precision | ~is_useful
            cg_state = cg_state._replace(needs_full_precision=needs_full_precision)
            return ModelSolution(vector, is_solved, ~is_useful & ~is_fast, cg_state)

        def solve(active_mask: Array, rhs: Array, damping: Array | float) -> tuple[Array, Array]:
            return solve_linear_system(
                system, active_mask, rhs, *tolerances, damping, max_iterations
            )

        model = active_set.QuadraticModel(system.matvec, solve, get_min_damping(free_mask))
        max_rounds = jnp.where(is_near, _NEAR_MAX_ROUNDS, _FAR_MAX_ROUNDS)
        damping = jnp.where(change > _LARGE_STEP_THRESHOLD, _LARGE_STEP_DAMPING, 0)
        damping = jnp.where(state.steps < 0, _FIRST_STEP_DAMPING, damping)
        has_l1 = problem.constants.l1 is not None
        breakpoints = build_breakpoints(problem, iterate.theta, system.diagonal) if has_l1 else None
        vector, is_solved = active_set.minimize_quadratic(
            model, breakpoints, iterate, free_mask, max_rounds, damping
        )
        # An active-set search is expected to stop at `max_rounds`.
        return ModelSolution(vector, is_solved, False if has_l1 else ~is_solved, cg_state)


def is_near_optimum(state: SolverState, iterate: Iterate) -> Array:
    return (state.steps >= 0) & (iterate.max_relative_change < SHORT_STEP_THRESHOLD)


def _choose_tolerances(
    problem: Problem, tol: Array, cost: Array, min_eigenvalue: Array, is_near: Array
) -> tuple[Array, Array]:
    """Return the relative and the absolute tolerance of a solve.

    Only an accurate direction may end the fit. Its residual must be tiny in absolute terms: one
    that has only decreased can hide the remaining error along directions of low curvature.
    """
    relative_tolerance = jnp.where(is_near, get_accurate_tolerance(cost) ** 2, MAX_FORCING_TERM)
    magnitude = estimate_cost_magnitude(problem, cost)
    if problem.constants.min_relative_weight is not None:
        magnitude *= problem.constants.min_relative_weight
    absolute_tolerance = tol * jnp.sqrt(magnitude)
    absolute_tolerance *= jnp.minimum(_MAX_RESIDUAL_PER_TOL, jnp.sqrt(min_eigenvalue) / 10)
    return relative_tolerance, absolute_tolerance


def _get_min_resolved_eigenvalue(problem: Problem, system: LinearSystem) -> Array | float:
    """Below it, damping or rounding in the products spoils a direction whatever its residual."""
    if problem.constants.l1 is not None:
        return active_set.RESOLVED_DAMPING_RATIO * get_min_damping(system.diagonal)
    assert system.scale is not None
    return get_epsilon(system.diagonal) ** 0.8 * jnp.max(system.diagonal / system.scale)


def _check_conditioning(
    problem: Problem,
    system: LinearSystem,
    cg_state: NewtonCGState,
    theta: Array,
    is_near: Array,
    max_iterations: int,
) -> tuple[NewtonCGState, Array, Array]:
    """Return the new state, the preconditioned H's smallest eigenvalue, and whether that is 0.

    L2 on every column gives a lower bound at no cost. Otherwise the eigenvalue is estimated: on
    the unpenalized columns at the start, for the rank, and once near the optimum.
    """
    assert system.scale is not None
    active_mask = is_free = problem.constants.free_mask > 0
    if (l1_weights := problem.l1_weights) is not None:
        active_mask = is_free & ~problem.find_at_breakpoint(theta)
    scaled_l2 = derivatives.compute_l2_hessian_diagonal(problem, theta) / system.scale
    bound = jnp.min(scaled_l2, where=active_mask & problem.coefficient_mask, initial=1)
    is_bound_useful = bound > get_epsilon(theta) ** 0.6 * jnp.max(system.diagonal / system.scale)
    tests_rank = ~cg_state.is_full_rank
    tests_optimum = is_near & ~is_bound_useful & jnp.isnan(cg_state.min_eigenvalue) & ~tests_rank
    mask = jnp.where(tests_rank, problem.rank_test_mask, active_mask)
    estimate = lax.cond(
        tests_rank | tests_optimum,
        lambda: estimate_min_eigenvalue(system, mask, max_iterations),
        lambda: jnp.ones((), theta.dtype),
    )
    is_dependent = estimate < get_dependence_threshold(theta)
    if l1_weights is not None:  # Exactly dependent columns have many equivalent optima.
        estimate = jnp.where(is_dependent, 1, estimate)
    previous_estimate = jnp.where(is_near, cg_state.min_eigenvalue, jnp.nan)
    estimate = jnp.where(tests_optimum, estimate, previous_estimate)
    is_singular = tests_rank & is_dependent
    cg_state = cg_state._replace(is_full_rank=~is_singular, min_eigenvalue=estimate)
    return cg_state, jnp.fmax(bound, estimate), is_singular


def _solve_in_mixed_precision(
    problem: Problem,
    system: LinearSystem,
    rhs: Array,
    tolerances: tuple[Array, Array],
    is_fast: Array,
    is_near: Array,
    max_iterations: int,
) -> tuple[Array, Array, Array]:
    """Return x, whether its full-precision residual meets `tolerances`, and whether x is useful."""
    assert system.fast_matvec is not None
    mixed = system._replace(matvec=partial(lax.cond, is_fast, system.fast_matvec, system.matvec))
    relative_tolerance, absolute_tolerance = tolerances
    active_mask = problem.constants.free_mask > 0
    min_tolerance = _TF32_TOLERANCE if problem.data.config.uses_tf32 else _FLOAT32_TOLERANCE
    relative_tolerance = jnp.maximum(relative_tolerance, jnp.where(is_fast, min_tolerance, 0))
    x, converged = solve_linear_system(
        mixed,
        active_mask,
        rhs,
        relative_tolerance,
        absolute_tolerance,
        max_iterations=max_iterations,
    )

    def compute_squared_norm(residual: Array) -> Array:
        residual = jnp.where(active_mask, residual, 0)
        return dot(residual, system.precondition(residual))

    def verify_residual() -> tuple[Array, Array]:
        initial, final = compute_squared_norm(rhs), compute_squared_norm(rhs - system.matvec(x))
        max_final = _RESIDUAL_SLACK**2 * compute_residual_limit(initial, *tolerances)
        return final <= max_final, final <= initial / _MIN_USEFUL_REDUCTION**2

    is_accurate, is_useful = lax.cond(
        is_fast & is_near, verify_residual, lambda: (converged, converged)
    )
    return x, is_accurate, is_useful
