"""The linear constraints that define a recession direction of the cost, for each response type.

A margin is a linear function of a direction in theta. No row's loss increases along the direction
if all margins are non-negative, and those of equality constraints are 0. The data are separated
if some margin is also positive. The link, the offset and the size of a weight have no effect.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.core.families.multinomial import MASK_THRESHOLD
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, iterate_row_chunks
from jaxlr.host.validation.features import FeatureMatrix

_RELATIVE_ROUNDING_ERROR = 1e-9  # Of a margin, relative to the sum of its terms' magnitudes.


class Direction(NamedTuple):
    """A direction in theta, with one row for each coefficient vector.

    A multinomial direction is relative to the first class, which has no row.

    Attributes:
        intercepts: (vectors, intercept count), with the sign that they have in z.
        coef: (vectors, columns).
    """

    intercepts: FloatArray
    coef: FloatArray


def read_direction(theta: FloatArray, family: BaseFamily) -> Direction:
    """Convert an array with the shape of theta. NaN is read as 0."""
    theta = np.nan_to_num(theta)
    table = theta[1:] - theta[0] if family.score_count else theta[None]
    intercepts, coef = family.layout.split_parameters(table)
    return Direction(intercepts.reshape(len(table), -1), coef)


@dataclass(frozen=True, eq=False)
class MarginConstraints(ABC):
    """A table of constraints with one row for each data row. A flat index selects a constraint.

    In the methods, `design` has a column for the intercept and then one for each coefficient. A
    gradient has the shape (vectors, intercept count + coefficients).

    Attributes:
        is_equality: Whether a change of either sign increases the row's loss without bound.
        is_active: Whether the constraint applies. It is False in a row of weight 0.
        coef_signs: For each column, the sign that a bound requires of a direction, or else 0.
    """

    is_equality: BoolArray
    is_active: BoolArray
    vector_count: int
    intercept_count: int
    coef_signs: FloatArray | None = field(default=None, kw_only=True)

    @abstractmethod
    def compute_signed_margins(
        self, scores: FloatArray, intercepts: FloatArray, intercept_column: FloatArray
    ) -> FloatArray:
        """Return all margins. `scores` is X @ coef.T, and `intercept_column` is (rows, 1)."""

    @abstractmethod
    def compute_gradients(self, indices: IndexArray, design: FloatArray) -> FloatArray:
        """Return the gradient of each constraint's margin. `design` has the row of each index."""

    @abstractmethod
    def sum_gradients(self, mask: BoolArray, rows: slice, design: FloatArray) -> FloatArray:
        """Return the gradient of the sum of the margins in `mask[rows]`, for those rows' design."""

    @property
    def count_per_row(self) -> int:
        return self.is_active.shape[1]

    def get_indices(self, rows: IndexArray) -> IndexArray:
        return (rows[:, None] * self.count_per_row + np.arange(self.count_per_row)).ravel()

    def compute_margins(
        self, scores: FloatArray, intercepts: FloatArray, intercept_column: FloatArray
    ) -> FloatArray:
        """Return margins that are negative where a constraint is violated, and 0 if inactive."""
        margins = self.compute_signed_margins(scores, intercepts, intercept_column)
        return np.where(self.is_active, np.where(self.is_equality, -np.abs(margins), margins), 0)

    def evaluate_direction(self, X: FeatureMatrix, direction: Direction) -> FloatArray:
        """Return `compute_margins` for a direction in the user's units."""
        scores = X.matvec(direction.coef.T)
        return self.compute_margins(scores, direction.intercepts, np.ones((1, 1)))


@dataclass(frozen=True, eq=False)
class SignConstraints(MarginConstraints):
    """For one coefficient vector: margin = sign * (x @ coef + intercepts[intercept_index])."""

    signs: FloatArray
    intercept_indices: IndexArray

    def compute_signed_margins(
        self, scores: FloatArray, intercepts: FloatArray, intercept_column: FloatArray
    ) -> FloatArray:
        return self.signs * (scores + intercept_column * intercepts[0][self.intercept_indices])

    def compute_gradients(self, indices: IndexArray, design: FloatArray) -> FloatArray:
        is_own = self.intercept_indices.flat[indices][:, None] == np.arange(self.intercept_count)
        gradients = np.hstack([is_own * design[:, :1], design[:, 1:]])
        return (self.signs.flat[indices][:, None] * gradients)[:, None]

    def sum_gradients(self, mask: BoolArray, rows: slice, design: FloatArray) -> FloatArray:
        signs, indices = self.signs[rows] * mask[rows], self.intercept_indices[rows].ravel()
        intercept_sums = np.bincount(indices, (signs * design[:, :1]).ravel(), self.intercept_count)
        return np.append(intercept_sums, signs.sum(axis=1) @ design[:, 1:])[None]


