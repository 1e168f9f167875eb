"""A dataset in the form that compiled programs take."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.matrices.base import DesignMatrix
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.matrices.stream import BlockStream
from jaxlr.core.platform_config import CPU_CONFIG, PlatformConfig


class DeviceDataset(NamedTuple):
    """X and the values of its rows. The entries after the first `row_count` are padding.

    Attributes:
        y: For the multinomial family, class indices or rows of proportions.
        stream: The source of all rows, if the other fields hold only a sample of them.
    """

    X: DesignMatrix
    y: Array
    weights: Array | None
    offset: Array | None
    row_count: Array
    stream: BlockStream | None = None
    config: PlatformConfig = CPU_CONFIG

    def estimate_costs(self, predictor_size: int) -> StorageCosts:
        costs = self.X.estimate_costs(predictor_size)
        if self.stream is None:
            return costs
        return costs._replace(
            is_streamed=True,
            is_single_array=False,
            is_partitionable=False,
            has_sparse_gram=self.stream.block_format.has_sparse_gram,
        )

    def get_row_weights(self) -> Array:
        """Return a weight for every entry, which is 0 in the padding."""
        is_row = jnp.arange(len(self.y), dtype=self.row_count.dtype) < self.row_count
        ones = jnp.ones(len(self.y), self.y.dtype)
        return jnp.where(is_row, ones if self.weights is None else self.weights, 0)

    def get_total_weight(self, stored_weight: Array) -> Array:
        """Return the weight of all rows, given the sum of `get_row_weights`."""
        return stored_weight if self.stream is None else self.stream.total_weight
