"""The weighted standard deviation of each column, for penalties on standardized coefficients."""

from typing import Any

import numpy as np

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.errors import format_items
from jaxlr.host.validation.arrays import FloatArray, iterate_row_chunks

_MIN_VARIANCE = 1e-290
_MAX_ROUNDING_SPREAD = 1e-15  # Relative to its values, a column that varies less is constant.


def compute_column_scales(dataset: Dataset) -> FloatArray:
    """Return sqrt(sum(w * (x - mean) ** 2) / sum(w)), or 1 for a constant column."""
    X, weights = dataset.X, dataset.row_weights / dataset.total_weight
    # After subtracting one of the rows, the variance of a constant column is exactly 0.
    origin = X.get_dense_block(weights.argmax(keepdims=True))[0].astype(np.float64)
    compute_variances = _compute_sparse_variances if is_sparse(X.values) else _compute_variances
    with np.errstate(all="ignore"):
        variances = compute_variances(dataset, weights, origin)
    is_underflow = (
        (variances < _MIN_VARIANCE) & (np.abs(origin) < _MIN_VARIANCE**0.5) & (origin != 0)
    )
    if len(columns := np.flatnonzero(~np.isfinite(variances) | is_underflow)):
        X.check_finite()
        labels = format_items("column", X.get_column_labels(columns))
        raise ValueError(
            f"standardize=True needs the variance of X's {labels}, which is outside the range of "
            "float64. Rescale by a power of 10."
        )
    scales = np.sqrt(variances)
    return np.where(scales > _MAX_ROUNDING_SPREAD * np.abs(origin), scales, 1)


def _compute_variances(dataset: Dataset, weights: FloatArray, origin: FloatArray) -> Any:
    X = dataset.X

    def sum_powers(center: FloatArray, power: int) -> Any:
        return sum(
            weights[rows] @ (X.get_dense_block(rows) - center) ** power
            for rows in iterate_row_chunks(X.row_count, X.column_count)
        )

    return sum_powers(origin + sum_powers(origin, 1), 2)


def _compute_sparse_variances(dataset: Dataset, weights: FloatArray, origin: FloatArray) -> Any:
    entries, column_count = dataset.X.values.tocoo(copy=True), dataset.X.column_count
    entries.sum_duplicates()
    columns, entry_weights = entries.col, weights[entries.row]
    is_full = np.bincount(columns, entry_weights > 0, column_count) == dataset.row_count
    zero_weights = np.where(is_full, 0, 1 - np.bincount(columns, entry_weights, column_count))

    def sum_powers(center: FloatArray, power: int) -> Any:
        terms = entry_weights * (entries.data - center[columns]) ** power
        return np.bincount(columns, terms, column_count) + zero_weights * (-center) ** power

    return sum_powers(origin + sum_powers(origin, 1), 2)
