"""Converting the rows of a fit to the arrays that the solver reads, on the device that runs it.

A small or sparse X is copied, and its rows and columns are padded to the top of its shape bucket.
On a CPU, a large X is read in place through two views whose length is the bottom of its bucket.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from jaxlr.core.matrices.base import MAX_COPIED_ELEMENT_COUNT, DesignMatrix
from jaxlr.core.matrices.dense import DenseMatrix
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.sharded import wrap_dense_matrix
from jaxlr.core.matrices.sparse_packing import is_sparse, pack_sparse_matrix
from jaxlr.core.matrices.zero_copy import MIN_VIEWED_BYTES, MIN_VIEWED_ROW_COUNT, view_matrix
from jaxlr.host.runtime import devices
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.device_selection import check_device_memory, select_device
from jaxlr.host.runtime.devices import (
    get_default_device,
    get_device_config,
    is_device_resident,
    is_sharded,
)
from jaxlr.host.runtime.shape_buckets import (
    get_view_bucket,
    pad_rows,
    pad_to_shape,
    round_up_to_column_bucket,
    round_up_to_dense_bucket,
    round_up_to_fine_bucket,
    round_up_to_sparse_bucket,
)
from jaxlr.host.runtime.thread_pool import map_in_threads

_CHUNK_BYTES = 2**25
_MIN_CHUNK_COUNT = 4


class RowValues(NamedTuple):
    """The arrays with an entry for each row, on the host or on an accelerator."""

    y: Any
    weights: Any = None
    offset: Any = None


class MatrixOptions(NamedTuple):
    """The properties of a fit on which the stored form of X depends.

    Attributes:
        centers_sparse: Whether to center the columns of a sparse X that have no zeros.
        pads_columns: Whether columns of zeros may be appended, up to a shape bucket.
        predictor_size: The number of values in one row's z.
    """

    centers_sparse: bool
    pads_columns: bool
    predictor_count: int
    predictor_size: int


class DeviceMatrix(NamedTuple):
    """X as the solver reads it. `device` can be a sharding."""

    matrix: DesignMatrix
    row_count: int
    padded_row_count: int
    device: Any


def select_matrix_device(X: Any, device: Any, theta_shape: tuple[int, ...]) -> Any:
    if isinstance(device, NamedSharding) or is_device_resident(X):
        return device
    return select_device(device, X.shape[0], X.size, theta_shape)


def build_device_matrix(X: Any, device: Any, options: MatrixOptions) -> DeviceMatrix:
    """Call with 64-bit types enabled."""
    row_count, column_count = X.shape
    if isinstance(device, NamedSharding):
        return build_sharded_matrix(X, device, row_count)
    X = np.empty(X.shape) if column_count == 0 else X
    if options.pads_columns:
        column_count = round_up_to_column_bucket(row_count, column_count, options.predictor_count)
    matrix: DesignMatrix
    if is_sparse(X):
        X = X.tocsr()
        X = type(X)((X.data, X.indices, X.indptr), shape=(row_count, column_count))
        matrix = pack_sparse_matrix(
            X, np.float64, options.centers_sparse, round_up_to_sparse_bucket
        )
        padded_row_count = round_up_to_sparse_bucket(row_count)
    elif is_device_resident(X):
        padded_row_count, matrix = row_count, DenseMatrix(X)
    elif MIN_VIEWED_ROW_COUNT <= row_count < X.shape[1] and X.size < MAX_COPIED_ELEMENT_COUNT:
        # Conjugate gradients then standardize X once for each step, not for each product.
        padded_row_count = round_up_to_fine_bucket(row_count)
        matrix = DenseMatrix(pad_to_shape(X, (padded_row_count, column_count)))
    elif X.size * 8 < MIN_VIEWED_BYTES or row_count < MIN_VIEWED_ROW_COUNT:
        padded_row_count = round_up_to_dense_bucket(row_count, column_count)
        matrix = DenseMatrix(pad_to_shape(X, (padded_row_count, column_count)))
    elif get_device_config(device).fuses_products or devices.is_accelerator(device):
        check_device_memory(X, options.predictor_size, device)
        padded_row_count, matrix = row_count, DenseMatrix(_transfer_in_chunks(X, device))
    else:
        min_row_count, padded_row_count = get_view_bucket(row_count)
        matrix = view_matrix(X, min_row_count)
    return DeviceMatrix(_put_on_device(matrix, device), row_count, padded_row_count, device)


def build_device_dataset(X: DeviceMatrix, row_values: RowValues) -> DeviceDataset:
    """Pad `row_values` to match X, and put them on its device. Call with 64-bit types enabled."""
    device, is_split = X.device, isinstance(X.device, NamedSharding)

    def convert_values(values: Any) -> Any:
        if values is None:
            return None
        if is_split:
            return _split_rows(values, device, X.padded_row_count)
        if X.padded_row_count > X.row_count or not devices.is_accelerator(device):
            return pad_rows(values, X.padded_row_count)
        values = jax.device_put(values, device)  # In its own dtype, which can be 8 times smaller.
        return values if values.dtype == np.float64 else _to_float64_program(values)

    arrays: Any = (*map(convert_values, row_values), np.int64(X.row_count))
    y, weights, offset, row_count = arrays if is_split else _put_on_device(arrays, device)
    config = get_device_config(_get_local_devices(device)[0] if is_split else device)
    return DeviceDataset(X.matrix, y, weights, offset, row_count, config=config)


def _put_on_device[T](values: T, device: Any) -> T:
    # A compiled function puts NumPy arguments on the default device, which on a CPU copies nothing.
    if not devices.is_accelerator(device) and device == get_default_device():
        return values
    return jax.device_put(values, device)


def _to_float64(values: Array) -> Array:
    return values.astype(np.float64)


_to_float64_program = CompiledFunction(_to_float64)


def build_sharded_matrix(X: Any, sharding: NamedSharding, max_row_count: int) -> DeviceMatrix:
    """Split this process's rows among its devices. No process has more than `max_row_count`."""
    shard_length = math.ceil(max_row_count / len(_get_local_devices(sharding)))
    padded_row_count = shard_length * sharding.num_devices
    is_in_place = is_sharded(X) and X.sharding == sharding
    matrix = wrap_dense_matrix(X if is_in_place else _split_rows(X, sharding, padded_row_count))
    return DeviceMatrix(matrix, len(X), padded_row_count, sharding)


