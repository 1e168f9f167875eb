"""A dense X whose rows are split evenly among devices."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxlr.core.arrays import make_static_field
from jaxlr.core.matrices.base import DesignMatrix
from jaxlr.core.matrices.dense import DenseMatrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedMatrix(DenseMatrix):
    """Each device holds consecutive rows. A block takes an equal number of rows from each."""

    mesh: AbstractMesh = make_static_field()

    @property
    def shard_count(self) -> int:
        return self.mesh.size

    def get_row_indices(self, start: Array, size: int) -> tuple[Array, Array]:
        shard_count, positions = self.shard_count, super().get_row_indices(start, size)[1]
        shard_indices, local_indices = jnp.divmod(positions - start, size // shard_count)
        local_indices += start // shard_count
        indices = shard_indices * (self.min_row_count // shard_count) + local_indices
        return indices, local_indices * shard_count

    def slice_row_values(self, values: Array, start: Array, size: int) -> Array:
        shard_count = self.shard_count
        slices = lax.dynamic_slice_in_dim(
            self._split_rows(values), start // shard_count, size // shard_count, axis=1
        )
        return self._shard_rows(slices.reshape(size, *values.shape[1:]))

    def compute_cumulative_sum(self, values: Array) -> Array:
        # XLA's cumulative sum across devices takes time that is quadratic in the row count.
        local_sums = jnp.cumsum(self._split_rows(values), axis=1)
        totals = self.replicate(local_sums[:, -1])
        return (local_sums + (jnp.cumsum(totals) - totals)[:, None]).ravel()

    def map_shards[V, T](self, function: Callable[[Array, DesignMatrix, V], T], values: V) -> T:
        shards = jax.tree.map(
            lambda leaf: self._shard_rows(self._split_rows(leaf)),
            (DenseMatrix(self.values), values),
        )
        is_first_shard = self._shard_rows(jnp.arange(self.shard_count) == 0)
        return jax.tree.map(self._shard_rows, jax.vmap(function)(is_first_shard, *shards))

    def replicate[T](self, values: T) -> T:
        return lax.with_sharding_constraint(values, NamedSharding(self.mesh, PartitionSpec()))

    def _shard_rows(self, values: Array) -> Array:
        """Shard the first axis. Without the constraint, XLA may gather the rows on one device."""
        sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        return lax.with_sharding_constraint(values, sharding)

    def _split_rows(self, values: Array) -> Array:
        """Reshape (rows, ...) to (shards, rows of a shard, ...)."""
        return self._shard_rows(values).reshape(self.shard_count, -1, *values.shape[1:])


def wrap_dense_matrix(X: Array) -> DenseMatrix:
    """Return the storage of an array, which is sharded if its mesh divides its rows evenly."""
    mesh = jax.typeof(X).sharding.mesh
    return ShardedMatrix(X, mesh) if mesh.size > 1 and len(X) % mesh.size == 0 else DenseMatrix(X)
