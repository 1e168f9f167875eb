"""Complementary log-log regression: the mean is 1 - exp(-exp(z))."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core.families.binary import BinaryFamily
from jaxlr.core.families.special import compute_bounded_exp

_SERIES_THRESHOLD = 0.2  # Below this hazard, the series is exact in float64.
_SATURATED_PREDICTOR = 7.0  # Above this z, exp(-exp(z)) underflows in float64.


class ComplementaryLogLog(BinaryFamily):
    name = "cloglog"
    title = "Complementary log-log regression"
    predictor_scale = 2.0
    is_convex = True

    def compute_loss(self, z: Array, targets: Array) -> Array:
        hazard = compute_bounded_exp(z)
        log_mean = _compute_log_mean(z, jnp.where(z > _SATURATED_PREDICTOR, 1e3, hazard))
        return (1 - targets) * hazard - targets * log_mean

    def compute_mean(self, z: Any) -> Any:
        return -z.__array_namespace__().expm1(-_compute_hazard(z))

    def compute_complement(self, z: Any) -> Any:
        with np.errstate(under="ignore"):
            return z.__array_namespace__().exp(-_compute_hazard(z))

    def compute_change_scale(self, z: Array, predictor_scale: Array) -> Array:
        # Where y = 1, Newton step n along a recession direction is only exp(-z) = 1 / n.
        scale = jnp.maximum(predictor_scale - z, predictor_scale / 4)
        return scale + jnp.maximum(z - _SATURATED_PREDICTOR, 0)

    def compute_link(self, probability: Any) -> Any:
        xp = probability.__array_namespace__()
        return xp.log(-xp.log1p(-probability))


def _compute_hazard(z: Any) -> Any:
    xp = z.__array_namespace__()
    return xp.exp(xp.minimum(z, _SATURATED_PREDICTOR))


def _compute_log_mean(z: Array, hazard: Array) -> Array:
    """Return log(1 - exp(-hazard)). A series keeps the curvature at a small hazard."""
    is_small = hazard < _SERIES_THRESHOLD
    square = hazard * hazard
    even_terms = square * (1 / 24 - square * (1 / 2880 - square * (1 / 181440 - square / 9676800)))
    direct = jnp.log1p(-jnp.exp(-jnp.where(is_small, 1, hazard)))
    return jnp.where(is_small, z - hazard / 2 + even_terms, direct)
