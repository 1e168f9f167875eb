"""Newton's method for large data: exact gradients, and a Hessian that is reused with BFGS updates.

The first Hessian comes from the subsample, if there is one. When the steps contract too slowly,
it is recomputed from all rows. The optimum is exact, because the gradient is.
"""

import math
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core import hessians
from jaxlr.core.arrays import select_tree
from jaxlr.core.linalg.cholesky import (
    HessianFactorization,
    apply_bfgs_update,
    compute_newton_direction,
    factorize_hessian,
    get_hessian_relative_error,
    refine_factorization,
)
from jaxlr.core.matrices.tf32 import TF32_HESSIAN_ERROR
from jaxlr.core.problem import Problem
from jaxlr.core.solvers import active_set, convergence
from jaxlr.core.solvers.exact_newton import (
    DenseHessianSolver,
    HessianFunction,
    RankState,
    compute_curvature_floor,
    compute_smooth_direction,
)
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.proximal_newton import solve_l1_subproblem
from jaxlr.core.solvers.quadratic_models import apply_hessian_bfgs_update
from jaxlr.core.solvers.solver_state import SearchDirection, SolverState, StoppingCriteria

_MAX_SUBSAMPLE_INFLATION = 1e10  # The subsample is stored in float32.
_MIN_STEP_COUNT = 3  # Of a fit with an exact Hessian.
_MAX_INHERITED_CHANGE = 0.3  # The relative change in H that a change in the L2 penalty may cause.
_MAX_CONTRACTION_RATE = 0.9
_MAX_REUSE_CHANGE = 2  # A larger step changes some row's curvature by orders of magnitude.
_FULL_RANK_ERROR_FACTOR = 0.01  # The error of a Hessian only slows the steps if the rank is known.
# Bounds on a column's curvature, relative to the intercept's. The second is for a sum over rows.
_MAX_COLUMN_CURVATURE, _MIN_COLUMN_CURVATURE_SUM = 100, 1e-3


class SubsamplePhase(IntEnum):
    """What comes from the subsample."""

    OBJECTIVE = 0  # The cost, the gradient and the Hessian.
    WARM_START = 1  # The start and the first Hessian.
    HESSIAN_ONLY = 2  # The first Hessian.
    DISABLED = 3


class QuasiNewtonState(NamedTuple):
    """The direction state of `QuasiNewtonSolver`.

    Attributes:
        matrix: W with W W' = H^-1, or under an L1 penalty H itself.
        age: The number of steps since the Hessian was computed.
        phase: A `SubsamplePhase`.
        has_off_scale_column: Whether outliers or rare values lie far from a column's scale.
        is_inherited: Whether `matrix` is from a fit at other penalties, and is still usable.
    """

    matrix: Array
    rank: RankState
    age: Array
    phase: Array
    has_off_scale_column: Array
    is_inherited: Array

    @property
    def is_fitting_subsample(self) -> Array:
        return self.phase == int(SubsamplePhase.OBJECTIVE)


type _Result = tuple[SearchDirection, QuasiNewtonState]


