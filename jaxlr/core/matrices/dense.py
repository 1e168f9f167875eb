"""X as one two-dimensional array."""

from dataclasses import dataclass

import jax
from jax import Array

from jaxlr.core.arrays import gather_rows
from jaxlr.core.matrices.base import DesignMatrix
from jaxlr.core.matrices.blocks import DenseBlock
from jaxlr.core.matrices.costs import StorageCosts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseMatrix(DesignMatrix):
    values: Array

    @property
    def column_count(self) -> int:
        return self.values.shape[1]

    @property
    def min_row_count(self) -> int:
        return self.values.shape[0]

    def get_block(self, start: Array, size: int) -> Array:
        return self.slice_row_values(self.values, start, size)

    def take_rows(self, indices: Array) -> Array:
        return gather_rows(self.values, indices)

    def to_block(self, center: Array, inverse_scale: Array) -> DenseBlock:
        return DenseBlock(self.standardize_rows(self.values, center, inverse_scale))

    def estimate_costs(self, predictor_size: int) -> StorageCosts:
        row_count, column_count = self.values.shape
        return StorageCosts(row_count, column_count, row_count * column_count, is_single_array=True)
