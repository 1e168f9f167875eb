"""Shape buckets: the sizes to which data are padded, so that they share compiled programs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.arrays import allocate_aligned_zeros
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE

# Bucket sizes are this base times a power of a growth factor. No round number is near a boundary.
_BASE_ROW_COUNT = 1100
_COARSE_GROWTH = 2.0
_FINE_GROWTH = 1.2
_SPARSE_GROWTH_BY_COUNT = ((8800, _COARSE_GROWTH), (70_400, 2**0.5), (math.inf, _FINE_GROWTH))
_VIEW_GROWTH = 1.5  # The two views must overlap by more than `ZeroCopyMatrix.max_block_size`.
# Padding up to these sizes has a negligible cost.
_SMALL_ROW_THRESHOLD = 256
_SMALL_ELEMENT_THRESHOLD = 4096
# A fit of up to this many rows and coefficients is mostly overhead, so its buckets are coarse.
_COARSE_ROW_THRESHOLD, _COARSE_COEFFICIENT_THRESHOLD = _BASE_ROW_COUNT, 64
_MIN_COARSE_COEFFICIENT_COUNT = 16
_MIN_COLUMN_STEP = 8


def round_up_to_fine_bucket(count: int) -> int:
    return _round_up_to_bucket(count, _FINE_GROWTH)


def round_up_to_dense_bucket(row_count: int, column_count: int) -> int:
    """Return the padded row count of a small dense X, which is copied."""
    min_row_count = min(_SMALL_ROW_THRESHOLD, _SMALL_ELEMENT_THRESHOLD // max(column_count, 1))
    return _round_up_to_bucket(max(row_count, min_row_count), _COARSE_GROWTH)


def round_up_to_sparse_bucket(count: int) -> int:
    """Padding adds work to every pass, so only small counts have coarse buckets."""
    growth = next(growth for limit, growth in _SPARSE_GROWTH_BY_COUNT if count <= limit)
    return _round_up_to_bucket(max(count, _SMALL_ROW_THRESHOLD), growth)


def round_up_to_column_bucket(row_count: int, column_count: int, predictor_count: int) -> int:
    """Return the padded column count of an X that is copied.

    Padding never takes the coefficient count past a size limit, which would change the solver.
    """
    coefficient_count = column_count * predictor_count
    octave = round_up_to_power_of_2(column_count)
    if row_count <= _COARSE_ROW_THRESHOLD and coefficient_count <= _COARSE_COEFFICIENT_THRESHOLD:
        return max(octave, _MIN_COARSE_COEFFICIENT_COUNT // predictor_count)
    # Beyond a Hessian's size limit, a column of zeros costs only an entry in each vector.
    is_cheap = column_count <= _COARSE_COEFFICIENT_THRESHOLD or column_count > MAX_HESSIAN_SIZE
    step = max(octave // (4 if is_cheap else 8), _MIN_COLUMN_STEP // predictor_count, 1)
    limits = (MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE)
    maxima = [limit // predictor_count for limit in limits if coefficient_count <= limit]
    return min([math.ceil(column_count / step) * step, *maxima])


def get_view_bucket(row_count: int) -> tuple[int, int]:
    """Return the minimum and the maximum row count of the bucket of an X that is read in place."""
    max_row_count = _round_up_to_bucket(row_count, _VIEW_GROWTH)
    return int(max_row_count / _VIEW_GROWTH) - 1, max_row_count


def pad_rows(values: NDArray[Any], row_count: int) -> Any:
    return pad_to_shape(values, (row_count, *values.shape[1:]))


def pad_to_shape(values: NDArray[Any], shape: tuple[int, ...]) -> Any:
    """Return an aligned float64 copy, with zeros appended on each axis."""
    padded = allocate_aligned_zeros(shape, np.float64)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def _round_up_to_bucket(count: int, growth: float) -> int:
    exponent = math.ceil(math.log(count / _BASE_ROW_COUNT, growth))
    return max(math.ceil(_BASE_ROW_COUNT * growth**exponent), count)


def round_up_to_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
