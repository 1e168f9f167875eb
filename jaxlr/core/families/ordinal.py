"""The proportional odds model: z[k] is the logit of P(y > k)."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core.families.base import BaseFamily, ResponseType, StepMetrics
from jaxlr.core.families.binomial import compute_log_loss
from jaxlr.core.families.special import compute_sigmoid
from jaxlr.core.parameters import ThresholdLayout


@dataclass(frozen=True)
class Ordinal(BaseFamily):
    """P(y = k) = sigmoid(z[k - 1]) * sigmoid(-z[k]) * (1 - exp(z[k] - z[k - 1])).

    Unlike a difference of two cumulative probabilities, this product is accurate in both tails.
    """

    class_count: int = 0

    name = "ordinal"
    title = "Ordinal logistic regression (proportional odds)"
    response_type = ResponseType.ORDINAL
    y_range = (0, math.inf)
    predictor_scale = 2.0
    has_log_odds = True
    is_convex = True

    def compute_loss(self, z: Array, targets: Array) -> Array:
        has_lower, has_upper = targets > 0, targets < self.class_count - 1
        lower, upper = _select_entry(z, targets - 1), _select_entry(z, targets)
        log_width = _compute_log1mexp(jnp.where(has_lower & has_upper, upper - lower, -1))
        loss = jnp.where(has_lower, compute_log_loss(lower, 1.0), 0)
        loss += jnp.where(has_upper, compute_log_loss(upper, 0.0), 0)
        loss -= jnp.where(has_lower & has_upper, log_width, 0)
        return jnp.where(jnp.isnan(targets), jnp.nan, loss)

    def compute_mean(self, z: Any) -> Any:
        xp, at_least, at_most = z.__array_namespace__(), compute_sigmoid(z), compute_sigmoid(-z)
        with np.errstate(invalid="ignore"):  # An infinite z has no interior probability.
            widths = xp.where(xp.isinf(z[..., 1:]), 0, -xp.expm1(z[..., 1:] - z[..., :-1]))
        interior = at_least[..., :-1] * at_most[..., 1:] * widths
        return xp.concat([at_most[..., :1], interior, at_least[..., -1:]], axis=-1)

    def compute_step_metrics(
        self, z: Array, change: Array, targets: Array, predictor_scale: Array
    ) -> StepMetrics:
        change /= predictor_scale + jnp.abs(z)
        lower, upper = _select_entry(change, targets - 1), _select_entry(change, targets)
        return StepMetrics(jnp.abs(change), jnp.maximum(-lower, upper))

    def specialize(self, class_count: int, has_l1: bool) -> Self:
        return replace(self, class_count=class_count)

    @property
    def layout(self) -> ThresholdLayout:
        return ThresholdLayout(self.class_count - 1)

    @property
    def predictor_shape(self) -> tuple[int, ...]:
        return (self.class_count - 1,)

    def get_reference_predictor(self, dtype: Any) -> Array:
        return _compute_cumulative_logits(jnp.ones(self.class_count, dtype))

    def estimate_intercept(self, y: Array, offset: Array | None, weights: Array) -> Array:
        class_weights = self._sum_class_weights(y, weights)
        # The floor keeps the thresholds distinct if these rows are a sample that lacks a class.
        return _compute_cumulative_logits(jnp.maximum(class_weights, 1e-5 * jnp.sum(weights)))

    def find_valid_responses(self, y: Array) -> Array:
        return (y >= 0) & (y < self.class_count) & (y == jnp.floor(y))

    def has_required_classes(self, y: Array, weights: Array) -> Array:
        """Only the rows of a class keep its two thresholds in order."""
        return jnp.all(self._sum_class_weights(y, weights) > 0)

    def _sum_class_weights(self, y: Array, weights: Array) -> Array:
        is_member = y[:, None] == jnp.arange(self.class_count, dtype=y.dtype)[None]
        return jnp.sum(jnp.where(is_member, weights[:, None], 0), axis=0)


def _select_entry(values: Array, index: Array) -> Array:
    """Return values[..., index], or 0 if `index` is out of range. Its transpose is no scatter."""
    indices = jnp.broadcast_to(jnp.arange(values.shape[-1], dtype=index.dtype), values.shape)
    return jnp.sum(jnp.where(indices == index[..., None], values, 0), axis=-1)


def _compute_log1mexp(x: Array) -> Array:
    """Return log(1 - exp(x)) for x < 0, with accurate derivatives."""
    is_near_zero = x > -math.log(2)
    near = jnp.log(-jnp.expm1(jnp.where(is_near_zero, x, -1)))
    return jnp.where(is_near_zero, near, jnp.log1p(-jnp.exp(jnp.where(is_near_zero, -1, x))))


def _compute_cumulative_logits(class_weights: Array) -> Array:
    return jnp.log(jnp.cumsum(class_weights[::-1])[-2::-1] / jnp.cumsum(class_weights)[:-1])
