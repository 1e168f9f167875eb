"""The line search: backtracking from the full Newton step."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot, get_epsilon
from jaxlr.core.penalties import compute_l1_change

_MAX_TRIALS = 60
_ARMIJO_CONSTANT = 1e-4
_WOLFE_CONSTANT = 0.9
_MAX_BACKTRACKED_CHANGE = 2  # The `max_relative_change` that a trial after the first aims for.
_MIN_BACKTRACKING_FACTOR, _MAX_BACKTRACKING_FACTOR = 1e-6, 0.5


class Iterate(NamedTuple):
    """The cost at `theta`, and the metrics of the step that led there.

    Attributes:
        gradient: That of the smooth part of the cost, which omits the L1 penalty.
        max_relative_change: The size of the step, in the units of `tol`.
        is_recession_direction: Whether the cost never increases along that step.
    """

    theta: Array
    cost: Array
    gradient: Array
    max_relative_change: Array
    is_recession_direction: Array

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.cost) & jnp.all(jnp.isfinite(self.gradient))


class StepObjective(NamedTuple):
    """The function that the Newton loop minimizes.

    Attributes:
        evaluate: The map from (theta, step) to the iterate at theta + step.
        l1_weights: The L1 penalty of each entry of theta. `evaluate` includes it in the cost.
        estimate_cost_magnitude: The map from a cost to the size of the terms that sum to it.
        backtracks_gradually: Whether trial k + 1 is at most 10 ** k times shorter than trial k.
    """

    evaluate: Callable[[Array, Array], Iterate]
    l1_weights: Array | None = None
    estimate_cost_magnitude: Callable[[Array], Array] = jnp.abs
    backtracks_gradually: bool = False

    def estimate_cost_resolution(self, cost: Array) -> Array:
        """Return the change in `cost` below which rounding error can decide a comparison."""
        return get_epsilon(cost) ** 0.5 * self.estimate_cost_magnitude(cost)


class LineSearchState(NamedTuple):
    iterate: Iterate
    length: Array  # Of the latest trial, as a fraction of the full step.
    is_accepted: Array
    trial_count: Array


def run_line_search(
    objective: StepObjective,
    start: Iterate,
    direction: Array,
    min_relative_change: Array,
    accepts_start: Array,
) -> LineSearchState:
    """Shorten the step until the cost decreases, or its size reaches `min_relative_change`.

    With `accepts_start`, return `start` without an evaluation.
    """
    l1_weights = objective.l1_weights
    l1_change = 0 if l1_weights is None else compute_l1_change(l1_weights, start.theta, direction)
    directional_derivative = dot(start.gradient, direction) + l1_change
    cost_resolution = objective.estimate_cost_resolution(start.cost)

    def run_trial(state: LineSearchState) -> LineSearchState:
        # Where curvature has vanished the step can be 1e20 times too long, too much for halving.
        factor = _MAX_BACKTRACKED_CHANGE / state.iterate.max_relative_change
        factor = jnp.fmin(_MAX_BACKTRACKING_FACTOR, jnp.fmax(factor, _MIN_BACKTRACKING_FACTOR))
        if objective.backtracks_gradually:
            # If one outlying row sets the size, a fixed size would limit the progress of all steps.
            factor = jnp.maximum(factor, 0.1 ** state.trial_count.astype(factor.dtype))
        length = jnp.where(state.trial_count == 0, 1, state.length * factor)
        iterate = objective.evaluate(start.theta, length * direction)
        cost_change = iterate.cost - start.cost
        satisfies_armijo = cost_change < _ARMIJO_CONSTANT * length * directional_derivative
        # Near the optimum, rounding hides the decrease in the cost but not the change in its slope.
        new_derivative = dot(iterate.gradient, direction) + l1_change
        satisfies_approximate_wolfe = cost_change <= cost_resolution
        satisfies_approximate_wolfe &= new_derivative <= -_WOLFE_CONSTANT * directional_derivative
        is_accepted = satisfies_armijo | satisfies_approximate_wolfe
        return LineSearchState(iterate, length, is_accepted, state.trial_count + 1)

    def should_continue(state: LineSearchState) -> Array:
        is_negligible = state.iterate.max_relative_change <= min_relative_change
        is_negligible &= jnp.isfinite(state.iterate.cost)
        can_backtrack = ~is_negligible & (state.trial_count < _MAX_TRIALS)
        can_backtrack &= jnp.isfinite(start.cost + directional_derivative)
        return ~state.is_accepted & ((state.trial_count == 0) | can_backtrack)

    length = jnp.ones_like(directional_derivative)
    initial = LineSearchState(start, length, accepts_start, jnp.int32(0))
    return lax.while_loop(should_continue, run_trial, initial)
