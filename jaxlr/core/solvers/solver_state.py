"""The values that the Newton loop carries from step to step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.solution import Status
from jaxlr.core.solvers.line_search import Iterate

# The statuses that are internal to the solver. Neither is a `Status`.
RUNNING = -1
NEEDS_FALLBACK = -2  # The caller must start again with `SolverConfig.fallback`.


class SearchDirection(NamedTuple):
    """A proposed step.

    Attributes:
        is_exact: Whether `vector` is the Newton step of the exact Hessian.
        is_resolved: Whether the Hessian needed no damping, so that the step estimates the error.
        is_singular: Whether the Hessian is singular at every theta.
    """

    vector: Array
    is_exact: Array
    is_resolved: Array
    is_singular: Array


class SolverState(NamedTuple):
    iterate: Iterate
    direction: SearchDirection  # The step to try next.
    direction_state: Any  # Its type depends on the `DirectionSolver`.
    steps: Array  # -1 until the start has been evaluated.
    stalled_step_count: Array
    status: Array

    @property
    def is_resumed(self) -> Array:
        """Whether this is a start from an earlier fit, whose cost and gradient are known."""
        return (self.steps < 0) & jnp.isfinite(self.iterate.cost)


class StoppingCriteria(NamedTuple):
    """The traced limits of a fit.

    Attributes:
        recession_tolerance: The relative violation below which a step is a recession direction,
            and ends the fit as DIVERGING. With 0, no step does.
    """

    tol: Array
    max_steps: Array
    recession_tolerance: Array


def init_solver_state(theta: Array, direction_state: Any) -> SolverState:
    """Start with a step of zero, so that the cost is compiled at only one call site."""
    zeros, false = jnp.zeros_like(theta), jnp.zeros((), bool)
    cost, change = jnp.full((), jnp.inf, theta.dtype), jnp.zeros((), theta.dtype)
    return SolverState(
        iterate=Iterate(theta, cost, zeros, change, false),
        direction=SearchDirection(zeros, false, false, false),
        direction_state=direction_state,
        steps=jnp.int32(-1),
        stalled_step_count=jnp.int32(0),
        status=jnp.int32(RUNNING),
    )


def restart_solver(condition: Array, state: SolverState) -> SolverState:
    """If `condition` holds, start again after the full next step, with no line search."""
    return state._replace(
        iterate=state.iterate._replace(cost=jnp.where(condition, jnp.inf, state.iterate.cost)),
        steps=jnp.where(condition, -1, state.steps),
        stalled_step_count=jnp.where(condition, 0, state.stalled_step_count),
        status=jnp.where(condition, RUNNING, state.status),
    )


def restart_from_zero(condition: Array, state: SolverState, mask: Array | bool) -> SolverState:
    """If `condition` holds, start again with the entries of theta in `mask` set to 0."""
    iterate = state.iterate._replace(
        theta=jnp.where(condition & mask, 0, state.iterate.theta),
        gradient=jnp.where(condition, 0, state.iterate.gradient),
    )
    direction = state.direction._replace(vector=jnp.where(condition, 0, state.direction.vector))
    return restart_solver(condition, state._replace(iterate=iterate, direction=direction))


def extract_solution(state: SolverState) -> Array:
    """Return theta. After convergence it includes the next step, which needs no line search."""
    is_converged = state.status == int(Status.CONVERGED)
    return state.iterate.theta + jnp.where(is_converged, state.direction.vector, 0)
