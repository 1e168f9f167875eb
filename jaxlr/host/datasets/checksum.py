"""A sum over rows that detects whether two passes yielded different data."""

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.arrays import compute_median_magnitude
from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.host.datasets.batch import Batch
from jaxlr.host.datasets.storage_statistics import to_canonical_csr
from jaxlr.host.validation.arrays import FloatArray, IndexArray, iterate_row_chunks
from jaxlr.host.validation.features import FeatureMatrix


class Checksum(NamedTuple):
    """Up to rounding error, it is independent of the order of rows and of the batch boundaries."""

    row_count: int = 0
    total: float = 0.0
    magnitude: float = 0.0  # Of the terms of `total`, which determines its rounding error.

    def merge(self, other: Checksum) -> Checksum:
        row_count, total = self.row_count + other.row_count, self.total + other.total
        return Checksum(row_count, total, self.magnitude + other.magnitude)

    def matches(self, other: Checksum) -> bool:
        is_close = abs(self.total - other.total) <= 1e-14 * self.magnitude
        return self.row_count == other.row_count and is_close


class RowHasher(NamedTuple):
    """Maps each row [*x, y, weight] to one number by a random projection, and adds its offset.

    Attributes:
        max_projection: A row with a larger projection is hashed bit by bit, which is slower, as
            one of its values would absorb the others in rounding.
    """

    factors: FloatArray
    max_projection: float = 1000.0

    @property
    def column_count(self) -> int:
        return len(self.factors) - 2

    def compute_checksum(self, batch: Batch) -> Checksum:
        X, y = batch.X, _convert_labels(batch)
        # In chunks, since BLAS would start threads that compete with the reader and the solver.
        chunks = iterate_row_chunks(X.row_count, X.column_count)
        blocks = [X.values] if is_sparse(X.values) else [X.values[rows] for rows in chunks]
        products = [FeatureMatrix(block, None).matvec(self.factors[:-2]) for block in blocks]
        hashes = np.concatenate(products)
        with np.errstate(all="ignore"):
            hashes += self.factors[-2] * y + self.factors[-1] * batch.weights
        large_rows = np.flatnonzero(~(np.abs(hashes) < self.max_projection))
        if not np.isfinite(hashes[large_rows]).all():
            X.check_finite()
        if len(large_rows):
            hashes[large_rows] = _hash_bits(batch, y, large_rows)
        if batch.offset is not None:
            hashes += self._hash_offset(batch.offset)
        magnitude = np.abs(hashes).sum() + len(y) * len(self.factors) ** 0.5
        # A linear function of the hashes would not detect a permutation of y.
        return Checksum(len(y), float(np.square(hashes - np.rint(hashes)).sum()), float(magnitude))

    def _hash_offset(self, offset: FloatArray) -> FloatArray:
        """An offset has the scale of 1 or of y. arcsinh bounds a large one, and a mask of -inf."""
        with np.errstate(over="ignore"):
            scaled = offset.reshape(len(offset), -1) * max(self.factors[-2], 1)
        factors = np.random.default_rng(1).uniform(0.5, 1, scaled.shape[1])
        return (np.arcsinh(scaled.clip(-1e300, 1e300)) * factors).sum(axis=1)


def build_row_hasher(batch: Batch) -> RowHasher:
    """Scale the projection to the first rows of `batch`."""
    rows = np.arange(min(batch.X.row_count, 64))
    X, columns = batch.X.take_rows(rows), np.arange(batch.X.column_count)
    columns = np.unique(X.values.indices) if is_sparse(X.values) else columns
    values = [X.get_dense_block(rows, columns), _convert_labels(batch)[rows], batch.weights[rows]]
    scales = np.zeros(X.column_count + 2)
    scales[np.append(columns, [-2, -1])] = compute_median_magnitude(np.column_stack(values))
    scales = np.where((scales > 1e-300) & (scales < np.inf), scales, 1)
    return RowHasher(np.random.default_rng(0).uniform(0.5, 1, len(scales)) / scales)


def _convert_labels(batch: Batch) -> FloatArray:
    labels = batch.labels
    if labels.dtype.kind not in "biuf":
        labels = np.array([zlib.crc32(str(label).encode()) / 2**32 for label in labels])
    return labels.astype(np.float64)[batch.codes]


def _hash_bits(batch: Batch, y: FloatArray, rows: IndexArray) -> FloatArray:
    """Return, for each of `rows`, a number from 0 to 1 that depends on all its bits.

    A zero contributes nothing, so a dense and a sparse X have the same hashes.
    """
    X, multipliers = batch.X, _draw_multipliers(batch.X.column_count + 2)
    sums = _mix_bits(np.column_stack([y[rows], batch.weights[rows]])) @ multipliers[-2:]
    if is_sparse(X.values):
        matrix = to_canonical_csr(X.values[rows])
        terms = _mix_bits(matrix.data) * multipliers[matrix.indices]
        sums += np.diff(np.cumulative_sum(terms, include_initial=True)[matrix.indptr])
    else:
        for chunk in iterate_row_chunks(len(rows), X.column_count):
            sums[chunk] += _mix_bits(X.get_dense_block(rows[chunk])) @ multipliers[:-2]
    return sums / 2.0**64


@lru_cache(maxsize=1)
def _draw_multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | 1


def _mix_bits(values: NDArray[Any]) -> NDArray[Any]:
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # Adding zero converts -0 to 0.
    return bits ^ bits >> 32
