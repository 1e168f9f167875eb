"""What the families of a two-class response have in common."""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlr.core.families.base import BaseFamily, ResponseType, StepMetrics
from jaxlr.core.families.special import get_special_functions


class BinaryFamily(BaseFamily):
    """y is the proportion of the second class, whose probability increases with z."""

    response_type = ResponseType.BINARY
    y_range = (0, 1)

    @abstractmethod
    def compute_link(self, probability: Any) -> Any:
        """Return the z whose mean is `probability`."""

    def compute_complement(self, z: Any) -> Any:
        """Return 1 - mean(z) with a small relative error. The default suits a symmetric link."""
        return self.compute_mean(-z)

    def compute_probabilities(self, z: Any) -> Any:
        return z.__array_namespace__().stack([self.compute_complement(z), self.compute_mean(z)]).T

    def compute_change_scale(self, z: Array, predictor_scale: Array) -> Array:
        """Return the divisor that makes a change in z relative.

        Its product with mean'(z) must be below about 1. For the first 100 Newton steps along a
        recession direction, the relative change must stay above about 0.01, which no `tol` accepts.
        """
        return predictor_scale + jnp.abs(z)

    def compute_step_metrics(
        self, z: Array, change: Array, targets: Array, predictor_scale: Array
    ) -> StepMetrics:
        change /= self.compute_change_scale(z, predictor_scale)
        violation = jnp.maximum(change * jnp.ceil(1 - targets), -change * jnp.ceil(targets))
        return StepMetrics(jnp.abs(change), violation)

    def compute_saturated_loss(self, y: Any) -> Any:
        entropy = get_special_functions(y).entr
        return entropy(y) + entropy(1 - y)
