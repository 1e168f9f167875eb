"""The solver of a Firth fit. Its cost is not convex, so the start can decide the minimum.

The first start is the ordinary fit, if that has an optimum. Unless the Jeffreys term is a small
correction there, the caller's start is tried too, and the lower minimum is the result.
"""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot, get_epsilon, select_tree
from jaxlr.core.derivatives import evaluate_iterate
from jaxlr.core.problem import Problem
from jaxlr.core.solution import Status
from jaxlr.core.solvers import convergence, firth, newton_loop
from jaxlr.core.solvers.direction_solver import DirectionSolver, replace_failure_with_nan
from jaxlr.core.solvers.exact_newton import (
    ExactHessianState,
    ExactNewtonSolver,
    compute_inverse_hessian_factor,
)
from jaxlr.core.solvers.implicit_differentiation import InverseHessianMap
from jaxlr.core.solvers.line_search import Iterate, StepObjective
from jaxlr.core.solvers.solver_selection import Algorithm, SolverConfig
from jaxlr.core.solvers.solver_state import (
    RUNNING,
    SearchDirection,
    SolverState,
    StoppingCriteria,
    extract_solution,
    init_solver_state,
)

_MAX_ORDINARY_STEPS = 50
_ORDINARY_TOL = 1e-5
_ORDINARY_RECESSION_TOLERANCE = 1e-6
_MAX_STEP_STANDARD_ERRORS = 0.1  # The root mean square over the parameters.
_SMALL_CORRECTION_THRESHOLD = 0.01
_COST_ERROR_ULPS = 100
# The Hessian of J alone gives the direction until one of these limits is reached.
_SMALL_HESSIAN_THRESHOLD = 1e6  # row_count * parameter_count ** 2
_MAX_INEXACT_STEPS = 7
_MAX_CONTRACTION_RATE, _NEAR_OPTIMUM_CHANGE = 0.1, 0.05

_ORDINARY_SOLVER = ExactNewtonSolver(SolverConfig(Algorithm.EXACT_NEWTON))


class FirthPhase(IntEnum):
    ORDINARY = 0  # No Jeffreys term.
    FROM_ORDINARY = 1
    FROM_START = 2
    FINAL = 3


class PhaseState(NamedTuple):
    """The part of `FirthState` that each phase resets."""

    hessian_state: ExactHessianState
    uses_exact_direction: Array  # Whether the direction includes the Jeffreys term's Hessian.
    max_relative_change: Array  # Over the steps of this phase.


class FirthState(NamedTuple):
    current: PhaseState
    initial: PhaseState
    phase: Array
    start: Array
    best_theta: Array
    best_cost: Array

    def is_in_phase(self, phase: FirthPhase) -> Array:
        return self.phase == int(phase)


