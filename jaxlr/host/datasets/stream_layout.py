"""The choice of a stream's block format, and the storage of its sample on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.matrices.stream import BlockFormat, DenseFormat, SparseFormat
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.block_packing import BlockPacker, DensePacker, SparsePacker
from jaxlr.host.datasets.in_memory import replace_features
from jaxlr.host.datasets.storage_statistics import StorageStatistics, to_canonical_csr
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.shape_buckets import round_up_to_power_of_2
from jaxlr.host.validation.features import FeatureMatrix

_BLOCK_ELEMENT_COUNT = 2**19
_MIN_BLOCK_SIZE = 256
_MAX_BLOCK_ELEMENT_COUNT = _MIN_BLOCK_SIZE * MAX_HESSIAN_SIZE
_BLOCK_ENTRY_COUNT = 2**17
_MIN_ENTRY_CAPACITY = 2**13
_MAX_SPARSE_GRAM_DENSITY = 1 / 16


class StreamLayout(NamedTuple):
    block_format: BlockFormat
    create_packer: Callable[[], BlockPacker]
    device_sample: DeviceDataset


def build_stream_layout(
    sample: Dataset, storage: StorageStatistics, spec: ModelSpec
) -> StreamLayout:
    """Call with 64-bit types enabled."""
    is_sparse = storage.is_sparse and spec.column_count > 0
    build_layout = _build_sparse_layout if is_sparse else _build_dense_layout
    return build_layout(sample, storage, spec)


def _build_dense_layout(
    sample: Dataset, storage: StorageStatistics, spec: ModelSpec
) -> StreamLayout:
    min_size = min(_MIN_BLOCK_SIZE, _MAX_BLOCK_ELEMENT_COUNT // max(spec.column_count, 1) or 1)
    block_size = _choose_block_size(spec.column_count, min_size, storage, spec)
    block_format = DenseFormat(
        block_size, spec.column_count, _get_offset_shape(sample), storage.is_row_major
    )
    device_sample = sample.to_device(spec, preserves_columns=True)
    return StreamLayout(block_format, partial(DensePacker, block_format), device_sample)


def _build_sparse_layout(
    sample: Dataset, storage: StorageStatistics, spec: ModelSpec
) -> StreamLayout:
    """Sizes are powers of 2, so that sources with similar nonzero counts share a program."""
    # A block adds to every coefficient's sum, so it should have an entry for each column.
    capacity = min(max(_BLOCK_ENTRY_COUNT, spec.column_count), storage.entry_count)
    capacity = round_up_to_power_of_2(max(capacity, storage.max_row_length, _MIN_ENTRY_CAPACITY))
    mean_row_length = storage.entry_count / storage.row_count
    block_size = round_up_to_power_of_2(int(capacity / max(mean_row_length, 1)))
    block_size = min(block_size, _choose_block_size(0, _MIN_BLOCK_SIZE, storage, spec))
    has_low_density = mean_row_length <= _MAX_SPARSE_GRAM_DENSITY * spec.column_count
    block_format = SparseFormat(
        block_size, spec.column_count, _get_offset_shape(sample), capacity, has_low_density
    )

    # A column that has no zero in the sample can have one elsewhere, and then cannot be centered.
    matrix, center = to_canonical_csr(sample.X.values).copy(), np.zeros(spec.column_count)
    if spec.intercept and len(columns := storage.find_full_columns()):
        center[columns] = np.quantile(matrix[:, columns].toarray(), 0.5, axis=0, method="lower")
        matrix.data -= center[matrix.indices]
    centered_sample = replace_features(sample, FeatureMatrix(matrix, None))
    device_sample = centered_sample.to_device(spec, preserves_columns=True)
    device_matrix: Any = device_sample.X
    device_sample = device_sample._replace(X=replace(device_matrix, center=center))
    return StreamLayout(block_format, partial(SparsePacker, block_format, center), device_sample)


def _choose_block_size(
    dense_column_count: int, min_size: int, storage: StorageStatistics, spec: ModelSpec
) -> int:
    row_size = dense_column_count + 4 * max(spec.family.predictor_count, spec.family.predictor_size)
    block_size = max(_BLOCK_ELEMENT_COUNT // row_size, min_size)
    return min(block_size, 2 ** storage.row_count.bit_length())


def _get_offset_shape(sample: Dataset) -> tuple[int, ...] | None:
    return None if sample.offset is None else sample.offset.shape[1:]
