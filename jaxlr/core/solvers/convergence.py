"""Every rule that decides whether a fit has converged, with its thresholds.

The gradient norm is not a valid stopping criterion: it also tends to 0 under separation and with
an extreme outlier. The rules use `max_relative_change`, the effect of a step on the fitted means.
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core import precision
from jaxlr.core.arrays import dot, get_epsilon
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.problem import Problem
from jaxlr.core.solution import Status
from jaxlr.core.solvers.gradient_noise import measure_noise_step
from jaxlr.core.solvers.line_search import Iterate, StepObjective
from jaxlr.core.solvers.solver_state import RUNNING, SearchDirection, SolverState, StoppingCriteria

PROMISED_ERROR = 1e-6  # In a fitted mean, after a default fit in float64.
MAX_INEXACT_CONTRACTION_RATE = 0.5  # Inexact steps estimate the error only below this rate.
SHORT_STEP_THRESHOLD = 1e-3
# Standardized coefficients this large may cancel one another, as on nearly dependent columns.
CANCELLATION_THRESHOLD = 1e5
MAX_STALLED_STEPS = 4

_MAX_FINAL_CHANGE = 1e-2
_STALLED_CONTRACTION_RATE = 0.9
_MAX_FLOAT64_NOISE_CHANGE = 3e-7  # The error can be 3 times the size of a step of rounding noise.
_CANCELLATION_TOL_DIVISOR = 100
_OFF_SCALE_TOL_DIVISOR = 10
_UNBOUNDED_MEAN_SENSITIVITY = 40  # Of its relative error to an error in z, against a probability.
_MIN_PROBE_NORM_RATIO = 1e-3
_MAX_NOISE_PROBABILITY_CHANGE = 5e-8  # One step is only a single sample of the noise.
_MAX_SATURATED_LOSS = 5e-15  # In a row of the minimum weight.
_MAX_REFIT_CHANGE = PROMISED_ERROR / 2
# `measure_noise_step` assumes the worst signs, and is typically 100 times the actual error.
_MAX_FLOAT64_NOISE_STEP, _MAX_FLOAT32_NOISE_STEP = 1e-5, 1e-2


def assess_newton_step(
    objective: StepObjective,
    criteria: StoppingCriteria,
    previous: SolverState,
    state: SolverState,
    is_accepted: Array,
) -> SolverState:
    """Set the status and `stalled_step_count` of `state`, which is one step after `previous`."""
    taken, direction = previous.direction, state.direction
    change = state.iterate.max_relative_change
    contraction_rate = jnp.maximum(
        change / previous.iterate.max_relative_change,
        compute_step_norm_ratio(direction.vector, taken.vector),
    )
    # `extract_solution` adds the next step, so this is half of that step's size.
    error = change * jnp.fmin(contraction_rate, 1) / 2
    is_error_estimate_valid = taken.is_resolved & direction.is_resolved & (previous.steps >= 0)
    is_error_estimate_valid &= taken.is_exact | (contraction_rate < MAX_INEXACT_CONTRACTION_RATE)
    is_within_tol = (error <= criteria.tol) & (change <= _get_max_final_change(criteria))

    is_stalled_step = _is_rounding_noise(objective, previous, state.iterate) | ~is_accepted
    stalled_step_count = previous.stalled_step_count + is_stalled_step.astype(jnp.int32)
    is_stalled = stalled_step_count >= MAX_STALLED_STEPS
    is_at_noise_floor = is_stalled & (change <= _get_max_noise_change(change))

    status = select_first_status(
        (~state.iterate.is_finite, Status.NONFINITE),
        (direction.is_singular, Status.SINGULAR),
        (state.iterate.is_recession_direction, Status.DIVERGING),
        (is_error_estimate_valid & (is_within_tol | is_at_noise_floor), Status.CONVERGED),
        (is_stalled, Status.STALLED),
        (state.steps >= criteria.max_steps, Status.MAX_STEPS),
    )
    return state._replace(stalled_step_count=stalled_step_count, status=status)


def _is_rounding_noise(objective: StepObjective, previous: SolverState, iterate: Iterate) -> Array:
    """Return whether an exact step was short, did not contract, and did not decrease the cost."""
    change = iterate.max_relative_change
    is_short = change < max(SHORT_STEP_THRESHOLD, get_epsilon(change) ** 0.25)
    has_no_contraction = change > _STALLED_CONTRACTION_RATE * previous.iterate.max_relative_change
    decrease = previous.iterate.cost - iterate.cost
    has_no_decrease = decrease <= objective.estimate_cost_resolution(iterate.cost)
    return previous.direction.is_exact & is_short & has_no_contraction & has_no_decrease


def _get_max_noise_change(template: Array) -> float:
    """Return the maximum size of a step of rounding noise with which a fit has converged."""
    is_float64 = template.dtype == jnp.float64
    return _MAX_FLOAT64_NOISE_CHANGE if is_float64 else get_epsilon(template) ** (1 / 3)


def _get_max_final_change(criteria: StoppingCriteria) -> Array:
    """A step along a recession direction changes z by about 1. No `tol` may accept it."""
    return jnp.minimum(jnp.sqrt(criteria.tol), _MAX_FINAL_CHANGE)


def compute_step_norm_ratio(step: Array, previous_step: Array) -> Array:
    return jnp.sqrt(dot(step, step) / dot(previous_step, previous_step))


def select_first_status(*cases: tuple[Array, Status]) -> Array:
    """Return the status of the first case whose condition holds, or RUNNING."""
    status = jnp.int32(RUNNING)
    for condition, value in reversed(cases):
        status = jnp.where(condition, int(value), status)
    return status


def tighten_for_cancellation(
    criteria: StoppingCriteria, problem: Problem, theta: Array
) -> StoppingCriteria:
    """Under cancellation the last steps are rounding noise, and one can be short by chance."""
    if problem.family.is_quadratic:  # Its default `tol` is already far tighter.
        return criteria
    has_cancellation = jnp.max(jnp.abs(theta)) > get_cancellation_threshold(problem.family)
    return _divide_tol(criteria, has_cancellation, _CANCELLATION_TOL_DIVISOR)


def get_cancellation_threshold(family: BaseFamily) -> float:
    """Return the size of a standardized coefficient above which cancellation affects the means."""
    sensitivity = 1 if family.has_calibrated_loss else _UNBOUNDED_MEAN_SENSITIVITY
    return CANCELLATION_THRESHOLD / sensitivity


def tighten_for_off_scale_columns(criteria: StoppingCriteria, condition: Array) -> StoppingCriteria:
    """A step's norm underestimates a coefficient whose column is far from the common scale."""
    return _divide_tol(criteria, condition, _OFF_SCALE_TOL_DIVISOR)


