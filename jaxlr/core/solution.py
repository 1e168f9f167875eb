"""The result of a solver."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.families.registry import resolve_family
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.prediction import predict_linear


class Status(IntEnum):
    """Why the solver stopped. Inside JAX a status is an int32 array with one of these values."""

    CONVERGED = 0
    """The optimum was reached, to `tol` or to what the dtype can resolve."""
    MAX_STEPS = 1
    """The step count reached the limit. Increase `max_steps`."""
    DIVERGING = 2
    """The cost decreases indefinitely in some direction, as on separated data. Set `l2 > 0`."""
    SINGULAR = 3
    """The optimum is not unique. Drop the dependent columns or set `l2 > 0`."""
    STALLED = 4
    """Rounding error stopped progress before the optimum. Use float64 or set `l2 > 0`."""
    NONFINITE = 5
    """The cost or its gradient is not finite: look for NaN, y out of range or negative weights."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class ModelInfo:
    """The properties of a regression that prediction requires at trace time."""

    family: Any  # `BaseFamily.argument`
    has_offset: bool


class Solution(NamedTuple):
    """The result of `solve` or `newton`; a pytree.

    `theta` is `[intercept, *coef]`. Without an intercept it is `coef`, and `intercept` is 0.
    For the multinomial family all three have a leading axis of classes. For the ordinal
    family `theta` is `[*thresholds, *coef]`, and `intercept` is 0. After `newton`,
    `theta` has the structure of `theta0`, and `aux` is the second result of `fun` at `theta`.
    """

    theta: Any
    coef: Any
    intercept: Array
    cost: Array
    steps: Array
    status: Array
    converged: Array
    aux: Any = None
    model_info: ModelInfo | None = None

    @property
    def thresholds(self) -> Array | None:
        """For the ordinal family, P(y <= k) = sigmoid(thresholds[k] - x @ coef). Else None."""
        return None if self.model_info is None else self._family.layout.get_thresholds(self.theta)

    @property
    def _family(self) -> BaseFamily:
        assert self.model_info is not None
        # Only a layout with thresholds depends on the class count.
        class_count = self.theta.shape[-1] - self.coef.shape[-1] + 1
        return resolve_family(self.model_info.family, class_count)

    def predict_proba(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Array:
        """Return the probability of each class, with shape (rows, classes). It is traceable."""
        if self.model_info is None or not self._family.is_classifier:
            source = "jaxlr.newton" if self.model_info is None else f'family="{self._family.name}"'
            raise ValueError(
                f"predict_proba requires a family with classes, but this solution is from "
                f"{source}. Compute predictions from its coef and intercept."
            )
        if self.status.ndim:
            raise ValueError(
                f"This solution holds a batch of fits with shape {self.status.shape}. Call "
                "predict_proba under jax.vmap."
            )
        if offset is None and self.model_info.has_offset:
            raise ValueError(
                "The fit had an offset, but offset=None. Pass the offset of these rows, or "
                "offset=0 to predict without one."
            )
        layout = self._family.layout
        theta = layout.insert_zero_intercept(self.theta, self.theta.shape != self.coef.shape)
        return self._family.compute_probabilities(predict_linear(X, theta, offset, layout))


def build_solution(
    theta: Array,
    cost: Array,
    steps: Array,
    status: Array,
    layout: ParameterLayout,
    has_intercept: bool,
    model_info: ModelInfo,
) -> Solution:
    """`theta` is in the user's units, and includes the intercept even if that is fixed at 0."""
    coef = layout.get_coefficients(theta)
    return Solution(
        theta=theta if has_intercept else coef,
        coef=coef,
        intercept=layout.get_reported_intercept(theta),
        cost=cost,
        steps=steps,
        status=status,
        converged=status == int(Status.CONVERGED),
        model_info=model_info,
    )
