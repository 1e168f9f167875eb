"""The magnitudes that determine the rounding error of z, of J and of its gradient."""

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import broadcast_rows, dot, get_epsilon
from jaxlr.core.families.binomial import Binomial
from jaxlr.core.matrices.base import BlockUsage
from jaxlr.core.matrices.block_reduction import reduce_blocks
from jaxlr.core.matrices.block_sources import Combiner
from jaxlr.core.objective import RowBlock, apply_coefficients
from jaxlr.core.problem import Problem

_LOGIT_SCALE = Binomial.predictor_scale
# The error in z along a direction that only the lightest rows determine is about the dtype's
# epsilon times the ratio of the weights, divided by 20.
_EXTREME_FLOAT64_WEIGHT_RATIO, _EXTREME_FLOAT32_WEIGHT_RATIO = 1e9, 1e3


def estimate_term_size(problem: Problem, theta: Array) -> Array:
    """Return the size of the terms of a typical z, in the units of a logit. It reads no rows.

    It is infinite if the problem `has_extreme_weights`.
    """
    center, inverse_scale, _ = problem.constants.standardization
    coef = jnp.abs(problem.layout.get_coefficients(problem.unflatten_parameters(theta)))
    size = jnp.max(dot(coef, 1 + jnp.abs(center) * inverse_scale))
    size *= _LOGIT_SCALE / problem.constants.predictor_scale
    return jnp.where(has_extreme_weights(problem), jnp.inf, size)


def compute_max_term_size(problem: Problem, theta: Array) -> Array:
    """Return the largest size of the terms of a row's z, relative to a large change in that z."""
    parameters, layout = problem.unflatten_parameters(theta), problem.layout
    center, inverse_scale, _ = problem.constants.standardization
    coef, scale = jnp.abs(layout.get_coefficients(parameters)), problem.constants.predictor_scale

    def accumulate(max_size: Array, rows: RowBlock) -> Array:
        sizes = layout.expand_row_values(rows.X.multiply_absolute(coef.T))
        sizes /= scale / _LOGIT_SCALE + jnp.abs(apply_coefficients(parameters, rows.X, layout))
        is_active = broadcast_rows(rows.weights > 0, sizes)
        return jnp.maximum(max_size, jnp.max(sizes, where=is_active, initial=0))

    # In the user's units, the intercept must cancel center @ coef.
    intercept_size = jnp.max(dot(coef, jnp.abs(center) * inverse_scale)) / scale
    return reduce_blocks(
        problem,
        accumulate,
        intercept_size,
        usage=BlockUsage.ABSOLUTE_MATVEC,
        combiners=Combiner.MAX,
    )


def has_extreme_weights(problem: Problem) -> Array | bool:
    """Return whether the rounding error of the heaviest rows can exceed the gradient of others.

    It is the constant False if the rows have no weights.
    """
    if (min_relative_weight := problem.constants.min_relative_weight) is None:
        return False
    is_float64 = min_relative_weight.dtype == jnp.float64
    ratio = _EXTREME_FLOAT64_WEIGHT_RATIO if is_float64 else _EXTREME_FLOAT32_WEIGHT_RATIO
    return min_relative_weight * ratio < 1


def get_cost_scale(problem: Problem) -> Array:
    """Return the mean absolute loss at theta = 0, or 0 if the loss is not finite there."""
    cost_scale = problem.constants.cost_scale
    return jnp.where(jnp.isfinite(cost_scale), cost_scale, 0)


def estimate_cost_magnitude(problem: Problem, cost: Array) -> Array:
    """Return the size of the terms whose sum is `cost`, which determines its rounding error."""
    if problem.family.has_calibrated_loss:
        return jnp.abs(cost)
    return jnp.maximum(jnp.abs(cost), get_cost_scale(problem))


def estimate_gradient_noise(problem: Problem, cost: Array) -> Array:
    """Return the rounding error of the gradient, after scaling H to a unit diagonal.

    An underestimate can stall a fit, whereas an overestimate would end it too early.
    """
    relative_cost = estimate_cost_magnitude(problem, cost)
    if problem.family.has_calibrated_loss:
        relative_cost /= problem.constants.cost_scale
    noise = get_epsilon(cost) * problem.constants.predictor_scale
    return noise * jnp.sqrt(jnp.fmin(relative_cost, 1))