def _divide_tol(criteria: StoppingCriteria, condition: Array, divisor: int) -> StoppingCriteria:
    return criteria._replace(tol=jnp.where(condition, criteria.tol / divisor, criteria.tol))


def assess_probe(
    criteria: StoppingCriteria, steps: Array, direction: SearchDirection, probe: Iterate
) -> Array:
    """Return the status of an optax optimizer, from the `probe` one Newton step after it."""
    max_change = jnp.minimum(criteria.tol, _get_max_final_change(criteria))
    is_within_tol = probe.max_relative_change <= max_change
    return select_first_status(
        (direction.is_singular, Status.SINGULAR),
        (probe.is_recession_direction, Status.DIVERGING),
        (direction.is_exact & direction.is_resolved & is_within_tol, Status.CONVERGED),
        (steps >= criteria.max_steps, Status.MAX_STEPS),
    )


def compute_next_probe_norm(
    criteria: StoppingCriteria, gradient_norm: Array, probe: Iterate
) -> Array:
    """Return the gradient norm at which a probe is expected to be within half of `tol`."""
    ratio = jnp.nan_to_num(criteria.tol / probe.max_relative_change / 2)
    return gradient_norm * jnp.clip(ratio, _MIN_PROBE_NORM_RATIO, 1)


def needs_precision_test(term_size: Any) -> Any:
    """Return whether a result of `precision.estimate_term_size` justifies a pass over all rows."""
    return term_size > CANCELLATION_THRESHOLD


