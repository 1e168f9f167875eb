"""How the batches store X, which determines the format of a stream."""

from typing import Any

import numpy as np
lazy import scipy.sparse

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.host.validation.features import FeatureMatrix


class StorageStatistics:
    """Counts over all rows, including those of weight 0.

    Attributes:
        is_sparse: Whether any batch is sparse.
        is_row_major: Whether no batch is in Fortran order.
        entry_counts: The nonzero count of each column, in the sparse batches.
    """

    def __init__(self, column_count: int) -> None:
        self.is_sparse, self.is_row_major = False, True
        self.row_count = self.max_row_length = self._dense_row_count = 0
        self.entry_counts = np.zeros(column_count, np.int64)
        self._has_dense_zero = np.zeros(column_count, bool)

    def add_matrix(self, X: FeatureMatrix) -> None:
        self.row_count += X.row_count
        if is_sparse(X.values):
            matrix, self.is_sparse = to_canonical_csr(X.values), True
            np.add.at(self.entry_counts, matrix.indices, 1)
            self.max_row_length = max(self.max_row_length, int(np.diff(matrix.indptr).max()))
            return
        self.is_row_major &= not X.values.flags.fnc
        self._dense_row_count += X.row_count
        self.max_row_length = X.column_count
        if not self._has_dense_zero.all():
            self._has_dense_zero |= ~X.values.all(axis=0)

    @property
    def entry_count(self) -> int:
        """A dense batch counts with its zeros."""
        return int(self.entry_counts.sum()) + self._dense_row_count * len(self.entry_counts)

    def find_full_columns(self) -> Any:
        """Return the indices of the columns that have no zero."""
        is_full = self.entry_counts + self._dense_row_count == self.row_count
        return np.flatnonzero(is_full & ~self._has_dense_zero)


def to_canonical_csr(values: Any) -> Any:
    """Return a CSR matrix with no duplicate entry and no stored zero. `values` is not changed."""
    if not is_sparse(values):
        return scipy.sparse.csr_array(values.astype(np.float64, copy=False))
    if values.has_canonical_format and values.data.all():
        return values
    values = values.astype(np.float64)
    values.sum_duplicates()
    values.eliminate_zeros()
    return values
