"""Finding the unpenalized columns of a dataset that depend on earlier ones."""

import numpy as np

from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.device_rank import is_clearly_full_rank
from jaxlr.host.validation.arrays import BoolArray, IndexArray
from jaxlr.host.validation.rank import compute_column_rank


def find_aliased_columns(dataset: Dataset, column_mask: BoolArray, intercept: bool) -> IndexArray:
    """Return the columns of `column_mask` that the intercept and earlier ones of them span."""
    X, active_mask = dataset.get_spanning_rows()
    if not column_mask.any() or is_clearly_full_rank(X, column_mask, intercept, active_mask):
        return np.empty(0, np.intp)
    return compute_column_rank(X, np.flatnonzero(column_mask), intercept, active_mask).aliased
