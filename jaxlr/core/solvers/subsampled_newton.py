"""The quasi-Newton solver, after a first phase that fits only the subsample to find a start."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import apply_inverse_hessian
from jaxlr.core.penalties import compute_l1_change, compute_l2_penalty
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.quasi_newton import QuasiNewtonSolver, SubsamplePhase
from jaxlr.core.solvers.solver_state import (
    RUNNING,
    SolverState,
    StoppingCriteria,
    restart_from_zero,
    restart_solver,
)

_MAX_SUBSAMPLE_STEPS = 25
_SUBSAMPLE_TOL = 1e-2
_MAX_FINAL_SUBSAMPLE_CHANGE = 0.5
# Newton decrements, relative to that which sampling error alone would give.
_MAX_FINAL_SUBSAMPLE_DECREMENT = 0.2
_MAX_START_DECREMENT = 30


class SubsampledNewtonSolver(QuasiNewtonSolver):
    def select_phase(self, problem: Problem, is_warm_start: Array | bool) -> Array:
        warm_phase, cold_phase = SubsamplePhase.HESSIAN_ONLY, SubsamplePhase.OBJECTIVE
        phase = jnp.where(is_warm_start, jnp.int32(warm_phase), jnp.int32(cold_phase))
        # Without a rare ordinal class, nothing would keep that class's thresholds in order.
        subsample = problem.constants.subsample
        assert subsample is not None
        has_support = problem.family.has_required_classes(subsample.y, subsample.weights)
        return jnp.where(has_support, phase, int(SubsamplePhase.DISABLED))

    def needs_full_evaluation(self, state: SolverState) -> Array:
        return ~(state.is_resumed | state.direction_state.is_fitting_subsample)

    def take_newton_step(
        self,
        problem: Problem,
        criteria: StoppingCriteria,
        state: SolverState,
        sampled: Array | bool = False,
    ) -> SolverState:
        """Take a step on the subsample until sampling error dominates, and then on all rows."""
        sampled = state.direction_state.is_fitting_subsample
        # A unit prior keeps the subsample's optimum finite where it has few rows of some level.
        l2 = problem.constants.l2 + jnp.where(sampled, 1 / problem.subsample_row_count, 0)
        criteria = criteria._replace(
            tol=jnp.where(sampled, _SUBSAMPLE_TOL, criteria.tol),
            max_steps=jnp.where(sampled, _MAX_SUBSAMPLE_STEPS, criteria.max_steps),
        )
        regularized = replace(problem, constants=problem.constants._replace(l2=l2))
        state = super().take_newton_step(regularized, criteria, state, sampled)

        phase, decrement = state.direction_state.phase, _compute_decrement(problem, state, sampled)
        is_close = (decrement < _MAX_FINAL_SUBSAMPLE_DECREMENT) & (state.steps > 0)
        is_close &= state.iterate.max_relative_change < _MAX_FINAL_SUBSAMPLE_CHANGE
        is_subsample_done = sampled & (is_close | (state.status != RUNNING))
        # Rows outside the subsample, such as outliers, can make its optimum worse than theta = 0.
        is_start_rejected = (phase == int(SubsamplePhase.WARM_START)) & (state.steps == 0)
        is_start_rejected &= (decrement > _MAX_START_DECREMENT) | ~state.iterate.is_finite
        if not problem.family.has_calibrated_loss:  # Overdispersion inflates the decrement too.
            is_start_rejected &= ~(state.iterate.cost < problem.constants.cost_at_zero)

        # As in `reject_start`, the barrier keeps these tests out of each field's kernel.
        is_start_rejected, is_subsample_done, status = lax.optimization_barrier(
            (is_start_rejected, is_subsample_done, state.status)
        )
        state = state._replace(status=status)
        phase = jnp.where(is_start_rejected, int(SubsamplePhase.DISABLED), phase)
        phase = jnp.where(is_subsample_done, int(SubsamplePhase.WARM_START), phase)
        state = state._replace(direction_state=state.direction_state._replace(phase=phase))
        return restart_from_zero(is_start_rejected, restart_solver(is_subsample_done, state), True)


def _compute_decrement(problem: Problem, state: SolverState, has_prior: Array) -> Array:
    """Return the Newton decrement with the prior, relative to that of sampling error alone."""
    iterate, prior_weight = state.iterate, 1 / problem.subsample_row_count
    if (l1_weights := problem.l1_weights) is None:
        missing_l2 = jnp.where(has_prior, 0, prior_weight).astype(iterate.cost.dtype)
        parameters = problem.unflatten_parameters(iterate.theta)
        prior_gradient = jax.grad(compute_l2_penalty)(parameters, missing_l2, problem.layout)
        gradient = iterate.gradient + prior_gradient.ravel()
        decrement = dot(gradient, apply_inverse_hessian(state.direction_state.matrix, gradient))
    else:
        step = state.direction.vector
        l1_change = compute_l1_change(l1_weights, iterate.theta, step)
        decrement = -dot(iterate.gradient, step) - l1_change
    return decrement / (problem.count_free_parameters() * prior_weight)