def _get_local_devices(sharding: NamedSharding) -> list[Any]:
    return [each for each in sharding.mesh.devices.flat if each in sharding.addressable_devices]


def _split_rows(values: Any, sharding: NamedSharding, padded_row_count: int) -> Array:
    length = padded_row_count // sharding.num_devices
    # Only one padded shard is on the host at a time.
    shards = [
        jax.device_put(pad_rows(values[index * length : (index + 1) * length], length), device)
        for index, device in enumerate(_get_local_devices(sharding))
    ]
    shape = (padded_row_count, *values.shape[1:])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def _write_rows(matrix: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(matrix, rows, start, 0)


def _allocate_rows(template: Array, row_count: int) -> Array:
    return jnp.zeros_like(template, shape=(row_count, *template.shape[1:]))


_write_rows_program = CompiledFunction(_write_rows, donates_first_argument=True)
_allocate_rows_program = CompiledFunction(_allocate_rows, static_argnums=(1,))


def _transfer_in_chunks(X: NDArray[Any], device: Any) -> Array:
    """Copy X to an accelerator.

    One thread stages pageable memory at a fraction of the bus's rate, so several threads send
    chunks, while the device assembles those that have arrived.
    """
    chunk_length = max(_CHUNK_BYTES // X[0].nbytes, 1)
    if len(X) < _MIN_CHUNK_COUNT * chunk_length:
        return jax.device_put(X, device)

    def send_chunk(start: int) -> tuple[Array, Any]:
        start = min(start, len(X) - chunk_length)  # The last chunk overlaps the one before.
        with devices.enable_float64():
            chunk = jax.device_put(X[start : start + chunk_length], device)
            return chunk.block_until_ready(), np.int64(start)

    matrix = None
    for chunk, start in map_in_threads(send_chunk, range(0, len(X), chunk_length)):
        matrix = _allocate_rows_program(chunk, len(X)) if matrix is None else matrix
        matrix = _write_rows_program(matrix, chunk, start)
    assert matrix is not None
    return matrix