class FirthSolver(DirectionSolver):
    def init_state(
        self, problem: Problem, theta: Array, is_full_rank: Array, is_warm_start: Array
    ) -> FirthState:
        initial = PhaseState(
            _ORDINARY_SOLVER.init_state(problem, theta, is_full_rank, is_warm_start),
            uses_exact_direction=jnp.asarray(self.config.uses_plain_hessian),
            max_relative_change=jnp.zeros((), theta.dtype),
        )
        best_cost = jnp.full((), jnp.inf, theta.dtype)
        return FirthState(initial, initial, jnp.int32(FirthPhase.ORDINARY), theta, theta, best_cost)

    def compute_direction(
        self, problem: Problem, tol: Array, state: SolverState, iterate: Iterate
    ) -> tuple[SearchDirection, FirthState]:
        """Use J's Hessian while its steps contract, as they do if no row has high leverage."""
        firth_state: FirthState = state.direction_state
        current, has_term = firth_state.current, ~firth_state.is_in_phase(FirthPhase.ORDINARY)
        ordinary, hessian_state = _ORDINARY_SOLVER.compute_direction(
            problem, tol, state._replace(direction_state=current.hessian_state), iterate
        )
        change, inverse_factor = iterate.max_relative_change, hessian_state.inverse_factor
        assert inverse_factor is not None
        rate = convergence.compute_step_norm_ratio(ordinary.vector, state.direction.vector)
        is_slow = (change < _NEAR_OPTIMUM_CHANGE) & (rate > _MAX_CONTRACTION_RATE)
        is_small = problem.costs.row_count * problem.parameter_count**2 < _SMALL_HESSIAN_THRESHOLD
        uses_exact_direction = current.uses_exact_direction | (state.steps > _MAX_INEXACT_STEPS)
        uses_exact_direction |= (is_slow | is_small) & (state.steps > 0)
        direction = lax.cond(
            uses_exact_direction & ordinary.is_resolved & has_term,
            partial(firth.compute_exact_firth_direction, problem, iterate, inverse_factor),
            lambda: ordinary._replace(is_exact=ordinary.is_exact & ~has_term),
        )
        max_change = jnp.maximum(current.max_relative_change, change)
        current = PhaseState(hessian_state, uses_exact_direction, max_change)
        return direction, firth_state._replace(current=current)

    def solve_hessian_system(self, problem: Problem, theta: Array) -> InverseHessianMap:
        factor = compute_inverse_hessian_factor(problem, theta)
        return replace_failure_with_nan(firth.make_firth_system_solver(problem, theta, factor))

    def take_step(
        self, problem: Problem, criteria: StoppingCriteria, state: SolverState
    ) -> SolverState:
        criteria = convergence.tighten_for_cancellation(criteria, problem, state.iterate.theta)
        is_ordinary = state.direction_state.is_in_phase(FirthPhase.ORDINARY)
        recession_tolerance = jnp.where(is_ordinary, _ORDINARY_RECESSION_TOLERANCE, 0)
        criteria = StoppingCriteria(
            tol=jnp.where(is_ordinary, jnp.maximum(criteria.tol, _ORDINARY_TOL), criteria.tol),
            max_steps=jnp.where(is_ordinary, _MAX_ORDINARY_STEPS, criteria.max_steps),
            recession_tolerance=recession_tolerance.astype(criteria.tol.dtype),
        )

        def evaluate(theta: Array, step: Array) -> Iterate:
            iterate = evaluate_iterate(problem, criteria.recession_tolerance, theta, step)
            add_term = partial(firth.add_jeffreys_term, problem, iterate)
            return lax.cond(is_ordinary, lambda: iterate, add_term)

        compute_direction = partial(self.compute_direction, problem, criteria.tol)
        objective = StepObjective(evaluate)
        state = newton_loop.take_newton_step(objective, compute_direction, criteria, state)
        return _advance_phase(problem, state)


def _advance_phase(problem: Problem, state: SolverState) -> SolverState:
    """Start the next phase, if this one has stopped and another is needed."""
    firth_state: FirthState = state.direction_state
    theta, cost = extract_solution(state), state.iterate.cost
    is_converged = state.status == int(Status.CONVERGED)
    is_ordinary = firth_state.is_in_phase(FirthPhase.ORDINARY)
    is_from_ordinary = firth_state.is_in_phase(FirthPhase.FROM_ORDINARY)
    state = select_tree(is_from_ordinary, _limit_step(problem, state), state)

    is_small_correction = firth_state.current.max_relative_change < _SMALL_CORRECTION_THRESHOLD
    cost_error = _COST_ERROR_ULPS * get_epsilon(cost) * jnp.abs(cost)
    is_worse = ~is_converged | (cost > firth_state.best_cost + cost_error)
    returns_to_best = firth_state.is_in_phase(FirthPhase.FROM_START) & is_worse
    returns_to_best &= jnp.isfinite(firth_state.best_cost)
    needs_second_start = is_from_ordinary & ~(is_converged & is_small_correction)
    restarts = (is_ordinary | needs_second_start | returns_to_best) & (state.status != RUNNING)

    continues = is_ordinary & is_converged
    phase = jnp.where(continues, int(FirthPhase.FROM_ORDINARY), int(FirthPhase.FROM_START))
    is_best = is_from_ordinary & is_converged
    next_state = firth_state._replace(
        current=firth_state.initial,
        phase=jnp.where(returns_to_best, int(FirthPhase.FINAL), phase).astype(jnp.int32),
        best_theta=jnp.where(is_best, theta, firth_state.best_theta),
        best_cost=jnp.where(is_best, cost, firth_state.best_cost),
    )
    next_theta = jnp.where(returns_to_best, firth_state.best_theta, firth_state.start)
    restarted = init_solver_state(jnp.where(continues, theta, next_theta), next_state)
    return select_tree(restarts, restarted, state)


def _limit_step(problem: Problem, state: SolverState) -> SolverState:
    """Shorten the next step, which could otherwise pass over the nearest minimum."""
    vector = state.direction.vector
    decrement = jnp.abs(dot(state.iterate.gradient, vector))
    length = jnp.sqrt(decrement * problem.constants.total_weight / problem.count_free_parameters())
    vector *= jnp.fmin(_MAX_STEP_STANDARD_ERRORS / length, 1)
    return state._replace(direction=state.direction._replace(vector=vector))
