"""The sources of row blocks: memory, several devices, a stream and the subsample."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import slice_rows
from jaxlr.core.matrices import row_blocks
from jaxlr.core.matrices.base import BlockUsage, DesignMatrix
from jaxlr.core.matrices.blocks import DenseBlock, FusedBlock
from jaxlr.core.matrices.sparse_rows import SparseRowBlock
from jaxlr.core.matrices.stream import BlockStream, StreamedBlock
from jaxlr.core.objective import RowBlock
from jaxlr.core.problem import Problem

_MIN_ROUGH_ROWS_PER_PARAMETER = 10

type Accumulate[T] = Callable[[T, RowBlock], T]


class Combiner(Enum):
    """How the accumulators of disjoint sets of rows combine."""

    SUM = auto()
    MAX = auto()


@dataclass(frozen=True)
class BlockSource(ABC):
    """Rows of a problem, in the blocks that suit `usage`. Their weights sum to 1."""

    problem: Problem
    usage: BlockUsage

    @abstractmethod
    def reduce_blocks[T](self, accumulate: Accumulate[T], initial: T) -> T:
        """Make one pass, with `accumulator = accumulate(accumulator, block)`."""

    @property
    def is_fused(self) -> bool:
        """Whether all rows are one `FusedBlock`, which takes a single coefficient vector."""
        problem = self.problem
        return (
            problem.data.config.fuses_products
            and self.usage in (BlockUsage.MATVEC, BlockUsage.HESSIAN_MATVEC)
            and problem.costs.is_single_array
            and not problem.family.score_count
        )


class InMemorySource(BlockSource):
    def reduce_blocks[T](self, accumulate: Accumulate[T], initial: T) -> T:
        if rows := self._get_single_block():
            return accumulate(initial, rows)
        block_count = row_blocks.count_blocks(self.problem, self.block_size)
        return reduce_block_range(accumulate, initial, self.read_block, 0, block_count)

    @property
    def block_size(self) -> int:
        row_count = self.problem.data.X.min_row_count
        return row_blocks.choose_block_size(self.problem, row_count, self.usage)

    def read_block(self, index: Array) -> RowBlock:
        if self.usage.selects_sparse_blocks(self.problem.costs):
            return row_blocks.read_sparse_block(self.problem, index, self.block_size)
        return row_blocks.read_dense_block(self.problem, index, self.block_size)

    def _get_single_block(self) -> RowBlock | None:
        if self.is_fused:
            rows = row_blocks.read_all_rows(self.problem)
            return rows._replace(X=FusedBlock(rows.dense_X))
        if self.usage.selects_sparse_blocks(self.problem.costs):
            return None
        if self.usage is BlockUsage.MATVEC:
            return row_blocks.get_full_block(self.problem)
        return row_blocks.get_single_dense_block(self.problem)


@dataclass(frozen=True)
class ShardedSource(BlockSource):
    """Each device accumulates its own rows, and the devices communicate once at the end.

    Attributes:
        combiners: A `Combiner`, or a pytree of them that is a prefix of the accumulator.
    """

    combiners: Any

    def reduce_blocks[T](self, accumulate: Accumulate[T], initial: T) -> T:
        data, combiners = self.problem.data, jax.tree.broadcast(self.combiners, initial)

        def reduce_shard(is_first: Array, X: DesignMatrix, row_values: tuple[Any, ...]) -> T:
            def initialize(combiner: Combiner, value: Array) -> Array:
                # A sum must include its initial value only once.
                return jnp.where(is_first, value, 0) if combiner is Combiner.SUM else value

            y, weights, offset = row_values
            row_count = jnp.asarray(len(y), data.row_count.dtype)
            shard = data._replace(X=X, y=y, weights=weights, offset=offset, row_count=row_count)
            source = InMemorySource(replace(self.problem, data=shard), self.usage)
            return source.reduce_blocks(accumulate, jax.tree.map(initialize, combiners, initial))

        def combine(combiner: Combiner, values: Array) -> Array:
            return (jnp.sum if combiner is Combiner.SUM else jnp.max)(values, axis=0)

        row_values = (data.y, data.get_row_weights(), data.offset)
        return jax.tree.map(combine, combiners, data.X.map_shards(reduce_shard, row_values))


@dataclass(frozen=True)
class StreamedSource(BlockSource):
    """Blocks that the host reads during the pass."""

    stream: BlockStream

    def reduce_blocks[T](self, accumulate: Accumulate[T], initial: T) -> T:
        problem, total_weight = self.problem, self.problem.constants.total_weight

        center, inverse_scale, _ = problem.constants.standardization

        def accumulate_block(accumulator: T, block: StreamedBlock) -> T:
            data = problem.data._replace(y=block.y, weights=block.weights, offset=block.offset)
            rows = row_blocks.build_row_block(
                replace(problem, data=data),
                self.stream.block_format.read_matrix(block, center, inverse_scale),
                select_rows=lambda values: values,
                normalize_weights=lambda weights: weights / total_weight,
            )
            return SingleBlockSource(problem, self.usage, rows).reduce_blocks(
                accumulate, accumulator
            )

        return self.stream.reduce_blocks(accumulate_block, initial)


@dataclass(frozen=True)
class SingleBlockSource(BlockSource):
    """One block. If `usage` needs dense rows, a sparse block is read in dense tiles."""

    rows: RowBlock

    def reduce_blocks[T](self, accumulate: Accumulate[T], initial: T) -> T:
        X, usage, row_count = self.rows.X, self.usage, len(self.rows.weights)
        is_dense_gram = usage is BlockUsage.GRAM and not self.problem.costs.has_sparse_gram
        if not isinstance(X, SparseRowBlock) or not (usage is BlockUsage.DENSE or is_dense_gram):
            return accumulate(initial, self.rows)
        size = row_blocks.choose_block_size(self.problem, row_count)

        def read_tile(index: Array) -> RowBlock:
            positions = index * size + jnp.arange(size)
            indices = jnp.minimum(positions, row_count - 1)
            y, weights, offset = jax.tree.map(lambda leaf: leaf[indices], self.rows[1:])
            weights = jnp.where(positions < row_count, weights, 0)
            return RowBlock(DenseBlock(X.densify_rows(indices)), y, weights, offset)

        return reduce_block_range(accumulate, initial, read_tile, 0, math.ceil(row_count / size))


@dataclass(frozen=True)
class SubsampleSource(BlockSource):
    """The first `block_count` blocks of the subsample, in the dtype of the problem."""

    subsample: RowBlock
    block_size: int
    block_count: Array

    @classmethod
    def build(
        cls, problem: Problem, usage: BlockUsage, subsample: RowBlock, is_rough: Array | bool
    ) -> Self:
        """With `is_rough`, use only a prefix of the subsample that is also stratified."""
        row_count = len(subsample.weights)
        size = row_blocks.choose_block_size(problem, row_count, usage)
        rough_row_count = max(
            row_count // row_blocks.SUBSAMPLE_INTERLEAVE_FACTOR,
            _MIN_ROUGH_ROWS_PER_PARAMETER * problem.parameter_count,
        )
        count = row_count // size
        rough_count = min(math.ceil(rough_row_count / size), count)
        return cls(problem, usage, subsample, size, jnp.where(is_rough, rough_count, count))

    def reduce_blocks[T](self, accumulate: Accumulate[T], initial: T) -> T:
        if isinstance(self.subsample.X, SparseRowBlock):
            source = SingleBlockSource(self.problem, self.usage, self.subsample)
            return source.reduce_blocks(accumulate, initial)
        if self.is_fused:
            X = self.subsample.dense_X.astype(self.problem.data.y.dtype)
            return accumulate(initial, self.subsample._replace(X=FusedBlock(X)))
        return reduce_block_range(accumulate, initial, self.read_block, 0, self.block_count)

    def read_block(self, index: Array) -> RowBlock:
        size, dtype = self.block_size, self.problem.data.y.dtype
        rows = jax.tree.map(lambda leaf: slice_rows(leaf, index * size, size), self.subsample)
        scale = len(self.subsample.weights) / (self.block_count * size).astype(dtype)
        return rows._replace(X=DenseBlock(rows.dense_X.astype(dtype)), weights=rows.weights * scale)


def select_block_source(problem: Problem, usage: BlockUsage, combiners: Any) -> BlockSource:
    """Return the source of all rows of the problem."""
    if problem.data.stream is not None:
        return StreamedSource(problem, usage, problem.data.stream)
    if problem.data.X.shard_count > 1:
        return ShardedSource(problem, usage, combiners)
    return InMemorySource(problem, usage)


def reduce_block_range[T](
    accumulate: Accumulate[T],
    initial: T,
    read_block: Callable[[Array], RowBlock],
    start: Array | int,
    stop: Array | int,
) -> T:
    def accumulate_block(index: Array, accumulator: T) -> T:
        return accumulate(accumulator, read_block(index))

    return lax.fori_loop(start, stop, accumulate_block, initial)
