"""Probit regression: the mean is the standard normal distribution function."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.families.binary import BinaryFamily
from jaxlr.core.families.special import get_special_functions

# The asymptotic series of Mills' ratio times |z|, less 1, in descending powers of 1 / z ** 2.
_SERIES_COEFFICIENTS = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(12, 0, -1)]
# By item size, the |z| from which that series is exact to the dtype's precision.
_SERIES_THRESHOLDS = {4: 6.0, 8: 12.0}


class Probit(BinaryFamily):
    name = "probit"
    title = "Probit regression"
    predictor_scale = 2.0
    is_convex = True

    def compute_loss(self, z: Array, targets: Array) -> Array:
        # The second derivative of jax.scipy.special.log_ndtr loses all digits in the far tail.
        is_positive = z > 0
        distance = jnp.where(is_positive, z, -z)
        tail = lax.erfc(distance / math.sqrt(2)) / 2
        tail_weight = jnp.where(is_positive, 1 - targets, targets)
        bulk_weight = jnp.where(is_positive, targets, 1 - targets)
        return -tail_weight * _compute_log_tail(distance, tail) - bulk_weight * jnp.log1p(-tail)

    def compute_mean(self, z: Any) -> Any:
        return get_special_functions(z).ndtr(z)

    def compute_change_scale(self, z: Array, predictor_scale: Array) -> Array:
        # Newton step n along a recession direction is only 1 / |z|, with |z| = sqrt(2 n).
        return predictor_scale + jnp.abs(z) / 4

    def compute_link(self, probability: Any) -> Any:
        return get_special_functions(probability).ndtri(probability)


def _compute_log_tail(distance: Array, tail: Array) -> Array:
    """Return log(tail), where `tail` is the probability beyond `distance` and may underflow."""
    threshold = _SERIES_THRESHOLDS[distance.dtype.itemsize]
    is_far = distance > threshold
    distance = jnp.where(is_far, distance, threshold)
    inverse_square, series = 1 / (distance * distance), jnp.zeros_like(distance)
    for coefficient in _SERIES_COEFFICIENTS:
        series = (series + float(coefficient)) * inverse_square
    factor = jnp.where(is_far, (1 + series) / (distance * math.sqrt(2 * math.pi)), tail)
    return jnp.log(factor) - jnp.where(is_far, distance * distance / 2, 0)
