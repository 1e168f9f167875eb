"""Newton's method with a dense Hessian of all rows at every step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core import hessians
from jaxlr.core.arrays import get_epsilon
from jaxlr.core.linalg.cholesky import (
    HessianFactorization,
    apply_inverse_hessian,
    compute_newton_direction,
    factorize_hessian,
    get_dependence_threshold,
    get_hessian_relative_error,
    refine_factorization,
)
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.direction_solver import DirectionSolver
from jaxlr.core.solvers.implicit_differentiation import InverseHessianMap
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.negative_curvature import unclip_inverse_factor, unclip_l1_hessian
from jaxlr.core.solvers.proximal_newton import compute_proximal_step
from jaxlr.core.solvers.solver_state import SearchDirection, SolverState

LARGE_STEP_THRESHOLD = 20
_DAMPING_CURVATURE_FLOOR = 0.01
_NEAR_OPTIMUM_CHANGE = 1e-2  # Above it, even an unresolved direction makes progress.

# (a basis or None, the keywords of `compute_hessian`) -> basis' H basis, or H.
type HessianFunction = Callable[..., Array]


class RankState(NamedTuple):
    """What is known about dependent columns.

    A singular Hessian may only mean that rows are saturated. It sets `needs_rank_check`, and the
    next Hessian is computed at the family's reference predictor, where every row has curvature.
    """

    is_full_rank: Array
    needs_rank_check: Array


class ExactHessianState(NamedTuple):
    rank: RankState
    inverse_factor: Array | None  # At the latest iterate. It is None under an L1 penalty.


class DenseHessianSolver(DirectionSolver):
    """What the solvers that form a Hessian have in common."""

    def solve_hessian_system(self, problem: Problem, theta: Array) -> InverseHessianMap:
        return partial(apply_inverse_hessian, compute_inverse_hessian_factor(problem, theta))

    def should_fall_back(self, state: SolverState) -> Array:
        """The fallback adds the L1 step by QR, which resolves what Cholesky cannot."""
        is_late = (state.steps > 0) & (state.iterate.max_relative_change < _NEAR_OPTIMUM_CHANGE)
        if self.config.max_trial_steps is not None:
            is_late |= state.steps >= self.config.max_trial_steps
        return is_late & ~state.direction.is_resolved & self.needs_full_evaluation(state)

    def compute_l1_direction(
        self,
        problem: Problem,
        compute_hessian: HessianFunction,
        rank: RankState,
        iterate: Iterate,
        sampled: Array | bool = False,
    ) -> tuple[SearchDirection, RankState, Array]:
        """Return the proximal Newton direction, the new rank state and the Hessian."""
        unclipped = unclip_l1_hessian(problem, iterate, compute_hessian(), compute_hessian)
        qr_hessian_function = compute_hessian if self.config.has_qr_step else None
        vector, is_solved, is_independent = compute_proximal_step(
            problem, unclipped.matrix, qr_hessian_function, iterate, sampled, rank.is_full_rank
        )
        direction, rank = _update_rank(vector, is_solved & is_independent, is_independent, rank)
        return unclipped.qualify_direction(direction), rank, unclipped.matrix


class ExactNewtonSolver(DenseHessianSolver):
    def init_state(
        self, problem: Problem, theta: Array, is_full_rank: Array, is_warm_start: Array
    ) -> ExactHessianState:
        has_l1 = problem.constants.l1 is not None
        inverse_factor = None if has_l1 else jnp.zeros(2 * theta.shape, theta.dtype)
        return ExactHessianState(RankState(is_full_rank, jnp.zeros((), bool)), inverse_factor)

    def compute_direction(
        self, problem: Problem, tol: Array, state: SolverState, iterate: Iterate
    ) -> tuple[SearchDirection, ExactHessianState]:
        rank, inverse_factor = state.direction_state.rank, None
        floor, is_damped = compute_curvature_floor(iterate)
        compute_hessian: HessianFunction = partial(hessians.compute_hessian, floor=floor)
        if self.config.uses_plain_hessian:
            compute_hessian, is_damped = hessians.compute_autodiff_hessian, jnp.zeros((), bool)
        compute_hessian = partial(
            compute_hessian, problem, iterate.theta, at_reference_predictor=rank.needs_rank_check
        )
        if problem.constants.l1 is None:
            factorization = factorize_exact_hessian(compute_hessian, problem.constants.free_mask)
            direction, rank, inverse_factor = compute_smooth_direction(
                problem, factorization, compute_hessian, rank, iterate
            )
        else:
            direction, rank, _ = self.compute_l1_direction(problem, compute_hessian, rank, iterate)
        direction = direction._replace(is_exact=direction.is_exact & ~is_damped)
        return direction, ExactHessianState(rank, inverse_factor)

    def get_inverse_hessian_factor(self, state: SolverState) -> Array | None:
        return state.direction_state.inverse_factor


def compute_curvature_floor(iterate: Iterate) -> tuple[Array, Array]:
    """Return the `floor` of the next Hessian, and whether it is high enough to change the step.

    Unless the last step was very large, it only keeps rounding error out of the step.
    """
    is_damped = iterate.max_relative_change > LARGE_STEP_THRESHOLD
    floor = jnp.where(is_damped, _DAMPING_CURVATURE_FLOOR, get_epsilon(iterate.cost) ** 0.5)
    return floor.astype(iterate.cost.dtype), is_damped


def factorize_exact_hessian(
    compute_hessian: HessianFunction, free_mask: Array
) -> HessianFactorization:
    initial = factorize_hessian(compute_hessian(), free_mask, get_hessian_relative_error(free_mask))
    return refine_factorization(initial, compute_hessian, free_mask)


def compute_inverse_hessian_factor(problem: Problem, theta: Array) -> Array:
    """Return W such that W W' is the inverse of the exact Hessian, or NaN if it has none."""
    compute_hessian = partial(hessians.compute_hessian, problem, theta)
    factorization = factorize_exact_hessian(compute_hessian, problem.constants.free_mask)
    return jnp.where(factorization.is_positive_definite, factorization.inverse_factor, jnp.nan)


def compute_smooth_direction(
    problem: Problem,
    factorization: HessianFactorization,
    compute_hessian: HessianFunction,
    rank: RankState,
    iterate: Iterate,
) -> tuple[SearchDirection, RankState, Array]:
    """Return the Newton direction with no L1 penalty, the new rank state and the inverse factor."""
    is_resolved, free_mask = factorization.is_positive_definite, problem.constants.free_mask
    max_inflation = 1 / get_dependence_threshold(free_mask)
    is_independent = is_resolved & (factorization.max_variance_inflation < max_inflation)
    unclipped = unclip_inverse_factor(
        problem, iterate, factorization.inverse_factor, compute_hessian, free_mask
    )
    vector = compute_newton_direction(unclipped.matrix, iterate.gradient)
    direction, rank = _update_rank(vector, is_resolved, is_independent, rank)
    return unclipped.qualify_direction(direction), rank, unclipped.matrix


def _update_rank(
    vector: Array, is_resolved: Array, is_independent: Array, rank: RankState
) -> tuple[SearchDirection, RankState]:
    is_full_rank = rank.is_full_rank | is_independent
    is_resolved &= is_full_rank & ~rank.needs_rank_check
    direction = SearchDirection(
        vector=jnp.where(is_full_rank, vector, 0),
        is_exact=is_resolved,
        is_resolved=is_resolved,
        is_singular=rank.needs_rank_check & ~is_full_rank,
    )
    return direction, RankState(is_full_rank, ~is_full_rank)
