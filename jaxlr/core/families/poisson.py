"""Poisson regression with the log link."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlr.core.families.base import BaseFamily, ResponseType, StepMetrics, compute_weighted_sum
from jaxlr.core.families.special import compute_bounded_exp, get_special_functions

_STIRLING_THRESHOLD = 1e4  # Above this count, two terms of the series are exact in float64.


class Poisson(BaseFamily):
    name = "poisson"
    title = "Poisson regression"
    response_type = ResponseType.COUNT
    y_range = (0, math.inf)
    is_convex = True
    starts_at_null_model = True

    def compute_loss(self, z: Array, targets: Array) -> Array:
        """Return half the unit deviance. At large counts, exp(z) - y z alone has too few digits."""
        log_ratio = z - jnp.log(jnp.where(targets > 0, targets, 1))
        is_near = (targets > 0) & (jnp.abs(log_ratio) < 1)
        near_loss = targets * (jnp.expm1(jnp.where(is_near, log_ratio, 0)) - log_ratio)
        return jnp.where(is_near, near_loss, compute_bounded_exp(z) - targets * (log_ratio + 1))

    def compute_mean(self, z: Any) -> Any:
        return z.__array_namespace__().exp(z)

    def compute_step_metrics(
        self, z: Array, change: Array, targets: Array, predictor_scale: Array
    ) -> StepMetrics:
        # The change in z is the relative change in the mean, unless that mean underflows.
        change /= predictor_scale + jnp.maximum(math.log(jnp.finfo(z.dtype).tiny) - z, 0)
        return StepMetrics(jnp.abs(change), jnp.where(targets > 0, jnp.abs(change), change))

    def compute_log_normalizer(self, y: Any) -> Any:
        xp, special = y.__array_namespace__(), get_special_functions(y)
        large_y = xp.maximum(y, _STIRLING_THRESHOLD)
        series = xp.log(2 * math.pi * large_y) / 2 + 1 / (12 * large_y)
        direct = special.gammaln(y + 1) + special.entr(y) + y
        return xp.where(y > _STIRLING_THRESHOLD, series, direct)

    def estimate_curvature_weights(self, y: Any, weights: Any) -> Any:
        return y if weights is None else y.__array_namespace__().where(weights > 0, weights * y, 0)

    def estimate_intercept(self, y: Array, offset: Array | None, weights: Array) -> Array:
        """Return the optimum of the model with no columns, or 0 if that is not finite."""
        offset = jnp.zeros_like(y) if offset is None else offset
        max_offset = jnp.max(offset, where=weights > 0, initial=-jnp.inf)
        exposure = compute_weighted_sum(jnp.exp(offset - max_offset), weights)
        intercept = jnp.log(compute_weighted_sum(y, weights) / exposure) - max_offset
        return jnp.where(jnp.isfinite(intercept), intercept, 0)
