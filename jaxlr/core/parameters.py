"""The layout of the last axis of theta. Every method takes NumPy and JAX arrays alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

INTERCEPT_NAME = "Intercept"


@dataclass(frozen=True)
class ParameterLayout:
    """theta is [intercept, *coef]. Leading axes, such as one of classes, are preserved.

    Attributes:
        intercept_count: The number of entries before the coefficients.
    """

    intercept_count: int = 1

    description = "[intercept, *coef]"
    has_thresholds = False

    def split_parameters(self, theta: Any) -> tuple[Any, Any]:
        """Return (intercept, coef). The intercept is the term that z adds to X @ coef."""
        return theta[..., 0], self.get_coefficients(theta)

    def join_parameters(self, intercept: Any, coef: Any) -> Any:
        """Return the theta that `split_parameters` maps to (intercept, coef)."""
        xp = coef.__array_namespace__()
        return xp.concat([xp.asarray(intercept)[..., None], coef], axis=-1)

    def get_coefficients(self, theta: Any) -> Any:
        return theta[..., self.intercept_count :]

    def get_thresholds(self, theta: Any) -> Any:
        """Return the thresholds of an ordinal model, or None if the layout has none."""
        return None

    def get_reported_intercept(self, theta: Any) -> Any:
        """Return the `intercept` attribute of a result, which is 0 if there are thresholds."""
        return theta[..., 0]

    def insert_zero_intercept(self, theta: Any, has_intercept: bool) -> Any:
        """Convert the user's theta, which is `coef` alone unless `has_intercept`."""
        return theta if has_intercept else self.expand_column_values(theta)

    def expand_column_values(self, values: Any, intercept_value: Any = 0) -> Any:
        """Extend one value per column to one per parameter, on the last axis."""
        xp, shape = values.__array_namespace__(), (*values.shape[:-1], self.intercept_count)
        return xp.concat([xp.full(shape, intercept_value, values.dtype), values], axis=-1)

    def expand_row_values(self, values: Any) -> Any:
        """Shape a term of z that the intercept is added to, such as X @ coef or an offset."""
        return values

    def get_parameter_names(self, column_names: Sequence[str], classes: Any) -> list[str]:
        return [INTERCEPT_NAME, *column_names]


@dataclass(frozen=True)
class ThresholdLayout(ParameterLayout):
    """theta is [*thresholds, *coef], and z[k] = x @ coef - thresholds[k]."""

    description = "[*thresholds, *coef]"
    has_thresholds = True

    def split_parameters(self, theta: Any) -> tuple[Any, Any]:
        return -self.get_thresholds(theta), self.get_coefficients(theta)

    def join_parameters(self, intercept: Any, coef: Any) -> Any:
        return coef.__array_namespace__().concat([-intercept, coef], axis=-1)

    def get_thresholds(self, theta: Any) -> Any:
        return theta[..., : self.intercept_count]

    def get_reported_intercept(self, theta: Any) -> Any:
        return theta.__array_namespace__().zeros_like(theta[..., 0])

    def expand_row_values(self, values: Any) -> Any:
        return values[..., None]

    def get_parameter_names(self, column_names: Sequence[str], classes: Any) -> list[str]:
        return [*(f"{lower}|{upper}" for lower, upper in pairwise(classes)), *column_names]
