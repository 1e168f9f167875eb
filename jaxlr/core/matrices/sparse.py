"""A sparse X, stored by row and by column, so that the products with X and X' are both gathers."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import DeviceInput, make_static_field, slice_rows
from jaxlr.core.matrices.base import BlockUsage, DesignMatrix, ShortRows
from jaxlr.core.matrices.chunked_csr import ChunkedCSR
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.matrices.sparse_blocks import EllpackBlock, ScaledSparseOperator
from jaxlr.core.matrices.sparse_rows import SparseRowBlock, build_sparse_row_block
from jaxlr.core.platform_config import PlatformConfig
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix(DesignMatrix):
    """X - center. As the stored entries are centered already, methods only scale them.

    Attributes:
        center: It is 0 for every column that has a zero, so that X stays sparse.
        scale: The magnitude of a typical entry of each column.
        columns_by_frequency: Every column, by decreasing count of entries.
        frequent_count: The number of those columns that `get_frequent_columns` returns.
        has_short_rows: Whether each row is exactly one chunk.
    """

    matrix: ChunkedCSR
    transpose: ChunkedCSR
    center: DeviceInput
    scale: DeviceInput
    columns_by_frequency: DeviceInput
    frequent_count: int = make_static_field()
    has_short_rows: bool = make_static_field()

    @property
    def column_count(self) -> int:
        return self.transpose.row_count

    @property
    def min_row_count(self) -> int:
        return self.matrix.row_count

    def take_rows(self, indices: Array) -> Array:
        return self.matrix.densify_rows(indices, self.column_count)

    def to_block(self, center: Array, inverse_scale: Array) -> ScaledSparseOperator:
        return ScaledSparseOperator(self.matrix, self.transpose, inverse_scale, False)

    def estimate_costs(self, predictor_size: int) -> StorageCosts:
        has_room_for_hessian = self.column_count <= MAX_AUTO_HESSIAN_SIZE
        uses_ellpack = self.has_short_rows and has_room_for_hessian and not predictor_size
        return StorageCosts(
            self.min_row_count,
            self.column_count,
            self.matrix.values.size,
            is_sparse=True,
            has_sparse_gram=uses_ellpack,
            is_partitionable=uses_ellpack,
        )

    def choose_block_size(
        self, row_count: int, predictor_size: int, config: PlatformConfig, usage: BlockUsage
    ) -> int:
        if usage.selects_sparse_blocks(self.estimate_costs(predictor_size)):
            return min(config.sparse_block_row_count, row_count)
        return super().choose_block_size(row_count, predictor_size, config, usage)

    def standardize_rows(self, rows: Array, center: Array, inverse_scale: Array) -> Array:
        return rows * inverse_scale[None]

    def get_column_statistics(self) -> tuple[Array, Array]:
        return self.center, self.scale

    def get_operator(self, center: Array, inverse_scale: Array) -> ScaledSparseOperator:
        return ScaledSparseOperator(self.matrix, self.transpose, inverse_scale, True)

    def get_sparse_block(
        self, start: Array, size: int, center: Array, inverse_scale: Array
    ) -> EllpackBlock:
        indices = slice_rows(self.matrix.indices, start, size)
        return EllpackBlock(indices, slice_rows(self.matrix.values, start, size), inverse_scale)

    def get_sparse_rows(self, inverse_scale: Array) -> SparseRowBlock:
        return build_sparse_row_block(self.matrix, inverse_scale)

    def get_frequent_columns(self) -> Array:
        return self.columns_by_frequency[: self.frequent_count]

    def get_short_rows(self) -> ShortRows | None:
        if not self.has_short_rows:
            return None
        return ShortRows(self.matrix.indices, self.matrix.values, self.columns_by_frequency)

    def take_frequent_columns(self, indices: Array) -> Array:
        count = len(columns := self.get_frequent_columns())
        column_map = jnp.full(self.column_count, count, jnp.int32)
        column_map = column_map.at[columns].set(jnp.arange(count, dtype=jnp.int32))
        return self.matrix.densify_rows(indices, count, column_map)
