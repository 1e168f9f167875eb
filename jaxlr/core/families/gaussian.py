"""Linear regression."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlr.core.families.base import BaseFamily, ResponseType, StepMetrics, compute_weighted_sum


class Gaussian(BaseFamily):
    name = "gaussian"
    title = "Linear regression"
    response_type = ResponseType.REAL
    is_convex = True
    is_quadratic = True

    def compute_loss(self, z: Array, targets: Array) -> Array:
        return (z - targets) ** 2 / 2

    def compute_mean(self, z: Any) -> Any:
        return z

    def compute_step_metrics(
        self, z: Array, change: Array, targets: Array, predictor_scale: Array
    ) -> StepMetrics:
        size = jnp.abs(change) / (predictor_scale + jnp.abs(z))
        return StepMetrics(size, size)

    def compute_log_normalizer(self, y: Any) -> Any:
        return y.__array_namespace__().full_like(y, math.log(2 * math.pi) / 2)

    def estimate_predictor_scale(self, y: Array, offset: Array | None, weights: Array) -> Array:
        magnitudes = jnp.abs(y) if offset is None else jnp.abs(y) + jnp.abs(offset)
        return compute_weighted_sum(magnitudes, weights) + jnp.finfo(y.dtype).tiny
