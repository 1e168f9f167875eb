"""Blocks of a problem's rows, in the solver's coordinates."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxlr.core.arrays import broadcast_rows
from jaxlr.core.matrices.base import MAX_COPIED_ELEMENT_COUNT, BlockUsage
from jaxlr.core.matrices.blocks import DenseBlock, MatrixBlock
from jaxlr.core.objective import RowBlock
from jaxlr.core.problem import Problem
from jaxlr.core.subsampling import draw_row_indices

SUBSAMPLE_INTERLEAVE_FACTOR = 4

_MAX_MATERIALIZED_ELEMENT_COUNT = 1.2 * MAX_COPIED_ELEMENT_COUNT  # It allows for padding.
_MAX_SUBSAMPLE_MAGNITUDE = 1e15  # The square of an element must be finite in float32.


def choose_block_size(
    problem: Problem, row_count: int, usage: BlockUsage = BlockUsage.DENSE
) -> int:
    # The multinomial loss expands z to a score for each class.
    predictor_size = max(problem.family.predictor_size, problem.family.score_count)
    return problem.data.X.choose_block_size(row_count, predictor_size, problem.data.config, usage)


def count_blocks(problem: Problem, size: int) -> Array:
    return (problem.data.row_count + size - 1) // size


def get_first_row_index(problem: Problem, index: Array, size: int) -> Array:
    # The last block overlaps the previous one. `_read_rows` gives the repeated rows no weight.
    return jnp.minimum(index * size, problem.data.X.readable_row_count - size)


def read_dense_block(problem: Problem, index: Array, size: int) -> RowBlock:
    """Return block number `index` of a pass in blocks of `size` rows."""
    return _read_rows(problem, index, size, lambda start: problem.data.X.get_block(start, size))


def read_sparse_block(problem: Problem, index: Array, size: int) -> RowBlock:
    """Return the same rows as `read_dense_block`. It requires `StorageCosts.has_sparse_gram`."""
    center, inverse_scale, _ = problem.constants.standardization
    start = get_first_row_index(problem, index, size)
    X = problem.data.X.get_sparse_block(start, size, center, inverse_scale)
    return _read_rows(problem, index, size, lambda _: X)


def get_single_dense_block(problem: Problem) -> RowBlock | None:
    """Return all rows if they fit in one dense block."""
    size = choose_block_size(problem, problem.data.X.min_row_count)
    if size != len(problem.data.y) or problem.costs.is_streamed:
        return None
    return read_dense_block(problem, jnp.zeros_like(problem.data.row_count), size)


def get_full_block(problem: Problem) -> RowBlock | None:
    """Return all rows for `BlockUsage.MATVEC`, or None if that would need a large copy of X."""
    data, (center, inverse_scale, _) = problem.data, problem.constants.standardization
    operator = data.X.get_operator(center, inverse_scale)
    if operator is None or problem.costs.is_streamed:
        return get_single_dense_block(problem)
    return _read_rows(problem, jnp.zeros_like(data.row_count), len(data.y), lambda _: operator)


def materialize_full_block(problem: Problem) -> RowBlock | None:
    """Like `get_full_block`, but allow a larger copy, for a caller that reads it many times."""
    costs = problem.costs
    if costs.is_single_array and costs.element_count < _MAX_MATERIALIZED_ELEMENT_COUNT:
        return read_all_rows(problem)
    return get_full_block(problem)


def read_all_rows(problem: Problem, dtype: DTypeLike | None = None) -> RowBlock:
    """Return all stored rows as one dense block, which may include rows of weight 0."""
    data, row_count = problem.data, problem.data.X.min_row_count

    def read_block(index: Array, size: int) -> RowBlock:
        rows = read_dense_block(problem, index, size)
        return rows if dtype is None else jax.tree.map(lambda leaf: leaf.astype(dtype), rows)

    if data.X.max_block_size >= len(data.y):
        return read_block(jnp.zeros_like(data.row_count), row_count)
    size = choose_block_size(problem, row_count)
    indices = jnp.arange(math.ceil(len(data.y) / size), dtype=data.row_count.dtype)
    return _concatenate_blocks(lax.map(partial(read_block, size=size), indices))


def attach_subsample(problem: Problem, row_count: int) -> Problem:
    """Draw about `row_count` rows, and store them as `ProblemConstants.subsample`."""
    data, inverse_scale = problem.data, problem.constants.standardization.inverse_scale
    if problem.costs.is_streamed and (X := data.X.get_sparse_rows(inverse_scale)):
        # The rows in memory are already a sample.
        subsample = _read_rows(problem, jnp.zeros_like(data.row_count), len(data.y), lambda _: X)
        return replace(problem, constants=problem.constants._replace(subsample=subsample))
    block_size = choose_block_size(problem, row_count)
    block_count = math.ceil(row_count / block_size)
    row_count = block_count * block_size

    def gather_block(indices: Array) -> RowBlock:
        # Rows are drawn in proportion to their weights, so they get equal weights.
        rows = build_row_block(
            problem,
            data.X.take_rows(indices),
            lambda values: values[indices],
            lambda weights: (weights > 0).astype(weights.dtype) / row_count,
        )
        X = jnp.clip(rows.dense_X, -_MAX_SUBSAMPLE_MAGNITUDE, _MAX_SUBSAMPLE_MAGNITUDE)
        return rows._replace(X=DenseBlock(X.astype(jnp.float32)))

    # Interleave the strata with stride SUBSAMPLE_INTERLEAVE_FACTOR, so that the first quarter of
    # the subsample is also a stratified sample.
    stride = SUBSAMPLE_INTERLEAVE_FACTOR
    indices = draw_row_indices(data, math.ceil(row_count / stride) * stride)
    indices = indices.reshape(-1, stride).T.ravel()[:row_count].reshape(block_count, block_size)
    subsample = _concatenate_blocks(lax.map(gather_block, indices))
    return replace(problem, constants=problem.constants._replace(subsample=subsample))


def build_row_block(
    problem: Problem,
    X: Array | MatrixBlock,
    select_rows: Callable[[Array], Array],
    normalize_weights: Callable[[Array], Array],
) -> RowBlock:
    """Combine rows of X with their targets, weights and offsets.

    Args:
        X: Dense rows from the storage, or a block that is standardized already.
        select_rows: The map from a value for every row to the values of these rows.
        normalize_weights: The map from the stored weights of these rows to those of the block.
    """
    data, constants = problem.data, problem.constants
    center, inverse_scale, offset_center = constants.standardization
    offset = None if data.offset is None else select_rows(data.offset)
    y, offset = problem.family.encode_targets(
        select_rows(data.y), offset, offset_center, constants.absent_classes
    )
    ones = jnp.ones(len(offset), data.y.dtype)
    weights = normalize_weights(ones if data.weights is None else select_rows(data.weights))

    def zero_unweighted_rows(values: Array) -> Array:  # They can hold any value, even NaN.
        return jnp.where(broadcast_rows(weights == 0, values), 0, values)

    if not isinstance(X, MatrixBlock):
        X = data.X.standardize_rows(X.astype(data.y.dtype), center, inverse_scale)
        X = DenseBlock(zero_unweighted_rows(X))
    y, offset = jax.tree.map(zero_unweighted_rows, (y, offset))
    return RowBlock(X, y, weights, offset)


def _read_rows(
    problem: Problem, index: Array, size: int, read_X: Callable[[Array], Array | MatrixBlock]
) -> RowBlock:
    data, start = problem.data, get_first_row_index(problem, index, size)
    row_indices, positions = data.X.get_row_indices(start, size)
    is_new_row = (positions >= index * size) & (row_indices < data.row_count)
    return build_row_block(
        problem,
        read_X(start),
        lambda values: data.X.slice_row_values(values, start, size),
        lambda weights: jnp.where(is_new_row, weights, 0) / problem.constants.total_weight,
    )


def _concatenate_blocks(stacked: RowBlock) -> RowBlock:
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), stacked)
