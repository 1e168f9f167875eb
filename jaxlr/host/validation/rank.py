"""The rank test: which columns of X are linear combinations of earlier ones.

Columns that are independent on a subset of rows are independent on all rows. A dependence on the
subset is tested on all of X with one matrix-vector product, and rows that violate it are added to
the subset. The result is that of a QR factorization of X, at the cost of a small one.
"""

from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, iterate_row_chunks
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.standardized_design import (
    StandardizedDesign,
    estimate_standardized_design,
    sample_active_rows,
)

_RANK_TOLERANCE = 1e-11  # R's glm uses the same value, but on columns that are not centered.
_ROUNDING_TOLERANCE = 4 * np.finfo(float).eps


class ColumnRank(NamedTuple):
    aliased: IndexArray  # The columns that the intercept and earlier columns span.
    spanning_rows: IndexArray  # A subset of rows on which no other column is aliased.


def compute_column_rank(
    X: FeatureMatrix, columns: IndexArray, intercept: bool, active_mask: BoolArray | None
) -> ColumnRank:
    """Test `columns` for linear dependence on the rows of `active_mask`."""
    if len(columns) == 0:
        return ColumnRank(columns, columns)
    rows = sample_active_rows(X, active_mask, len(columns) * 5 // 4 + 40)
    previous_count = len(columns) + 1
    while True:
        design = estimate_standardized_design(X, columns, intercept, rows)
        dependent, null_vectors = _find_null_vectors(design, rows)
        if len(dependent) in (0, previous_count):
            return ColumnRank(columns[dependent], rows)
        previous_count = len(dependent)
        violating_rows = _sample_violating_rows(design, null_vectors, active_mask)
        if len(violating_rows) == 0:
            return ColumnRank(columns[dependent], rows)
        rows = np.union1d(rows, violating_rows)


def _find_null_vectors(
    design: StandardizedDesign, rows: IndexArray
) -> tuple[IndexArray, FloatArray]:
    """Return the columns that are dependent on `rows`, and a null vector for each."""
    values, row_scales = design.get_rows(rows)
    norms = norm(values, axis=0)
    # The rounding error of a column is relative to its values before centering.
    center_sizes = np.append(0, np.abs(design.center) / design.scale)
    uncentered_norms = norms + center_sizes * norm(1 / row_scales)
    nonzero_columns = np.flatnonzero(norms)
    R = np.asarray(np.linalg.qr(values[:, nonzero_columns], mode="r"))
    null_vectors, is_dependent = np.eye(len(norms)), norms == 0
    min_pivots = (1e-5 * norms + 1e-9 * uncentered_norms)[nonzero_columns]
    if not (len(R) == len(nonzero_columns) and np.all(np.abs(np.diagonal(R)) > min_pivots)):
        # The pivots after a dependent column are arbitrary, so apply Gram-Schmidt to R.
        basis = np.zeros((len(nonzero_columns), len(R)))
        basis_coefficients = np.zeros((len(nonzero_columns), len(norms)))  # In terms of columns.
        rank = 0
        for column, residual in zip(nonzero_columns, R.T, strict=True):
            for _ in range(2):  # Reorthogonalization removes the first pass's rounding error.
                projections = basis[:rank] @ residual
                residual = residual - projections @ basis[:rank]
                null_vectors[column] -= projections @ basis_coefficients[:rank]
            residual_norm = norm(residual)
            rounding_error = _ROUNDING_TOLERANCE * np.abs(null_vectors[column]) @ uncentered_norms
            is_dependent[column] = residual_norm <= _RANK_TOLERANCE * norms[column] + rounding_error
            if not is_dependent[column]:
                basis[rank] = residual / residual_norm
                basis_coefficients[rank] = null_vectors[column] / residual_norm
                rank += 1
    return np.flatnonzero(is_dependent[1:]), null_vectors[1:][is_dependent[1:]]


def _sample_violating_rows(
    design: StandardizedDesign, null_vectors: FloatArray, active_mask: BoolArray | None
) -> IndexArray:
    """Return a small, diverse subset of the rows that are not orthogonal to `null_vectors`."""
    # A column that is 0 on the current subset has no known scale, so its tolerance is 0.
    has_one_entry = np.count_nonzero(null_vectors, axis=1) == 1
    is_zero_column = has_one_entry & (null_vectors[:, 1:] @ design.center == 0)
    random_weights = np.random.default_rng(0).uniform(1, 2, len(null_vectors))
    random_weights /= np.abs(null_vectors).max(axis=1)
    samples = [np.empty(0, np.intp)]
    for mask, tolerance in ((is_zero_column, 0.0), (~is_zero_column, _RANK_TOLERANCE)):
        if mask.any():
            null_vector = random_weights[mask] @ null_vectors[mask]
            rows, residuals = _find_violating_rows(design, null_vector, tolerance, active_mask)
            # The rows of one level have equal residuals. Take quantiles of the distinct ones.
            distinct_rows = rows[np.unique(residuals.astype(np.float32), return_index=True)[1]]
            count = min(len(distinct_rows), 2 * len(null_vectors) + 8)
            indices = np.linspace(0, len(distinct_rows) - 1, count).astype(np.intp)
            samples.append(distinct_rows[indices])
    return np.concatenate(samples)


def _find_violating_rows(
    design: StandardizedDesign,
    null_vector: FloatArray,
    tolerance: float,
    active_mask: BoolArray | None,
) -> tuple[IndexArray, FloatArray]:
    """Return the rows whose product with `null_vector` exceeds `tolerance`, and those products."""
    coef = np.zeros(design.X.column_count)
    coef[design.columns] = null_vector[1:] / design.scale
    residuals = design.X.matvec(coef) + (null_vector[0] - design.center @ coef[design.columns])
    if not np.isfinite(residuals).all():
        design.X.check_finite()
    is_violating = np.abs(residuals) > tolerance * design.intercept
    rows = np.flatnonzero(is_violating if active_mask is None else is_violating & active_mask)
    if tolerance == 0 or len(rows) == 0:
        return rows, residuals[rows]
    chunks = iterate_row_chunks(len(rows), len(null_vector))
    row_scales = np.concatenate([design.get_rows(rows[chunk])[1] for chunk in chunks])
    residuals = residuals[rows] / row_scales
    is_violating = np.abs(residuals) > tolerance
    return rows[is_violating], residuals[is_violating]
