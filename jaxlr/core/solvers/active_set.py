"""The proximal Newton direction: the minimum of a quadratic model of J, with L1 and bounds.

While each coefficient stays between two breakpoints, the penalty is linear and one linear solve
finds the minimum. The search solves on an active set, drops the coefficients that reach a
breakpoint, and admits new ones only at the minimum on a set. No set can recur, and zeros are exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot
from jaxlr.core.penalties import compute_l1_change
from jaxlr.core.solvers.breakpoints import Breakpoints, Segments
from jaxlr.core.solvers.line_search import Iterate

MAX_ROUNDS = 500
RESOLVED_DAMPING_RATIO = 3  # Steps still converge fast where curvature is this multiple of damping.
_MAX_PIVOTS = 200
_MAX_BACKTRACKING_TRIALS = 30
_DAMPING_FACTOR = 30  # By which a round increases or decreases the damping.
_MIN_INCREASED_DAMPING = 1e-4
_MAX_DROPPED_DAMPING = 3e-4  # After a full step, a smaller damping drops to the minimum.
_MIN_ACCEPTABLE_STEP_LENGTH = 0.1  # A shorter one increases the damping.


class QuadraticModel(NamedTuple):
    """The Hessian H of the smooth part of J.

    Attributes:
        matvec: The map from v to H v.
        solve_on_active_set: Maps (active_mask, rhs, damping) to (x, is_accurate), where x is zero
            outside `active_mask` and solves (H + damping * diag(H)) x = rhs on it.
        min_damping: Dependent columns make H singular, although the L1 problem has a minimum.
        gradient_noise: A smaller KKT violation admits no coefficient.
    """

    matvec: Callable[[Array], Array]
    solve_on_active_set: Callable[[Array, Array, Array | float], tuple[Array, Array]]
    min_damping: float
    gradient_noise: Array | float = 0.0


class ActiveSetState(NamedTuple):
    round_count: Array
    theta: Array
    gradient: Array  # Of the quadratic model.
    damping: Array
    may_admit: Array  # Whether the next round may extend the active set.
    is_solved: Array


class _ProjectedStep(NamedTuple):
    length: Array  # As a fraction of the full step.
    theta: Array
    gradient_change: Array


def minimize_quadratic(
    model: QuadraticModel,
    breakpoints: Breakpoints | None,
    iterate: Iterate,
    free_mask: Array,
    max_rounds: Array | int = MAX_ROUNDS,
    initial_damping: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Return a step from `iterate` that decreases the model, and whether it reaches the minimum.

    With `breakpoints=None` that takes one undamped solve.
    """
    if breakpoints is None:
        return model.solve_on_active_set(free_mask > 0, -iterate.gradient, 0.0)

    def find_entering(theta: Array, gradient: Array) -> Array:
        return _compute_kkt_violations(model, breakpoints, free_mask, theta, gradient) > 0

    def run_round(state: ActiveSetState) -> ActiveSetState:
        is_entering = state.may_admit & find_entering(state.theta, state.gradient)
        segments, active_mask, face_gradient = _select_face(
            breakpoints, free_mask, state, is_entering
        )
        step, is_accurate = model.solve_on_active_set(active_mask, -face_gradient, state.damping)
        length, theta, gradient_change = _backtrack(
            model, state.theta, segments, face_gradient, step
        )
        gradient = state.gradient + gradient_change
        is_full_step = (length == 1) & jnp.all(segments.contains_strictly(theta) | ~active_mask)
        is_face_minimum = is_full_step & (state.damping <= model.min_damping)
        is_done = is_face_minimum & ~jnp.any(find_entering(theta, gradient))
        return ActiveSetState(
            round_count=jnp.where(is_done, MAX_ROUNDS, state.round_count + 1),
            theta=theta,
            gradient=gradient,
            damping=_update_damping(state.damping, length, model.min_damping),
            may_admit=is_face_minimum,
            is_solved=is_done & is_accurate,
        )

    true = jnp.ones((), bool)
    damping = jnp.maximum(initial_damping, model.min_damping).astype(free_mask.dtype)
    initial = ActiveSetState(jnp.int32(0), iterate.theta, iterate.gradient, damping, true, ~true)
    is_finite = jnp.isfinite(jnp.sum(iterate.gradient))
    final = lax.while_loop(
        lambda state: is_finite & (state.round_count < max_rounds), run_round, initial
    )
    return final.theta - iterate.theta, final.is_solved


def _update_damping(damping: Array, step_length: Array, min_damping: float) -> Array:
    """A step that backtracked followed a direction of low curvature, which damping shortens."""
    is_large = damping > _MAX_DROPPED_DAMPING
    decreased = jnp.where(is_large, damping / _DAMPING_FACTOR, min_damping)
    increased = jnp.clip(_DAMPING_FACTOR * damping, _MIN_INCREASED_DAMPING, 1)
    backtracked = jnp.where(step_length > _MIN_ACCEPTABLE_STEP_LENGTH, damping, increased)
    return jnp.where(step_length < 1, backtracked, decreased)


