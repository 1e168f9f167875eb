"""Selected columns of X on a common scale, for the tests of rank and separation."""

from typing import NamedTuple

import numpy as np

from jaxlr.core.arrays import compute_median_magnitude
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix


class StandardizedDesign(NamedTuple):
    """The design [1, (X[:, columns] - center) / scale]. Without an intercept the 1 is a 0."""

    X: FeatureMatrix
    columns: IndexArray
    intercept: bool
    center: FloatArray
    scale: FloatArray

    def get_rows(self, rows: IndexArray | slice) -> tuple[FloatArray, FloatArray]:
        """Return rows of the design, each divided by its maximum norm, and those norms.

        Scaling a row changes neither rank nor separation, and keeps an outlier from dominating.
        """
        values = self.X.get_dense_block(rows, self.columns)
        design = np.empty((len(values), len(self.columns) + 1), order="F")
        design[:, 0] = self.intercept
        design[:, 1:] = (values - self.center) / self.scale
        row_scales = np.abs(design).max(axis=1, keepdims=True)
        row_scales[row_scales == 0] = 1
        return design / row_scales, row_scales[:, 0]

    def to_user_units(self, parameters: FloatArray) -> FloatArray:
        """Convert each row of parameters of this design to [intercept, *coef] for all of X."""
        theta = np.zeros((len(parameters), self.X.column_count + 1))
        coef = parameters[:, 1:] / self.scale
        theta[:, 0] = parameters[:, 0] * self.intercept - coef @ self.center
        theta[:, self.columns + 1] = coef
        return theta


def estimate_standardized_design(
    X: FeatureMatrix, columns: IndexArray, intercept: bool, rows: IndexArray
) -> StandardizedDesign:
    """Estimate the center and the scale from `rows`, by medians."""
    values = np.sort(X.get_dense_block(rows, columns).astype(np.float64, copy=False), axis=0)
    if not np.isfinite(values).all():
        X.check_finite()
    center = values[len(values) // 2] * intercept
    scale = compute_median_magnitude(values - center)
    scale = np.where(scale > 0, scale, np.where(center != 0, np.abs(center), 1))
    return StandardizedDesign(X, columns, intercept, center, scale)


def sample_active_rows(X: FeatureMatrix, active_mask: BoolArray | None, count: int) -> IndexArray:
    """Return a stratified sample of at most `count` rows of positive weight."""
    active_count = X.row_count if active_mask is None else int(np.count_nonzero(active_mask))
    if active_count <= count:
        indices = np.arange(active_count)
    else:
        # Multiples of the golden ratio do not synchronize with periodic data.
        jitter = np.arange(count) * (5**0.5 - 1) / 2 % 1
        indices = ((np.arange(count) + jitter) * (active_count / count)).astype(np.intp)
    return indices if active_mask is None else np.flatnonzero(active_mask)[indices]
