"""The interface of a family. z is a row's linear predictor, with the intercept and the offset."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxlr.core.parameters import ParameterLayout

_INTERCEPT_LAYOUT = ParameterLayout()


class ResponseType(Enum):
    """The form of y. It selects the host's `ResponseEncoder`."""

    BINARY = auto()  # The proportion of the second of two classes.
    NOMINAL = auto()  # A class index, or a proportion for each class.
    ORDINAL = auto()  # The index of an ordered class.
    COUNT = auto()  # A non-negative number, whose mean tends to 0 as z decreases.
    REAL = auto()


class StepMetrics(NamedTuple):
    """The effect of a step on each row. The solver uses the maximum of each array.

    Attributes:
        relative_change: A bound on the change in a probability, or on the relative change in any
            other mean. `tol` applies to it.
        recession_violation: In the same units, the part of the change that would increase the
            row's loss without bound if it were repeated indefinitely.
    """

    relative_change: Array
    recession_violation: Array


@dataclass(frozen=True)
class BaseFamily(ABC):
    """A row loss and its mean. Instances are hashable, and are static arguments of programs.

    Every method takes one row, or a leading axis of rows.

    Attributes:
        name: The value of the `family` argument.
        title: The first line of a summary.
        y_range: The bounds on an encoded y.
        predictor_scale: The size of a large change in z, unless `estimate_predictor_scale` is
            overridden.
        has_log_odds: Whether a coefficient is a log odds ratio.
        is_quadratic: Whether the loss is (z - y) ** 2 / 2, which one Newton step minimizes.
        is_convex: Whether the loss is known to be convex in z, which saves work in each step.
        has_monotonic_mean: Whether the mean is known to be monotonic in z.
        supports_firth: Whether firth=True is valid.
        starts_at_null_model: Whether `estimate_intercept` is the optimum with no columns.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    response_type: ClassVar[ResponseType]
    y_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    predictor_scale: ClassVar[float] = 1.0
    has_log_odds: ClassVar[bool] = False
    is_quadratic: ClassVar[bool] = False
    is_convex: ClassVar[bool] = False
    has_monotonic_mean: ClassVar[bool] = True
    supports_firth: ClassVar[bool] = False
    starts_at_null_model: ClassVar[bool] = False

    @abstractmethod
    def compute_loss(self, z: Array, targets: Any) -> Array:
        """Return the negative log-likelihood, less `compute_log_normalizer`.

        `targets` comes from `encode_targets`. The first two derivatives must be accurate for any z.
        """

    @abstractmethod
    def compute_mean(self, z: Any) -> Any:
        """Return the inverse link. A NumPy z gives a NumPy result.

        For nominal and ordinal responses the mean is the vector of class probabilities.
        """

    @abstractmethod
    def compute_step_metrics(
        self, z: Array, change: Array, targets: Any, predictor_scale: Array
    ) -> StepMetrics:
        """Measure the step from z to z + change."""

    def compute_saturated_loss(self, y: Any) -> Any:
        """Return the infimum of the loss over z, for an encoded y. It is NaN if it is unknown."""
        return y.__array_namespace__().zeros(y.shape[:1])

    def compute_log_normalizer(self, y: Any) -> Any:
        """Return the negative log-likelihood minus the loss, at a dispersion of 1."""
        return y.__array_namespace__().zeros_like(y, shape=y.shape[:1])

    def compute_probabilities(self, z: Any) -> Any:
        """Return (rows, classes). It requires `is_classifier`."""
        return self.compute_mean(z)

    # The remaining defaults are those of a scalar z.

    def specialize(self, class_count: int, has_l1: bool) -> Self:
        """Return the family for a response with `class_count` classes."""
        return self

    def freeze(self, dtype: Any) -> BaseFamily:
        """Return a family that no later change in a user's variables affects, for a program."""
        return self

    def detach(self) -> Self:
        """Return the family with no derivatives in any traced value that it holds."""
        return self

    @property
    def argument(self) -> Any:
        """The value of `family` that selects this family, which `Model.family` reports."""
        return self.name

    @property
    def is_classifier(self) -> bool:
        return self.response_type not in (ResponseType.COUNT, ResponseType.REAL)

    @property
    def has_dispersion(self) -> bool:
        """Whether inference estimates a dispersion. Its formulas are those of least squares."""
        return self.is_quadratic

    @property
    def has_calibrated_loss(self) -> bool:
        """Whether the loss is non-negative, and its curvature at most about 1.

        A user's loss can sum to nearly 0 by cancellation. For it and for poisson, `tol` is relative
        to an unbounded mean, so a change in z counts in full however large z is.
        """
        return self.is_classifier or self.is_quadratic

    @property
    def is_firth(self) -> bool:
        """Whether J includes the Jeffreys penalty."""
        return False

    @property
    def layout(self) -> ParameterLayout:
        return _INTERCEPT_LAYOUT

    @property
    def predictor_shape(self) -> tuple[int, ...]:
        """The shape of one row's z in the solver."""
        return ()

    @property
    def predictor_size(self) -> int:
        """The length of one row's z, or 0 if it is a scalar."""
        return sum(self.predictor_shape)

    @property
    def predictor_count(self) -> int:
        """The number of coefficient vectors that the solver fits."""
        return 1

    @property
    def score_count(self) -> int:
        """The length of the class axis of the user's theta and offset, or 0 if they have none."""
        return 0

    def get_theta_shape(self, column_count: int) -> tuple[int, ...]:
        """Return the shape of theta in the user's units, with the intercept."""
        length = self.layout.intercept_count + column_count
        return (self.score_count, length) if self.score_count else (length,)

    def count_parameters(self, column_count: int) -> int:
        """Return the length of the solver's flat theta."""
        return self.predictor_count * (self.layout.intercept_count + column_count)

    def expand_scores(self, z: Array) -> Array:
        """Map the solver's z, on the last axis, to the user's."""
        return z

    def reduce_scores(self, scores: Array) -> Array:
        """Map the user's z, on the last axis, to one of the solver's with the same mean."""
        return scores

    def get_reference_predictor(self, dtype: Any) -> Array:
        """Return a z at which the loss is finite and has curvature for every y."""
        return jnp.zeros(self.predictor_shape, dtype)

    def estimate_intercept(self, y: Array, offset: Array | None, weights: Array) -> Array:
        """Return the intercept at which a fit starts. Rows of weight 0 can hold any value."""
        return self.get_reference_predictor(y.dtype)

    def estimate_curvature_weights(self, y: Any, weights: Any) -> Any:
        """Return each row's expected contribution to the Hessian, or None if all are equal."""
        return weights

    def estimate_predictor_scale(self, y: Array, offset: Array | None, weights: Array) -> Array:
        """Return the size of a large change in z. `weights` sum to 1."""
        return jnp.asarray(self.predictor_scale, y.dtype)

    def find_valid_responses(self, y: Any) -> Any:
        """Return whether each element of an encoded y is valid."""
        return (y >= self.y_range[0]) & (y <= self.y_range[1])

    def has_required_classes(self, y: Array, weights: Array) -> Array | bool:
        """Return False if the rows lack a class without which the model is undefined."""
        return True

    def encode_targets(
        self,
        y: Array,
        offset: Array | None,
        offset_center: Array,
        absent_classes: Array | None = None,
    ) -> tuple[Any, Array]:
        """Return the `targets` of these rows, and the term to add to z.

        `offset_center` is the part of the offset that the solver's intercept includes.
        """
        if offset is None and type(self).estimate_intercept is BaseFamily.estimate_intercept:
            return y, jnp.zeros_like(y)  # `offset_center` is 0, and XLA can remove the addition.
        offset = self.layout.expand_row_values(jnp.zeros_like(y) if offset is None else offset)
        return y, offset - offset_center[None]

    def clear_target_offsets(self, targets: Any, condition: Array | bool) -> Any:
        """Where `condition` holds, remove any finite offset that `targets` contains."""
        return targets


def compute_weighted_sum(values: Array, weights: Array) -> Array:
    """Return the sum over rows. A row of weight 0 adds nothing, even if its value is NaN."""
    return jnp.sum(jnp.where(weights > 0, weights * values, 0))