class QuasiNewtonSolver(DenseHessianSolver):
    def init_state(
        self, problem: Problem, theta: Array, is_full_rank: Array, is_warm_start: Array
    ) -> QuasiNewtonState:
        false = jnp.zeros((), bool)
        return QuasiNewtonState(
            matrix=jnp.zeros(2 * theta.shape, theta.dtype),
            rank=RankState(is_full_rank, false),
            age=jnp.int32(0),
            phase=self.select_phase(problem, is_warm_start),
            has_off_scale_column=false,
            is_inherited=false,
        )

    def select_phase(self, problem: Problem, is_warm_start: Array | bool) -> Array:
        return jnp.int32(SubsamplePhase.DISABLED)

    def update_penalties(
        self, problem: Problem, previous_l2: Array, direction_state: QuasiNewtonState
    ) -> QuasiNewtonState:
        change = problem.expand_column_values(problem.constants.l2 - previous_l2)
        max_change = _MAX_INHERITED_CHANGE * problem.expand_column_values(previous_l2)
        matrix = direction_state.matrix
        if problem.constants.l1 is None:
            # Either bound shows that the relative change in H is small in every direction.
            is_similar = jnp.sum(jnp.abs(change)[:, None] * matrix * matrix) < _MAX_INHERITED_CHANGE
            is_similar |= jnp.all(jnp.abs(change) <= max_change)
        else:
            # BFGS and rounding have altered the penalty's part, so removing most of it is unsafe.
            is_similar = jnp.all(change >= -max_change)
            matrix += jnp.diag(change)
        # Steps beyond the minimum accumulate, until a Hessian of all rows would have cost less.
        age = jnp.maximum(direction_state.age - _MIN_STEP_COUNT, 0)
        is_hessian_stale = age > self.config.hessian_pass_count
        phase = self.select_phase(problem, is_warm_start=True)
        return direction_state._replace(
            matrix=matrix,
            age=age,
            phase=jnp.where(is_hessian_stale, int(SubsamplePhase.DISABLED), phase),
            is_inherited=is_similar & ~is_hessian_stale,
        )

    def take_newton_step(
        self,
        problem: Problem,
        criteria: StoppingCriteria,
        state: SolverState,
        sampled: Array | bool = False,
    ) -> SolverState:
        is_off_scale = state.direction_state.has_off_scale_column & ~jnp.asarray(sampled)
        criteria = convergence.tighten_for_off_scale_columns(criteria, is_off_scale)
        return super().take_newton_step(problem, criteria, state, sampled)

    def compute_direction(
        self, problem: Problem, tol: Array, state: SolverState, iterate: Iterate
    ) -> _Result:
        previous: QuasiNewtonState = state.direction_state
        matrix, vector, is_solved = _compute_bfgs_direction(problem, state, iterate)
        false = jnp.zeros((), bool)
        current = previous._replace(matrix=matrix, age=previous.age + 1, is_inherited=false)
        reused = (SearchDirection(vector, false, is_solved, false), current)

        is_reusable = self._is_rate_acceptable(tol, state, iterate, vector) & (state.steps >= 0)
        is_reusable &= state.direction.is_resolved
        is_reusable &= iterate.max_relative_change < _MAX_REUSE_CHANGE
        is_reusable = ((is_reusable | previous.is_inherited) & is_solved) | ~iterate.is_finite
        is_first_sampled = (state.steps < 0) & (previous.phase != int(SubsamplePhase.DISABLED))

        def recompute(carry: tuple[Array, Array, _Result]) -> tuple[Array, Array, _Result]:
            _, sampled, _ = carry
            result, is_usable = self._recompute_hessian(problem, current, iterate, sampled)
            return is_usable, false, result

        # The loop runs again on all rows if the subsample's Hessian is not usable.
        initial = (false, previous.is_fitting_subsample | is_first_sampled, reused)
        # Without the cond, XLA can hoist the Hessian out of the loop, and compute it at every step.
        return lax.cond(
            is_reusable,
            lambda: reused,
            lambda: lax.while_loop(lambda carry: ~carry[0], recompute, initial)[2],
        )

    def _is_rate_acceptable(
        self, tol: Array, state: SolverState, iterate: Iterate, vector: Array
    ) -> Array:
        """Return whether the remaining steps cost less than a new Hessian and its steps."""
        previous, change = state.direction_state, iterate.max_relative_change
        rate = convergence.compute_step_norm_ratio(vector, state.direction.vector)
        has_history = (previous.age > 0) & (state.steps > 0)
        observed_rate = change / state.iterate.max_relative_change
        rate = jnp.where(has_history, jnp.maximum(rate, observed_rate), rate)
        max_rate = jnp.where(
            change > tol, _MAX_CONTRACTION_RATE, convergence.MAX_INEXACT_CONTRACTION_RATE
        )
        pass_count = self.config.hessian_pass_count
        remaining_steps = jnp.log(tol / change) / jnp.log(rate)
        # Far from the optimum the steps grow before they contract, whatever the Hessian.
        is_early = previous.is_fitting_subsample & (previous.age < math.ceil(pass_count + 1))
        return ((rate < max_rate) & (remaining_steps < pass_count + _MIN_STEP_COUNT)) | is_early

    def _recompute_hessian(
        self, problem: Problem, current: QuasiNewtonState, iterate: Iterate, sampled: Array
    ) -> tuple[_Result, Array]:
        """Also return whether the result is usable: a subsample can miss a direction."""
        floor, is_damped = compute_curvature_floor(iterate)
        compute_hessian = partial(
            hessians.compute_hessian,
            problem,
            iterate.theta,
            sampled=sampled,
            is_partial=current.is_fitting_subsample,
            at_reference_predictor=current.rank.needs_rank_check,
            floor=floor,
        )
        if problem.constants.l1 is None:
            factorization, has_zero_diagonal = _factorize_in_float32(
                problem, compute_hessian, current.rank, sampled
            )
            direction, rank, matrix = compute_smooth_direction(
                problem, factorization, compute_hessian, current.rank, iterate
            )
            is_complete = factorization.is_positive_definite & ~has_zero_diagonal
            is_complete &= factorization.max_variance_inflation < _MAX_SUBSAMPLE_INFLATION
            diagonal = factorization.diagonal
        else:
            direction, rank, matrix = self.compute_l1_direction(
                problem, compute_hessian, current.rank, iterate, sampled
            )
            diagonal = jnp.diagonal(matrix)
            is_complete = direction.is_resolved & jnp.all((diagonal > 0) | (iterate.gradient == 0))

        direction = direction._replace(is_exact=direction.is_exact & ~sampled & ~is_damped)
        is_rank_unreliable = current.is_fitting_subsample | (sampled & ~is_complete)
        updated = current._replace(
            matrix=matrix,
            rank=select_tree(is_rank_unreliable, current.rank, rank),
            age=jnp.int32(0),
            has_off_scale_column=_has_off_scale_column(problem, diagonal),
        )
        return (direction, updated), is_complete | ~sampled | current.is_fitting_subsample


