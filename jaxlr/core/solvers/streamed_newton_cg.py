"""Conjugate gradients on `sample_hessian`'s model, for a stream with many coefficients."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxlr.core.linalg.conjugate_gradients import LinearSystem
from jaxlr.core.problem import Problem
from jaxlr.core.solvers import newton_loop, sample_hessian
from jaxlr.core.solvers.convergence import SHORT_STEP_THRESHOLD
from jaxlr.core.solvers.direction_solver import build_step_objective
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.newton_cg import (
    ModelSolution,
    NewtonCGSolver,
    NewtonCGState,
    is_near_optimum,
)
from jaxlr.core.solvers.sample_hessian import SampleHessianState
from jaxlr.core.solvers.solver_state import SolverState, StoppingCriteria

_SOLVE_TOLERANCE = 1e-2  # The relative residual. The model's own error is larger.
_BACKTRACKING_TOL_FACTOR = 1e-6


class StreamedNewtonCGSolver(NewtonCGSolver):
    def take_newton_step(
        self,
        problem: Problem,
        criteria: StoppingCriteria,
        state: SolverState,
        sampled: Array | bool = False,
    ) -> SolverState:
        new_state = newton_loop.take_newton_step(
            build_step_objective(problem, criteria.recession_tolerance),
            partial(self.compute_direction, problem, criteria.tol),
            _tighten_line_search(criteria, state),
            state,
        )
        return _update_stall_count(state, new_state, new_state.direction_state.is_exhausted)

    def init_model(self, problem: Problem) -> SampleHessianState:
        return sample_hessian.init_state(problem)

    def build_system(
        self, problem: Problem, state: SolverState, iterate: Iterate
    ) -> tuple[LinearSystem, SampleHessianState]:
        model = sample_hessian.update_state(problem, state.direction_state.model, state, iterate)
        return sample_hessian.build_system(problem, iterate.theta, model), model

    def check_conditioning(
        self,
        problem: Problem,
        system: LinearSystem,
        cg_state: NewtonCGState,
        state: SolverState,
        iterate: Iterate,
    ) -> tuple[NewtonCGState, Array, Array]:
        cg_state, min_eigenvalue, is_singular = super().check_conditioning(
            problem, system, cg_state, state, iterate
        )
        is_near, max_iterations = is_near_optimum(state, iterate), self.config.max_cg_iterations
        model = sample_hessian.estimate_unpenalized_eigenvalue(
            problem, iterate.theta, system, cg_state.model, is_near, max_iterations
        )
        min_eigenvalue = jnp.fmin(min_eigenvalue, model.min_eigenvalue)
        return cg_state._replace(model=model), min_eigenvalue, is_singular

    def minimize_model(
        self,
        problem: Problem,
        system: LinearSystem,
        state: SolverState,
        iterate: Iterate,
        tolerances: tuple[Array, Array],
        min_eigenvalue: Array,
    ) -> ModelSolution:
        rough_tolerances = (jnp.asarray(_SOLVE_TOLERANCE), jnp.zeros(()))
        solution = super().minimize_model(
            problem, system, state, iterate, rough_tolerances, min_eigenvalue
        )
        is_negligible = sample_hessian.is_gradient_negligible(
            problem, system, iterate, solution.vector, tolerances[1], min_eigenvalue
        )
        return solution._replace(is_solved=solution.is_solved & is_negligible)


def _tighten_line_search(criteria: StoppingCriteria, state: SolverState) -> StoppingCriteria:
    """Backtrack on a step below `tol` too, unless it is exact and so can end the fit."""
    tol = jnp.where(state.direction.is_exact, criteria.tol, criteria.tol * _BACKTRACKING_TOL_FACTOR)
    return criteria._replace(tol=tol)


def _update_stall_count(
    previous: SolverState, state: SolverState, is_exhausted: Array
) -> SolverState:
    """Count only consecutive rejected steps: a short step can overshoot by the model's error.

    A short step also counts if the solver `is_exhausted`, as no further step can then be resolved.
    """
    count, previous_count = state.stalled_step_count, previous.stalled_step_count
    count = jnp.where((count == previous_count) & ~previous.direction.is_exact, 0, count)
    is_unresolved = is_exhausted & (state.iterate.max_relative_change < SHORT_STEP_THRESHOLD)
    return state._replace(stalled_step_count=jnp.where(is_unresolved, previous_count + 1, count))
