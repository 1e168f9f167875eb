"""The Newton loop. All solvers share it, and differ in how they compute a search direction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot
from jaxlr.core.solvers import convergence
from jaxlr.core.solvers.line_search import Iterate, StepObjective, run_line_search
from jaxlr.core.solvers.solver_state import RUNNING, SearchDirection, SolverState, StoppingCriteria

LOG_LENGTH = 128

# (the state before a step, the iterate after it) -> the next direction and direction state.
type DirectionFunction = Callable[[SolverState, Iterate], tuple[SearchDirection, Any]]


class LoopResult(NamedTuple):
    """`log` has a row of (step number, cost) for each of up to LOG_LENGTH iterations, then NaN."""

    state: SolverState
    log: Array
    iteration_count: Array


def take_newton_step(
    objective: StepObjective,
    compute_direction: DirectionFunction,
    criteria: StoppingCriteria,
    state: SolverState,
) -> SolverState:
    """Take one damped Newton step, compute the next direction, and set the status."""
    search = run_line_search(
        objective, state.iterate, state.direction.vector, criteria.tol, state.is_resumed
    )
    full_step_change = search.iterate.max_relative_change / search.length
    iterate = search.iterate._replace(max_relative_change=full_step_change)
    direction, direction_state = compute_direction(state, iterate)
    # Curvature can underflow, and its inverse overflow. The gradient still gives descent.
    is_finite = jnp.isfinite(dot(direction.vector, direction.vector))
    direction = direction._replace(
        vector=jnp.where(is_finite, direction.vector, -iterate.gradient),
        is_resolved=direction.is_resolved & is_finite,
    )
    new_state = state._replace(
        iterate=iterate, direction=direction, direction_state=direction_state, steps=state.steps + 1
    )
    return convergence.assess_newton_step(objective, criteria, state, new_state, search.is_accepted)


def run_loop(
    take_step: Callable[[SolverState], SolverState],
    state: SolverState,
    should_pause: Callable[[Array, SolverState], Array] | None = None,
) -> LoopResult:
    """Iterate until the status is not RUNNING, or `should_pause(iteration_count, state)` holds."""

    def should_continue(carry: LoopResult) -> Array:
        is_running = carry.state.status == RUNNING
        if should_pause is None:
            return is_running
        return is_running & ~should_pause(carry.iteration_count, carry.state)

    def run_iteration(carry: LoopResult) -> LoopResult:
        state = take_step(carry.state)
        entry = jnp.stack([state.steps.astype(carry.log.dtype), state.iterate.cost])
        log = lax.dynamic_update_index_in_dim(carry.log, entry, carry.iteration_count, 0)
        return LoopResult(state, log, carry.iteration_count + 1)

    log = jnp.full((LOG_LENGTH, 2), jnp.nan, state.iterate.cost.dtype)
    return lax.while_loop(should_continue, run_iteration, LoopResult(state, log, jnp.int32(0)))