def _compute_bfgs_direction(
    problem: Problem, state: SolverState, iterate: Iterate
) -> tuple[Array, Array, Array]:
    """Return the matrix after a BFGS update, its direction, and whether that is accurate."""
    matrix, previous = state.direction_state.matrix, state.iterate
    step, gradient_change = iterate.theta - previous.theta, iterate.gradient - previous.gradient
    if problem.constants.l1 is None:
        matrix = apply_bfgs_update(matrix, step, previous.gradient, gradient_change)
        return matrix, compute_newton_direction(matrix, iterate.gradient), jnp.ones((), bool)
    matrix = apply_hessian_bfgs_update(matrix, step, gradient_change)
    has_matrix = (state.steps >= 0) | state.direction_state.is_inherited
    max_rounds = jnp.where(has_matrix, active_set.MAX_ROUNDS, 0)
    return matrix, *solve_l1_subproblem(problem, matrix, iterate, max_rounds)


def _factorize_in_float32(
    problem: Problem, compute_hessian: HessianFunction, rank: RankState, sampled: Array
) -> tuple[HessianFactorization, Array]:
    """Factorize a float32 Hessian, which is twice as fast to form, and refine it if necessary.

    Also return whether a subsample's Hessian has a zero on its diagonal, which no refinement fixes.
    """
    free_mask = problem.constants.free_mask
    error_factor = jnp.where(rank.is_full_rank, _FULL_RANK_ERROR_FACTOR, 1).astype(free_mask.dtype)
    error = get_hessian_relative_error(jnp.float32(0)) * error_factor
    error = jnp.maximum(error, TF32_HESSIAN_ERROR) if problem.data.config.uses_tf32 else error
    initial = factorize_hessian(compute_hessian(dtype=jnp.float32), free_mask, error)
    has_zero_diagonal = sampled & jnp.any((initial.diagonal == 0) & (free_mask > 0))
    initial = initial._replace(
        is_positive_definite=initial.is_positive_definite | has_zero_diagonal
    )
    factorization = initial
    if problem.family.score_count:  # Refinement is slow with classes, and float64 may avoid it.
        full_precision_error = get_hessian_relative_error(free_mask)
        factorization = lax.cond(
            initial.is_positive_definite,
            lambda: initial,
            lambda: factorize_hessian(compute_hessian(), free_mask, full_precision_error),
        )
    return refine_factorization(factorization, compute_hessian, free_mask), has_zero_diagonal


def _has_off_scale_column(problem: Problem, hessian_diagonal: Array) -> Array:
    """The thresholds of a rare ordinal class count too, as their curvature is very large."""
    diagonal, is_coefficient, free_mask = map(
        problem.unflatten_parameters,
        (hessian_diagonal, problem.coefficient_mask, problem.constants.free_mask),
    )
    reference = jnp.min(diagonal, -1, keepdims=True, where=~is_coefficient, initial=jnp.inf)
    ratios = diagonal / reference
    is_rare = (free_mask > 0) & (ratios * len(problem.data.y) < _MIN_COLUMN_CURVATURE_SUM)
    return jnp.any((ratios > _MAX_COLUMN_CURVATURE) | is_rare)