@dataclass(frozen=True, eq=False)
class ClassPairConstraints(MarginConstraints):
    """Margin k of a row is the score of its class c, minus that of class (c + k + 1) % K."""

    observed_classes: IndexArray

    def compute_signed_margins(
        self, scores: FloatArray, intercepts: FloatArray, intercept_column: FloatArray
    ) -> FloatArray:
        scores = np.pad(scores + intercept_column * intercepts.T, ((0, 0), (1, 0)))
        rotated = _rotate_rows(scores, self.observed_classes)
        return rotated[:, :1] - rotated[:, 1:]

    def compute_gradients(self, indices: IndexArray, design: FloatArray) -> FloatArray:
        rows, shifts = np.divmod(indices, self.count_per_row)
        class_count, observed = self.vector_count + 1, self.observed_classes[rows, None]
        classes, other = np.arange(1, class_count), (observed + shifts[:, None] + 1) % class_count
        signs = 1.0 * (classes == observed) - (classes == other)
        return signs[:, :, None] * design[:, None]

    def sum_gradients(self, mask: BoolArray, rows: slice, design: FloatArray) -> FloatArray:
        rotated = np.column_stack([mask[rows].sum(axis=1), -1.0 * mask[rows]])
        return _rotate_rows(rotated, -self.observed_classes[rows])[:, 1:].T @ design


def estimate_margin_errors(X: FeatureMatrix, direction: Direction) -> FloatArray:
    """Return a (rows, 1) bound on the rounding error of `evaluate_direction`."""
    magnitudes = np.abs(direction.coef).max(axis=0)
    columns = np.flatnonzero(magnitudes)
    term_sums = np.concatenate(
        [
            np.abs(X.get_dense_block(rows, columns)) @ magnitudes[columns]
            for rows in iterate_row_chunks(X.row_count, len(columns))
        ]
    )
    return _RELATIVE_ROUNDING_ERROR * (1 + np.abs(direction.intercepts).max() + term_sums[:, None])


def has_margin_constraints(family: BaseFamily) -> bool:
    return family.response_type in _BUILDERS


def build_margin_constraints(dataset: Dataset, family: BaseFamily) -> MarginConstraints:
    """Return the constraints of the rows in memory. It requires `has_margin_constraints`."""
    return _BUILDERS[family.response_type](dataset, family, dataset.row_weights[:, None] > 0)


def _build_binary(dataset: Dataset, family: BaseFamily, has_weight: BoolArray) -> SignConstraints:
    """z can increase where y = 1 and decrease where y = 0. A proportion between them fixes z."""
    y = dataset.y[:, None]
    signs, indices = np.where(y > 0.5, 1.0, -1.0), np.zeros(y.shape, np.intp)
    return SignConstraints((y > 0) & (y < 1), has_weight, 1, 1, signs, indices)


def _build_count(dataset: Dataset, family: BaseFamily, has_weight: BoolArray) -> SignConstraints:
    """z can decrease where y = 0. A positive count fixes z."""
    y = dataset.y[:, None]
    signs, indices = np.full(y.shape, -1.0), np.zeros(y.shape, np.intp)
    return SignConstraints(y > 0, has_weight, 1, 1, signs, indices)


def _build_ordinal(dataset: Dataset, family: BaseFamily, has_weight: BoolArray) -> SignConstraints:
    """z[y - 1] can increase and z[y] can decrease.

    Every class has a row, so these constraints also keep the thresholds in order.
    """
    threshold_count = family.layout.intercept_count
    indices = dataset.y.astype(np.intp)[:, None] + np.array([-1, 0])
    is_active = has_weight & (indices >= 0) & (indices < threshold_count)
    signs, is_equality = np.tile([1.0, -1.0], (len(indices), 1)), np.zeros(indices.shape, bool)
    indices = np.clip(indices, 0, threshold_count - 1)
    return SignConstraints(is_equality, is_active, 1, threshold_count, signs, indices)


def _build_nominal(
    dataset: Dataset, family: BaseFamily, has_weight: BoolArray
) -> ClassPairConstraints:
    """A score can decrease, relative to the observed class, if its proportion is 0."""
    y, other_class_count = dataset.y, family.score_count - 1
    if y.ndim == 1:
        observed, is_equality = y.astype(np.intp), np.zeros((len(y), other_class_count), bool)
    else:
        observed = np.argmax(y, axis=1)
        is_equality = _rotate_rows(y, observed)[:, 1:] > 0
    is_active = np.broadcast_to(has_weight, is_equality.shape)
    if dataset.offset is not None:  # A masked class imposes no constraint.
        offsets = _rotate_rows(dataset.offset, observed)
        is_active = is_active & (is_equality | (offsets[:, 1:] > offsets[:, :1] + MASK_THRESHOLD))
    return ClassPairConstraints(is_equality, is_active, other_class_count, 1, observed)


def _rotate_rows(table: FloatArray, shifts: IndexArray) -> FloatArray:
    """Rotate each row to the left, so that `table[i, shifts[i]]` is its first entry."""
    length = table.shape[1]
    return np.take_along_axis(table, (shifts[:, None] + np.arange(length)) % length, axis=1)


_BUILDERS: dict[ResponseType, Callable[[Dataset, BaseFamily, BoolArray], MarginConstraints]] = {
    ResponseType.BINARY: _build_binary,
    ResponseType.COUNT: _build_count,
    ResponseType.ORDINAL: _build_ordinal,
    ResponseType.NOMINAL: _build_nominal,
}
