"""optax optimizers on the same cost, with a convergence test of the same accuracy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
lazy import optax

from jaxlr.core.arrays import dot
from jaxlr.core.derivatives import evaluate_iterate
from jaxlr.core.problem import Problem
from jaxlr.core.solution import Status
from jaxlr.core.solvers import convergence
from jaxlr.core.solvers.direction_solver import DirectionSolver, reject_start
from jaxlr.core.solvers.implicit_differentiation import InverseHessianMap
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.solver_state import SearchDirection, SolverState, StoppingCriteria


class OptaxState(NamedTuple):
    optimizer_state: Any
    newton_state: Any  # The direction state of `newton_solver`.
    probe_norm: Array  # The gradient norm at which to test convergence next.


@dataclass(frozen=True)
class OptaxSolver(DirectionSolver):
    """Takes the optimizer's steps, whose size is no estimate of the error.

    A step of `newton_solver`, the probe, measures the distance to the optimum from time to time.
    That step is taken only once it is within `tol`.
    """

    newton_solver: DirectionSolver

    @property
    def _optimizer(self) -> Any:
        return _get_lbfgs() if self.config.optimizer == "lbfgs" else self.config.optimizer

    def init_state(
        self, problem: Problem, theta: Array, is_full_rank: Array, is_warm_start: Array
    ) -> OptaxState:
        newton_state = self.newton_solver.init_state(problem, theta, is_full_rank, is_warm_start)
        probe_norm = jnp.full((), jnp.inf, theta.dtype)
        return OptaxState(self._optimizer.init(theta), newton_state, probe_norm)

    def compute_direction(
        self, problem: Problem, tol: Array, state: SolverState, iterate: Iterate
    ) -> tuple[SearchDirection, OptaxState]:
        """Return the probe's direction, as accurately as after a short Newton step."""
        optax_state: OptaxState = state.direction_state
        iterate = iterate._replace(max_relative_change=jnp.zeros_like(iterate.cost))
        direction, newton_state = self.newton_solver.compute_direction(
            problem, tol, state._replace(direction_state=optax_state.newton_state), iterate
        )
        return direction, optax_state._replace(newton_state=newton_state)

    def solve_hessian_system(self, problem: Problem, theta: Array) -> InverseHessianMap:
        return self.newton_solver.solve_hessian_system(problem, theta)

    def take_step(
        self, problem: Problem, criteria: StoppingCriteria, state: SolverState
    ) -> SolverState:
        step, optimizer_state = lax.cond(
            state.steps >= 0,
            lambda: self._compute_update(problem, state),
            lambda: (jnp.zeros_like(state.iterate.theta), state.direction_state.optimizer_state),
        )
        iterate = evaluate_iterate(problem, criteria.recession_tolerance, state.iterate.theta, step)
        steps, gradient_norm = state.steps + 1, jnp.linalg.norm(iterate.gradient)
        is_last = steps >= criteria.max_steps
        status = convergence.select_first_status(
            (~iterate.is_finite, Status.NONFINITE), (is_last, Status.MAX_STEPS)
        )
        optax_state = state.direction_state._replace(optimizer_state=optimizer_state)
        state = state._replace(
            iterate=iterate, direction_state=optax_state, steps=steps, status=status
        )
        state = lax.cond(
            iterate.is_finite & (is_last | (gradient_norm <= optax_state.probe_norm)),
            lambda: self._run_probe(problem, criteria, state, gradient_norm),
            lambda: state,
        )
        return reject_start(problem, state, has_excess_cost=False)

    def _compute_update(self, problem: Problem, state: SolverState) -> tuple[Array, Any]:
        iterate = state.iterate
        step, optimizer_state = optax.with_extra_args_support(self._optimizer).update(
            iterate.gradient,
            state.direction_state.optimizer_state,
            iterate.theta,
            value=iterate.cost,
            grad=iterate.gradient,
            value_fn=_make_differentiable_cost(problem),
        )
        return step * problem.constants.free_mask, optimizer_state

    def _run_probe(
        self, problem: Problem, criteria: StoppingCriteria, state: SolverState, gradient_norm: Array
    ) -> SolverState:
        iterate, recession_tolerance = state.iterate, criteria.recession_tolerance
        direction, optax_state = self.compute_direction(problem, criteria.tol, state, iterate)
        probe = evaluate_iterate(problem, recession_tolerance, iterate.theta, direction.vector)
        status = convergence.assess_probe(criteria, state.steps, direction, probe)
        cost = jnp.where(status == int(Status.CONVERGED), probe.cost, iterate.cost)
        probe_norm = convergence.compute_next_probe_norm(criteria, gradient_norm, probe)
        return state._replace(
            iterate=iterate._replace(cost=cost),
            direction=direction,
            direction_state=optax_state._replace(probe_norm=probe_norm),
            status=status,
        )


@functools.cache
def _get_lbfgs() -> Any:
    return optax.lbfgs()


def _make_differentiable_cost(problem: Problem) -> Callable[[Array], Array]:
    """Return J for optax's line searches. JAX cannot reverse the loop over blocks itself."""

    def evaluate(theta: Array) -> Iterate:
        return evaluate_iterate(problem, jnp.zeros((), theta.dtype), theta, jnp.zeros_like(theta))

    @jax.custom_jvp
    def compute_cost(theta: Array) -> Array:
        return evaluate(theta).cost

    @compute_cost.defjvp
    def compute_cost_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        iterate = evaluate(*primals)
        return iterate.cost, dot(iterate.gradient, *tangents)

    return compute_cost