def exceeds_precision(problem: Problem, iterate: Iterate) -> Array:
    """Return whether rounding error can make some row's mean inaccurate. It reads all rows."""
    theta, is_exceeded = iterate.theta, jnp.zeros((), bool)
    if is_float64 := theta.dtype == jnp.float64:
        max_term_size = precision.compute_max_term_size(problem, theta)
        is_exceeded = get_epsilon(theta) * max_term_size > PROMISED_ERROR
    if (is_extreme := precision.has_extreme_weights(problem)) is False:
        return is_exceeded
    max_change = _MAX_FLOAT64_NOISE_STEP if is_float64 else _MAX_FLOAT32_NOISE_STEP
    return is_exceeded | _test_if(
        is_extreme, lambda: ~(measure_noise_step(problem, iterate) <= max_change)
    )


def apply_precision_test(problem: Problem, state: SolverState) -> SolverState:
    """Change CONVERGED to STALLED if the fit `exceeds_precision`."""
    theta = state.iterate.theta
    if theta.dtype == jnp.float64:
        is_suspect = needs_precision_test(precision.estimate_term_size(problem, theta))
    elif (is_suspect := precision.has_extreme_weights(problem)) is False:
        return state
    is_suspect &= state.status == int(Status.CONVERGED)
    is_stalled = _test_if(is_suspect, lambda: exceeds_precision(problem, state.iterate))
    return state._replace(status=jnp.where(is_stalled, int(Status.STALLED), state.status))


def _test_if(condition: Array | bool, test: Callable[[], Array]) -> Array:
    """Return `condition and test()`. Under vmap, `lax.cond` would run the test in every call."""
    false = jnp.zeros((), bool)
    return lax.while_loop(lambda carry: carry[0], lambda _: (false, test()), (condition, false))[1]


# The host applies the remaining rules to NumPy values.


class FitMeasurements(Protocol):
    """Tests of a stopped fit that need another pass or another fit, and so run on demand."""

    def is_within_rounding_noise(self) -> bool: ...
    def is_optimal_on_unsaturated_rows(self) -> bool: ...
    def exceeds_precision(self) -> bool: ...


def decide_final_status(status: Status, family: BaseFamily, fit: FitMeasurements) -> Status:
    """Return the status of a fit whose loop has ended with `status`, on unseparated data.

    A classifier that has stopped early is optimal if only its saturated rows still change.
    """
    is_optimal = status == Status.CONVERGED
    if family.is_classifier and status in (Status.STALLED, Status.MAX_STEPS):
        is_optimal = status == Status.STALLED and fit.is_within_rounding_noise()
        is_optimal = is_optimal or fit.is_optimal_on_unsaturated_rows()
    if not is_optimal:
        return status
    return Status.STALLED if fit.exceeds_precision() else Status.CONVERGED


def decide_projected_status(status: Status, max_error: float, tol: float) -> Status:
    """Return the status of a fit in the row space of X, whose z has `max_error` on X itself."""
    is_accurate = max_error < max(tol, PROMISED_ERROR)
    return Status.STALLED if status == Status.CONVERGED and not is_accurate else status


def is_next_step_measurable(is_resolved: bool, max_relative_change: float) -> bool:
    """Return whether the next step of a stalled fit estimates its error."""
    return is_resolved and max_relative_change < SHORT_STEP_THRESHOLD


def is_probability_change_negligible(max_change: float) -> bool:
    """Rounding error in the gradient can keep changing z in rows whose probabilities are 0 or 1."""
    return max_change < _MAX_NOISE_PROBABILITY_CHANGE


def find_saturated_rows(error_probabilities: Any, weights: Any) -> Any:
    """Return whether each row's loss is below the rounding error of the cost.

    `error_probabilities` are those of any class but the row's own. A row of weight 0 is saturated.
    """
    return error_probabilities * weights <= _MAX_SATURATED_LOSS * weights[weights > 0].min()


def is_refit_change_negligible(max_predictor_change: float, family: BaseFamily) -> bool:
    """Return whether a refit without the saturated rows has confirmed theta as its optimum."""
    return max_predictor_change < _MAX_REFIT_CHANGE * family.predictor_scale
