"""`ModelSpec`: the cost that a fit minimizes over a dataset, and the theta at which it starts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.bounds import Bounds
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.parameters import ParameterLayout
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.weights import rescale_penalty


class ModelSpec(NamedTuple):
    """The validated arguments of a fit that do not vary by row.

    Attributes:
        family: Specialized to `class_count` and to the presence of `l1`.
        class_count: 0 if the response has no classes.
        l2, l1: One penalty for each column, divided by the dataset's `weight_scale`. `l1` is None
            if it is 0 for every column, and there are no bounds.
        init: A theta that includes the intercept, even if that is fixed at 0.
        bounds: The limits of each column, or None if all are infinite.
    """

    family: BaseFamily
    class_count: int
    l2: FloatArray
    l1: FloatArray | None
    intercept: bool
    init: FloatArray | None = None
    bounds: Bounds | None = None

    @property
    def layout(self) -> ParameterLayout:
        return self.family.layout

    @property
    def column_count(self) -> int:
        return len(self.l2)

    @property
    def theta_shape(self) -> tuple[int, ...]:
        return self.family.get_theta_shape(len(self.l2))

    @property
    def unpenalized_mask(self) -> NDArray[np.bool_]:
        return self.l2 == 0 if self.l1 is None else (self.l2 == 0) & (self.l1 == 0)

    @property
    def unconstrained_mask(self) -> NDArray[np.bool_]:
        """The columns with no penalty and no bound. Only these can be dropped as aliased."""
        mask = self.unpenalized_mask
        return mask if self.bounds is None else mask & ~self.bounds.is_bounded

    @property
    def excludes_zero(self) -> NDArray[np.bool_]:
        """Whether each column's bounds rule out a coefficient of 0."""
        if self.bounds is None:
            return np.zeros(self.column_count, bool)
        return (self.bounds.lower > 0) | (self.bounds.upper < 0)

    def get_parameter_indices(self, columns: IndexArray) -> IndexArray:
        """Return the indices, on theta's last axis, of the intercepts and then of `columns`."""
        intercept_count = self.layout.intercept_count
        return np.append(np.arange(intercept_count), columns + intercept_count)

    def has_ordered_thresholds(self, theta: FloatArray) -> bool:
        """Return False if `theta` has thresholds that are not strictly increasing."""
        thresholds = self.layout.get_thresholds(theta)
        return thresholds is None or bool(np.all(np.diff(thresholds) > 0))

    def build_initial_theta(self) -> FloatArray:
        """Return `init`, or else a theta with zero coefficients and increasing thresholds."""
        if self.init is not None:
            return self.init
        theta = np.zeros(self.theta_shape)
        if (thresholds := self.layout.get_thresholds(theta)) is not None:
            ranks = np.arange(1, self.class_count)
            thresholds[:] = np.log(ranks / ranks[::-1])
        return theta

    def with_penalties(
        self, l2: FloatArray, l1: FloatArray | None, weight_scale: float = 1.0
    ) -> ModelSpec:
        """Set the penalties. Pass the dataset's `weight_scale` if they are in the user's units."""
        l1 = l1 if l1 is not None and l1.any() else None
        if l1 is None and self.bounds is not None:  # The solvers for L1 also enforce bounds.
            l1 = np.zeros_like(l2)
        if weight_scale != 1:
            l2 = rescale_penalty(l2, weight_scale)
            l1 = None if l1 is None else rescale_penalty(l1, weight_scale)
        family = self.family.specialize(self.class_count, l1 is not None)
        return self._replace(family=family, l2=l2, l1=l1)

    def multiply_penalties(self, factor: float, max_penalty: float | None) -> ModelSpec:
        """Multiply both penalties by `factor`. `max_penalty` is the dataset's."""
        if max_penalty is None:
            if factor == 1:
                return self
            return self.with_penalties(
                factor * self.l2, None if self.l1 is None else factor * self.l1
            )
        with np.errstate(over="ignore"):
            l1 = None if self.l1 is None else np.minimum(factor * self.l1, max_penalty)
            return self.with_penalties(np.minimum(factor * self.l2, max_penalty), l1)