def solve_by_single_pivots(
    model: QuadraticModel,
    breakpoints: Breakpoints,
    iterate: Iterate,
    free_mask: Array,
    initial_step: Array,
) -> tuple[Array, Array]:
    """Return what `minimize_quadratic` does, admitting or dropping one coefficient in each round.

    It needs no damping or backtracking, and so suits an ill-conditioned model. It starts from
    `initial_step` if that decreases the model.
    """
    l1_weights, gradient_change = breakpoints.l1_weights, model.matvec(initial_step)
    model_change = dot(initial_step, iterate.gradient + gradient_change / 2)
    is_useful = model_change + compute_l1_change(l1_weights, iterate.theta, initial_step) < 0
    damping = jnp.asarray(model.min_damping, l1_weights.dtype)

    def compute_violations(theta: Array, gradient: Array) -> Array:
        return _compute_kkt_violations(model, breakpoints, free_mask, theta, gradient)

    def pivot(state: ActiveSetState) -> ActiveSetState:
        entering_index = jnp.argmax(compute_violations(state.theta, state.gradient))
        is_entering = state.may_admit & (jnp.arange(len(l1_weights)) == entering_index)
        segments, active_mask, face_gradient = _select_face(
            breakpoints, free_mask, state, is_entering
        )
        step, is_accurate = model.solve_on_active_set(active_mask, -face_gradient, damping)
        ends, crossings = segments.find_crossings(state.theta, step)
        length = jnp.minimum(jnp.min(crossings), 1)
        theta = jnp.where(crossings <= length, ends, state.theta + length * step)
        shift = jnp.where(crossings <= length, ends - state.theta, length * step)
        gradient = state.gradient + model.matvec(shift)
        is_face_minimum = length == 1
        is_done = is_face_minimum & ~jnp.any(compute_violations(theta, gradient) > 0)
        round_count = jnp.where(is_done, _MAX_PIVOTS, state.round_count + 1)
        is_solved = is_done & is_accurate
        return ActiveSetState(round_count, theta, gradient, damping, is_face_minimum, is_solved)

    false = jnp.zeros((), bool)
    theta = iterate.theta + jnp.where(is_useful, initial_step, 0)
    theta = jnp.clip(theta, *breakpoints.bounds)
    gradient = iterate.gradient + jnp.where(is_useful, gradient_change, 0)
    initial = ActiveSetState(jnp.int32(0), theta, gradient, damping, false, false)
    final = lax.while_loop(lambda state: state.round_count < _MAX_PIVOTS, pivot, initial)
    return final.theta - iterate.theta, final.is_solved


def _compute_kkt_violations(
    model: QuadraticModel, breakpoints: Breakpoints, free_mask: Array, theta: Array, gradient: Array
) -> Array:
    """Return a positive value for each free entry that should leave its breakpoint."""
    violations = breakpoints.compute_violations(theta, gradient) - model.gradient_noise
    return jnp.where(free_mask > 0, jnp.maximum(violations, 0), 0)


def _select_face(
    breakpoints: Breakpoints, free_mask: Array, state: ActiveSetState, is_entering: Array
) -> tuple[Segments, Array, Array]:
    """Return the segments, the active mask, and the penalized model's gradient on that mask."""
    segments = breakpoints.select_segments(state.theta, state.gradient)
    active_mask = (free_mask > 0) & (is_entering | ~breakpoints.find_at_breakpoint(state.theta))
    return segments, active_mask, jnp.where(active_mask, state.gradient + segments.slopes, 0)


def _backtrack(
    model: QuadraticModel, theta: Array, segments: Segments, face_gradient: Array, step: Array
) -> _ProjectedStep:
    """Project `step` onto the segments, and shorten it until the model decreases."""
    ends, crossings = segments.find_crossings(theta, step)
    first_crossing = jnp.min(jnp.where(theta != ends, crossings, jnp.inf))

    def run_trial(
        carry: tuple[Array, _ProjectedStep, Array],
    ) -> tuple[Array, _ProjectedStep, Array]:
        trial_count, previous, _ = carry
        length = previous.length / 4
        is_past_crossing = previous.length > first_crossing
        length = jnp.where(is_past_crossing, jnp.maximum(length, first_crossing), length)
        length = jnp.where(trial_count == 0, 1, length)
        new_theta = jnp.where(crossings <= length, ends, theta + length * step)
        shift = jnp.where(crossings <= length, ends - theta, length * step)
        gradient_change = model.matvec(shift)
        is_accepted = dot(shift, face_gradient + gradient_change / 2) <= 0
        return trial_count + 1, _ProjectedStep(length, new_theta, gradient_change), is_accepted

    def should_continue(carry: tuple[Array, _ProjectedStep, Array]) -> Array:
        trial_count, _, is_accepted = carry
        return ~is_accepted & (trial_count < _MAX_BACKTRACKING_TRIALS)

    initial = _ProjectedStep(jnp.ones_like(first_crossing), theta, theta)
    _, result, is_accepted = lax.while_loop(
        should_continue, run_trial, (jnp.int32(0), initial, jnp.zeros((), bool))
    )
    return _ProjectedStep(
        jnp.where(is_accepted, result.length, 0),
        jnp.where(is_accepted, result.theta, theta),
        jnp.where(is_accepted, result.gradient_change, 0),
    )
