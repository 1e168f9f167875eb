"""Passes over a problem's rows, one block at a time. They add no penalty."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.matrices.base import BlockUsage
from jaxlr.core.matrices.block_sources import (
    Accumulate,
    Combiner,
    InMemorySource,
    SubsampleSource,
    reduce_block_range,
    select_block_source,
)
from jaxlr.core.matrices.blocks import DenseBlock
from jaxlr.core.matrices.row_blocks import count_blocks, get_first_row_index, read_dense_block
from jaxlr.core.objective import RowBlock
from jaxlr.core.problem import Problem


def reduce_blocks[T](
    problem: Problem,
    accumulate: Accumulate[T],
    initial: T,
    sampled: Array | bool = False,
    *,
    is_partial: Array | bool = False,
    usage: BlockUsage = BlockUsage.DENSE,
    combiners: Any = Combiner.SUM,
) -> T:
    """Make one pass, with `accumulator = accumulate(accumulator, block)`.

    Args:
        sampled: Whether to read the subsample, if there is one, instead of all rows.
        is_partial: Whether to read only about a quarter of the subsample.
        usage: What `accumulate` does with the X of a block.
        combiners: How the accumulators of different devices combine: a `Combiner`, or a pytree of
            them that is a prefix of `initial`.
    """
    all_rows = select_block_source(problem, usage, combiners)
    if problem.constants.subsample is None or sampled is False:
        return all_rows.reduce_blocks(accumulate, initial)
    subsample = SubsampleSource.build(problem, usage, problem.constants.subsample, is_partial)
    if _can_share_loop(problem, usage):
        return _reduce_in_shared_loop(subsample, sampled, accumulate, initial)
    return lax.cond(
        sampled,
        lambda: subsample.reduce_blocks(accumulate, initial),
        lambda: all_rows.reduce_blocks(accumulate, initial),
    )


def reduce_partition[T](
    problem: Problem,
    accumulate: Accumulate[T],
    initial: T,
    partition_index: Array,
    partition_count: Array,
) -> T:
    """Reduce one of `partition_count` equal ranges of rows, in blocks that suit a single core."""
    source = InMemorySource(problem, BlockUsage.MATVEC)
    start, stop = (
        index * count_blocks(problem, source.block_size) // partition_count
        for index in (partition_index, partition_index + 1)
    )
    return reduce_block_range(accumulate, initial, source.read_block, start, stop)


def reduce_indexed_blocks[T](
    problem: Problem, accumulate: Callable[[T, RowBlock, Array], T], initial: T
) -> T:
    """Reduce all stored rows, with `accumulate(accumulator, dense block, indices of its rows)`.

    The block size allows for a square matrix over the entries of each row's z.
    """
    X, matrix_size = problem.data.X, problem.family.predictor_size**2
    size = X.choose_block_size(X.min_row_count, matrix_size, problem.data.config, BlockUsage.DENSE)

    def accumulate_block(index: Array, accumulator: T) -> T:
        row_indices = X.get_row_indices(get_first_row_index(problem, index, size), size)[0]
        return accumulate(accumulator, read_dense_block(problem, index, size), row_indices)

    return lax.fori_loop(0, count_blocks(problem, size), accumulate_block, initial)


def _can_share_loop(problem: Problem, usage: BlockUsage) -> bool:
    """Return whether a pass over all rows is a loop over dense blocks, as for the subsample."""
    data, costs = problem.data, problem.costs
    skips_zeros = usage.selects_sparse_blocks(costs) or (
        costs.is_sparse and usage is BlockUsage.MATVEC
    )
    is_one_loop = data.X.shard_count == 1 and not (costs.is_streamed or data.config.fuses_products)
    return is_one_loop and not skips_zeros


def _reduce_in_shared_loop[T](
    subsample: SubsampleSource, sampled: Array | bool, accumulate: Accumulate[T], initial: T
) -> T:
    """Read the subsample or all rows in one loop, so that `accumulate` is compiled once."""
    problem, size = subsample.problem, subsample.block_size

    def transpose_if_column_major(rows: RowBlock) -> RowBlock:
        # The result of a cond is row-major, which would take a transposed copy of such a block.
        if not problem.data.X.is_column_major:
            return rows
        return rows._replace(X=DenseBlock(rows.dense_X.T))

    def read_block(index: Array) -> RowBlock:
        rows = lax.cond(
            sampled,
            lambda: transpose_if_column_major(subsample.read_block(index)),
            lambda: transpose_if_column_major(read_dense_block(problem, index, size)),
        )
        return transpose_if_column_major(rows)

    stop = jnp.where(sampled, subsample.block_count, count_blocks(problem, size))
    return reduce_block_range(accumulate, initial, read_block, 0, stop)
