"""The conversion of a scipy.sparse matrix to a `SparseMatrix`, in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxlr.core.arrays import allocate_aligned_zeros, compute_median_magnitude
from jaxlr.core.matrices.chunked_csr import ChunkedCSR
from jaxlr.core.matrices.sparse import SparseMatrix

# The preconditioner's dense block takes time cubic in its column count, and should cost about as
# much as a few products with X. Each pair is a bound on X's stored elements, and that count.
_FREQUENT_COLUMN_COUNTS = ((400_000, 63), (1_200_000, 127), (np.inf, 255))
_CHUNK_LENGTHS = (1, 2, 4, 6, 8, 12, 16)
_CHUNK_OVERHEAD = 5  # The cost of adding a chunk's sum to its row's, in entries.
_SAMPLED_ROW_COUNT = 2000  # The chunk length is chosen from about this many rows.
_SAMPLED_FRACTIONS = (0.09, 0.31, 0.5, 0.67, 0.93)  # Relative positions in a column's entries.


def is_sparse(X: Any) -> bool:
    """Return whether X is a scipy.sparse array or matrix, without importing SciPy."""
    return hasattr(type(X), "tocsr")


def pack_sparse_matrix(
    X: Any, dtype: DTypeLike, centers_columns: bool, round_up: Callable[[int], int] = int
) -> SparseMatrix:
    """Convert a scipy.sparse X.

    Args:
        centers_columns: Whether to center the columns that have no zeros.
        round_up: The map from a count of rows or of chunks to its padded count.
    """
    row_count, column_count = X.shape
    csr = X.tocsr()
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    csc = csr.tocsc()
    entry_counts = np.diff(csc.indptr)
    sample = _sample_column_entries(csc, entry_counts)
    center = np.where((entry_counts == row_count) & centers_columns, sample[len(sample) // 2], 0)
    scale = compute_median_magnitude(sample - center)

    csr_values, csc_values = csr.data, csc.data
    if center.any():
        csr_values, csc_values = center.take(csr.indices), np.repeat(center, entry_counts)
        np.subtract(csr.data, csr_values, out=csr_values)
        np.subtract(csc.data, csc_values, out=csc_values)
    matrix = _pack_chunks(csr, csr_values, round_up(row_count), dtype, round_up)
    columns_by_frequency = np.argsort(-entry_counts, kind="stable")
    frequent_count = next(n for limit, n in _FREQUENT_COLUMN_COUNTS if matrix.values.size < limit)
    return SparseMatrix(
        matrix=matrix,
        transpose=_pack_chunks(csc, csc_values, column_count, dtype, round_up),
        center=center.astype(dtype),
        scale=np.where(scale > 0, scale, 1).astype(dtype),
        columns_by_frequency=columns_by_frequency.astype(np.int32),
        frequent_count=frequent_count,
        has_short_rows=bool(np.all(np.diff(matrix.chunk_indptr[: row_count + 1]) == 1)),
    )


def _sample_column_entries(csc: Any, entry_counts: NDArray[Any]) -> NDArray[np.float64]:
    """Return a sorted sample of each column's entries, with shape (sample size, columns)."""
    fractions = np.array(_SAMPLED_FRACTIONS)[:, None]
    sample = np.zeros((len(fractions), len(entry_counts)))
    nonempty = np.flatnonzero(entry_counts)
    offsets = (fractions * entry_counts[nonempty]).astype(int)
    sample[:, nonempty] = csc.data[csc.indptr[nonempty] + offsets]
    return np.sort(sample, axis=0)


def _choose_chunk_length(entry_counts: NDArray[np.int64]) -> int:
    """Return the length with the cheapest product, or one up to twice that if it holds any row."""
    sample = entry_counts[:: len(entry_counts) // _SAMPLED_ROW_COUNT + 1]
    max_count = entry_counts.max()
    length = min(_CHUNK_LENGTHS, key=lambda k: (k + _CHUNK_OVERHEAD) * np.sum(-(-sample // k)))
    if max_count <= min(2 * length, _CHUNK_LENGTHS[-1]):
        return next(k for k in _CHUNK_LENGTHS if k >= max_count)
    return length


def _pack_chunks(
    compressed: Any,
    entries: NDArray[Any],
    padded_row_count: int,
    dtype: DTypeLike,
    round_up: Callable[[int], int],
) -> ChunkedCSR:
    """Convert a CSR matrix, or a CSC matrix to its transpose, with `entries` as its data."""
    entry_counts = np.diff(compressed.indptr).astype(np.int64)
    row_count, chunk_length = len(entry_counts), _choose_chunk_length(entry_counts)
    chunk_counts = -(-entry_counts // chunk_length)
    if chunk_counts.max() <= 1:  # Then an empty row gets a chunk too, so that chunk i is row i.
        chunk_counts = np.ones_like(entry_counts)
    chunk_indptr = np.zeros(padded_row_count + 1, np.int32)
    np.cumsum(chunk_counts, out=chunk_indptr[1 : row_count + 1])
    chunk_count = chunk_indptr[row_count:] = chunk_indptr[row_count]
    padded_chunk_count = round_up(max(int(chunk_count), 1))

    segment_ids = allocate_aligned_zeros((padded_chunk_count,), np.int32)
    segment_ids[:chunk_count] = np.repeat(np.arange(row_count, dtype=np.int32), chunk_counts)
    segment_ids[chunk_count:] = padded_row_count - 1
    padding_counts = chunk_counts * chunk_length - entry_counts
    run_lengths = np.column_stack([entry_counts, padding_counts]).ravel()
    is_entry = np.repeat(np.tile([True, False], row_count), run_lengths)
    indices = allocate_aligned_zeros((padded_chunk_count, chunk_length), np.int32)
    values = allocate_aligned_zeros((padded_chunk_count, chunk_length), dtype)
    indices.ravel()[: len(is_entry)][is_entry] = compressed.indices
    values.ravel()[: len(is_entry)][is_entry] = entries
    return ChunkedCSR(indices, values, segment_ids, chunk_indptr)
