"""The interface of a source of search directions."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.derivatives import evaluate_iterate
from jaxlr.core.precision import estimate_cost_magnitude
from jaxlr.core.problem import Problem
from jaxlr.core.solution import Status
from jaxlr.core.solvers import convergence, newton_loop
from jaxlr.core.solvers.implicit_differentiation import InverseHessianMap
from jaxlr.core.solvers.line_search import Iterate, StepObjective
from jaxlr.core.solvers.solver_selection import SolverConfig
from jaxlr.core.solvers.solver_state import (
    NEEDS_FALLBACK,
    RUNNING,
    SearchDirection,
    SolverState,
    StoppingCriteria,
    restart_from_zero,
)

# A start whose cost exceeds that of theta = 0 by this many times `cost_scale` is rejected. Its
# rows are saturated, or their means so large that each step would gain only one unit of z.
MAX_INITIAL_COST_EXCESS = 9


@dataclass(frozen=True)
class DirectionSolver(ABC):
    """A method that computes the next step. Its own state is `SolverState.direction_state`.

    A new solver implements the three abstract methods, and needs an `Algorithm`, a rule in
    `select_solver` and an entry in `methods.py`. All methods are traced.
    """

    config: SolverConfig

    @abstractmethod
    def init_state(
        self, problem: Problem, theta: Array, is_full_rank: Array, is_warm_start: Array
    ) -> Any:
        """Return the first direction state. `is_full_rank` is False if the rank is unknown."""

    @abstractmethod
    def compute_direction(
        self, problem: Problem, tol: Array, state: SolverState, iterate: Iterate
    ) -> tuple[SearchDirection, Any]:
        """Return the direction at `iterate`, one step after `state`, and a new direction state."""

    @abstractmethod
    def solve_hessian_system(self, problem: Problem, theta: Array) -> InverseHessianMap:
        """Return the map from v to H^-1 v for implicit differentiation. A failure gives NaN."""

    def attach_constants(self, problem: Problem) -> Problem:
        """Add to `problem.constants` what this solver computes once from the data."""
        return problem

    def update_penalties(self, problem: Problem, previous_l2: Array, direction_state: Any) -> Any:
        """Return the direction state with which to resume at the new penalties of `problem`."""
        return direction_state

    def get_inverse_hessian_factor(self, state: SolverState) -> Array | None:
        """Return W with W W' = H^-1 at the latest iterate, if the solver has an exact one."""
        return None

    def needs_full_evaluation(self, state: SolverState) -> Array:
        """Return whether the next step begins with a pass over all rows."""
        return ~state.is_resumed

    def should_fall_back(self, state: SolverState) -> Array:
        """Return whether to use the fallback. It is called only if there is one."""
        return jnp.zeros((), bool)

    def take_step(
        self, problem: Problem, criteria: StoppingCriteria, state: SolverState
    ) -> SolverState:
        """Run one iteration of the loop."""
        criteria = convergence.tighten_for_cancellation(criteria, problem, state.iterate.theta)
        state = self.take_newton_step(problem, criteria, state)
        if self.config.fallback is not None:
            has_failed = (state.status == RUNNING) & self.should_fall_back(state)
            has_failed |= state.status == int(Status.STALLED)
            state = state._replace(status=jnp.where(has_failed, NEEDS_FALLBACK, state.status))
        excess = state.iterate.cost - problem.constants.cost_at_zero
        has_excess_cost = excess > MAX_INITIAL_COST_EXCESS * problem.constants.cost_scale
        state = reject_start(problem, state, has_excess_cost)
        # This removes the rounding error of a step to a bound, and makes a restart feasible.
        iterate = state.iterate._replace(theta=problem.project(state.iterate.theta))
        return state._replace(iterate=iterate)

    def take_newton_step(
        self,
        problem: Problem,
        criteria: StoppingCriteria,
        state: SolverState,
        sampled: Array | bool = False,
    ) -> SolverState:
        """Take a step on J. With `sampled`, J is that of the subsample."""
        objective = build_step_objective(problem, criteria.recession_tolerance, sampled)
        compute_direction = partial(self.compute_direction, problem, criteria.tol)
        return newton_loop.take_newton_step(objective, compute_direction, criteria, state)


def build_step_objective(
    problem: Problem, recession_tolerance: Array, sampled: Array | bool = False
) -> StepObjective:
    return StepObjective(
        evaluate=partial(evaluate_iterate, problem, recession_tolerance, sampled=sampled),
        l1_weights=problem.l1_weights,
        estimate_cost_magnitude=partial(estimate_cost_magnitude, problem),
        backtracks_gradually=not problem.family.has_calibrated_loss,
    )


def replace_failure_with_nan(solve: Callable[[Array], tuple[Array, Array]]) -> InverseHessianMap:
    """Adapt an iterative solver that returns (x, converged)."""

    def solve_or_nan(rhs: Array) -> Array:
        x, is_converged = solve(rhs)
        return jnp.where(is_converged, x, jnp.nan)

    return solve_or_nan


def reject_start(
    problem: Problem, state: SolverState, has_excess_cost: Array | bool
) -> SolverState:
    """Restart from theta = 0 if the start `has_excess_cost` or is not finite, and J is finite at 0.

    If the data hold NaN, the restart is not finite either, and ends the fit as NONFINITE.
    """
    is_free = problem.constants.free_mask > 0
    is_rejected = (state.steps == 0) & (has_excess_cost | ~state.iterate.is_finite)
    origin = problem.project(jnp.zeros_like(state.iterate.theta))
    is_rejected &= jnp.any(is_free & (state.iterate.theta != origin) & jnp.isfinite(origin))
    is_rejected &= jnp.isfinite(problem.constants.cost_at_zero)
    is_rejected &= state.status != int(Status.MAX_STEPS)
    # Without the barrier, XLA compiles the whole convergence test into each field's kernel.
    is_rejected, status = lax.optimization_barrier((is_rejected, state.status))
    return restart_from_zero(is_rejected, state._replace(status=status), is_free)
