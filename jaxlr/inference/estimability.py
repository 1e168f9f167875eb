"""Which linear functions of theta the data identify when some columns are aliased.

A function is estimable if it is orthogonal to the null space of [1, X]. Its estimate then does not
depend on which of the dependent columns were omitted.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlr.host.errors import AliasingWarning, format_items, warn
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, iterate_row_chunks
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.rank import compute_column_rank
from jaxlr.host.validation.standardized_design import estimate_standardized_design
from jaxlr.inference.training_data import TrainingData

_EPSILON = np.finfo(np.float64).eps
_RELATIVE_TOLERANCE = 1e-8
_ROUNDING_TOLERANCE = 1e3 * _EPSILON  # Relative to values before centering.
_DIFFERENCE_TOLERANCE = 1e-5  # Above the error of a finite-difference derivative of X.


class NullSpace(NamedTuple):
    """A basis with one vector for each aliased column, for the design [1, X - center]."""

    basis: FloatArray  # (1 + column_count, aliased_count)
    center: FloatArray
    aliased: IndexArray
    aliased_names: list[Hashable]

    def is_estimable(self, functions: FloatArray) -> BoolArray:
        """Test each vector on the last axis, which has the layout [intercept, *coef]."""
        centered = functions - functions[..., :1] * np.append(0, self.center)
        tolerance = _RELATIVE_TOLERANCE * np.abs(centered) + _ROUNDING_TOLERANCE * np.abs(functions)
        return np.all(np.abs(centered @ self.basis) <= tolerance @ np.abs(self.basis), axis=-1)

    def find_estimable_rows(self, X: FeatureMatrix) -> BoolArray:
        """Return whether the linear predictor of each row is estimable."""
        mask = np.ones(X.row_count, bool)
        if self.basis.size:
            for rows in iterate_row_chunks(X.row_count, X.column_count):
                block = X.get_dense_block(rows).astype(np.float64, copy=False)
                mask[rows] = self.is_estimable(np.insert(block, 0, 1, axis=1))
        return mask

    def is_change_estimable(self, dX: FloatArray, weights: FloatArray | None = None) -> bool:
        """Test the change in the linear predictor of every row, or its mean under `weights`."""
        violation, magnitude = dX @ self.basis[1:], np.abs(dX) @ np.abs(self.basis[1:])
        if weights is not None:
            violation, magnitude = (np.average(v, 0, weights)[None] for v in (violation, magnitude))
        return bool(np.all(np.abs(violation) <= _DIFFERENCE_TOLERANCE * magnitude.max(axis=0)))


def compute_null_space(training: TrainingData) -> NullSpace:
    """Regress each aliased column on the others, on a subset of rows with the rank of X."""
    dataset, spec, aliased = training.dataset, training.spec, training.aliased
    column_count, names = dataset.X.column_count, dataset.X.get_column_labels(aliased)
    basis = np.zeros((1 + column_count, len(aliased)))
    if len(aliased) == 0:
        return NullSpace(basis, np.zeros(column_count), aliased, names)
    X, active_mask = dataset.get_spanning_rows()
    columns = np.arange(column_count)
    rows = compute_column_rank(X, columns, spec.intercept, active_mask).spanning_rows
    standardized = estimate_standardized_design(X, columns, spec.intercept, rows)
    design = standardized.get_rows(rows)[0]
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    design = design / norms

    independent = np.setdiff1d(np.arange(1 - spec.intercept, 1 + column_count), aliased + 1)
    predictors, targets = design[:, independent], design[:, aliased + 1]
    Q, R = np.linalg.qr(predictors)
    coefficients = np.linalg.solve(R, Q.T @ targets)
    # A coefficient within its rounding error of 0 would make an unrelated column inestimable.
    residual_norms = np.linalg.norm(targets - predictors @ coefficients, axis=0)
    error_norms = residual_norms + _EPSILON * np.abs(coefficients).sum(axis=0)
    error_bounds = 100 * np.outer(np.linalg.norm(np.linalg.inv(R), axis=1), error_norms)
    basis[independent] = np.where(np.abs(coefficients) > error_bounds, -coefficients, 0)
    basis[aliased + 1] = np.eye(len(aliased))
    basis /= (norms * np.append(1, standardized.scale))[:, None]
    return NullSpace(basis, standardized.center, aliased, names)


def warn_not_estimable(noun: str, items: Sequence[Any], null_space: NullSpace) -> None:
    columns = format_items("column", null_space.aliased_names)
    warn(
        AliasingWarning(
            f"The result is NaN for {format_items(noun, items)}, which the data do not identify: "
            f"it depends on the choice of the aliased {columns}. Drop dependent columns, or merge "
            "the levels of an empty cell."
        )
    )


def build_omission_contrasts(null_space: NullSpace, columns: IndexArray) -> FloatArray:
    """Return independent contrasts of coef that are 0 exactly in the model without `columns`.

    An aliased column that remains in the model can replace a combination of the omitted ones.
    """
    estimated = np.setdiff1d(columns, null_space.aliased)
    replacements = null_space.basis[estimated + 1][:, ~np.isin(null_space.aliased, columns)]
    contrasts = np.eye(len(estimated))
    if replacements.any():
        replacements = replacements[:, replacements.any(axis=0)]
        # Equilibrate, so that the rank does not depend on the units of the columns.
        replacements = replacements / np.abs(replacements).max(axis=0)
        row_norms = np.linalg.norm(replacements, axis=1)
        row_norms[row_norms == 0] = 1
        left_vectors, singular_values, _ = np.linalg.svd(replacements / row_norms[:, None])
        rank = np.count_nonzero(singular_values > _RELATIVE_TOLERANCE * singular_values[0])
        contrasts = left_vectors[:, rank:].T / row_norms
    matrix = np.zeros((len(contrasts), len(null_space.center)))
    matrix[:, estimated] = contrasts
    return matrix
