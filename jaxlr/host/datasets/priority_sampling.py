"""A weighted sample from one pass over the rows, by priority sampling."""

import numpy as np

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.host.datasets.batch import Batch, concatenate_batches
from jaxlr.host.datasets.class_links import ClassLinks
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix

_MAX_ELEMENT_COUNT = 2**23
_MAX_ROW_COUNT = 130_000
_MAX_PENDING_BATCH_COUNT = 1000
_HALF_RELIABILITY_VARIANCE = 0.5
_ELEMENTS_PER_NONZERO = 4  # The device stores a row-major and a column-major copy, with indices.


class PrioritySampler:
    """Keeps the rows of highest priority, which is weight / uniform(0, 1]. The seed is fixed."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._batches: list[Batch] = []
        self._priorities, self._threshold = np.empty(0), 0.0
        self._element_count = 0
        self._class_links = ClassLinks()

    def add_batch(self, batch: Batch) -> None:
        self._class_links.add_batch(batch)
        priorities = batch.weights / (1 - self._generator.random(len(batch.weights)))
        rows, sizes = np.flatnonzero(priorities > self._threshold), _count_row_elements(batch)
        rows = rows[self._select_top_rows(priorities[rows], sizes[rows])]
        if len(rows):
            self._batches.append(batch.take_rows(rows))
            self._priorities = np.append(self._priorities, priorities[rows])
            self._element_count += int(sizes[rows].sum())
        load = max(len(self._priorities) / _MAX_ROW_COUNT, self._element_count / _MAX_ELEMENT_COUNT)
        if load > 1.5 or len(self._batches) > _MAX_PENDING_BATCH_COUNT:
            self._compact_batches()

    def build_sample(self) -> Batch:
        """Return the sample, weighted so that its sums are unbiased for those of all rows."""
        self._compact_batches()
        (batch,) = self._batches
        batch = batch._replace(weights=np.maximum(batch.weights, self._threshold))
        if self._threshold > 0 and self._class_links.batches:
            return concatenate_batches([batch, *self._class_links.batches])
        return batch

    def _compact_batches(self) -> None:
        batch = concatenate_batches(self._batches)
        self._batches.clear()
        sizes = _count_row_elements(batch)
        rows = self._select_top_rows(self._priorities, sizes)
        self._batches, self._priorities = [batch.take_rows(rows)], self._priorities[rows]
        self._element_count = int(sizes[rows].sum())

    def _select_top_rows(self, priorities: FloatArray, sizes: IndexArray) -> IndexArray:
        """Return the rows to keep, and raise the threshold to the top priority of the others."""
        if len(priorities) > _MAX_ROW_COUNT or sizes.sum() > _MAX_ELEMENT_COUNT:
            order = np.argsort(-priorities)
            count = int(np.searchsorted(np.cumsum(sizes[order]), _MAX_ELEMENT_COUNT, "right"))
            if (count := min(max(count, 1), _MAX_ROW_COUNT)) < len(order):
                self._threshold = max(self._threshold, priorities[order[count]])
        return np.flatnonzero(priorities > self._threshold)


def estimate_column_reliability(X: FeatureMatrix, sampled_fraction: float) -> FloatArray:
    """Return, from 0 to 1, how well a sample X determines the correlations of each column.

    The variance of their sampling error sums to about the mean row length divided by the column's
    nonzero count.
    """
    if is_sparse(X.values):
        counts = np.bincount(X.values.indices[X.values.data != 0], minlength=X.column_count)
    else:
        counts = np.count_nonzero(X.values, axis=0)
    variance = (1 - sampled_fraction) * counts.sum() / X.row_count / np.maximum(counts, 1)
    return 1 / (1 + (variance / _HALF_RELIABILITY_VARIANCE) ** 2)


def _count_row_elements(batch: Batch) -> IndexArray:
    """Return the memory of each row, in float64 elements."""
    X, offset = batch.X, batch.offset
    offset_size = offset.shape[1] if offset is not None and offset.ndim == 2 else 0
    if is_sparse(X.values):
        return _ELEMENTS_PER_NONZERO * np.diff(X.values.indptr).astype(np.intp) + offset_size
    return np.full(X.row_count, X.column_count + offset_size)
