"""Logistic regression."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlr.core.families.binary import BinaryFamily
from jaxlr.core.families.special import compute_sigmoid, compute_sigmoid_pair


def compute_log_loss(z: Array, y: Array | float) -> Array:
    # One comparison selects both branches. max() and abs() have the wrong derivative at z = 0,
    # and softplus and logaddexp have a second derivative of 0 in one tail.
    is_positive = z > 0
    linear_term = jnp.where(is_positive, 1 - y, -y) * z
    return linear_term + jnp.log1p(jnp.exp(jnp.where(is_positive, -z, z)))


class Binomial(BinaryFamily):
    name = "binomial"
    title = "Logistic regression"
    predictor_scale = 4.0
    has_log_odds = True
    is_convex = True
    supports_firth = True

    def compute_loss(self, z: Array, targets: Array) -> Array:
        return compute_log_loss(z, targets)

    def compute_mean(self, z: Any) -> Any:
        return compute_sigmoid(z)

    def compute_probabilities(self, z: Any) -> Any:
        return compute_sigmoid_pair(z).T

    def compute_link(self, probability: Any) -> Any:
        xp = probability.__array_namespace__()
        return xp.log(probability) - xp.log1p(-probability)


class FirthBinomial(Binomial):
    title = "Logistic regression by Firth's method"

    @property
    def is_firth(self) -> bool:
        return True
