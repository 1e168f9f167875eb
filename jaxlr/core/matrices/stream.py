"""Rows that the host passes to a compiled loop one block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import io_callback

from jaxlr.core.arrays import make_static_field
from jaxlr.core.matrices.blocks import MatrixBlock
from jaxlr.core.matrices.chunked_csr import ChunkedCSR
from jaxlr.core.matrices.sparse_rows import build_sparse_row_block


class StreamedBlock(NamedTuple):
    """The arrays of one block. Rows of padding have weight 0, and `X` depends on the format."""

    X: Any
    y: Any
    weights: Any
    offset: Any


@dataclass(frozen=True)
class BlockFormat(ABC):
    """The static layout of the blocks of a stream.

    Attributes:
        offset_shape: That of one row's offset, or None if there is no offset.
    """

    block_size: int
    column_count: int
    offset_shape: tuple[int, ...] | None

    @abstractmethod
    def get_matrix_types(self) -> Any:
        """Return a pytree with the shape and the dtype of each array of `StreamedBlock.X`."""

    @abstractmethod
    def read_matrix(
        self, block: StreamedBlock, center: Array, inverse_scale: Array
    ) -> Array | MatrixBlock:
        """Return X as `row_blocks.build_row_block` takes it."""

    @property
    def has_sparse_gram(self) -> bool:
        """As in `StorageCosts`."""
        return False

    def get_block_types(self) -> StreamedBlock:
        def make_row_type(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.block_size, *shape), jnp.float64)

        offset = None if self.offset_shape is None else make_row_type(*self.offset_shape)
        return StreamedBlock(self.get_matrix_types(), make_row_type(), make_row_type(), offset)


@dataclass(frozen=True)
class DenseFormat(BlockFormat):
    """X is an array, which is transposed unless `is_row_major`."""

    is_row_major: bool

    def get_matrix_types(self) -> jax.ShapeDtypeStruct:
        shape = (self.block_size, self.column_count)
        return jax.ShapeDtypeStruct(shape if self.is_row_major else shape[::-1], jnp.float64)

    def read_matrix(self, block: StreamedBlock, center: Array, inverse_scale: Array) -> Array:
        return block.X if self.is_row_major else block.X.T


@dataclass(frozen=True)
class SparseFormat(BlockFormat):
    """X is a `ChunkedCSR` with `entry_capacity` chunks of one entry, whatever its nonzero count.

    Attributes:
        has_low_density: Whether a sum over pairs of entries is faster than a dense Gram matrix.
    """

    entry_capacity: int
    has_low_density: bool

    @property
    def has_sparse_gram(self) -> bool:
        return self.has_low_density

    def get_matrix_types(self) -> ChunkedCSR:
        return ChunkedCSR(
            indices=jax.ShapeDtypeStruct((self.entry_capacity, 1), jnp.int32),
            values=jax.ShapeDtypeStruct((self.entry_capacity, 1), jnp.float64),
            segment_ids=jax.ShapeDtypeStruct((self.entry_capacity,), jnp.int32),
            chunk_indptr=jax.ShapeDtypeStruct((self.block_size + 1,), jnp.int32),
        )

    def read_matrix(self, block: StreamedBlock, center: Array, inverse_scale: Array) -> MatrixBlock:
        """The host has centered the entries."""
        return build_sparse_row_block(block.X, inverse_scale)


class _PassState[T](NamedTuple):
    block_index: Array
    has_next: Array
    accumulator: T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockStream:
    """A callback that reads blocks of float64 rows.

    Attributes:
        handle: It identifies the source to `read`, so that all sources share one program.
        min_relative_weight: As in `ProblemConstants`. A sample would miss the lightest rows.
        sample_reliability: From 0 to 1, how well the sample determines each column's correlations.
        is_sample_complete: Whether the sample holds every row.
        read: The map from (handle, block index) to a `StreamedBlock` and whether more follow.
            Each float64 is two uint32: on a thread without x64, JAX would round it to float32.
    """

    handle: Array
    total_weight: Array
    min_relative_weight: Array
    sample_reliability: Array
    is_sample_complete: Array
    read: Callable[..., Any] = make_static_field()
    block_format: BlockFormat = make_static_field()

    def reduce_blocks[T](self, accumulate: Callable[[T, StreamedBlock], T], initial: T) -> T:
        """Make one pass, with `accumulator = accumulate(accumulator, block)`."""
        block_types = jax.tree.map(_get_word_type, self.block_format.get_block_types())
        result_types = (block_types, jax.ShapeDtypeStruct((), bool))

        def accumulate_next(state: _PassState[T]) -> _PassState[T]:
            words, has_next = io_callback(
                self.read, result_types, self.handle, state.block_index, ordered=True
            )
            accumulator = accumulate(state.accumulator, jax.tree.map(_decode_words, words))
            return _PassState(state.block_index + 1, has_next, accumulator)

        state = _PassState(jnp.int32(0), jnp.ones((), bool), initial)
        return lax.while_loop(lambda state: state.has_next, accumulate_next, state).accumulator


def _get_word_type(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    is_float = array.dtype == jnp.float64
    return jax.ShapeDtypeStruct((*array.shape, 2), jnp.uint32) if is_float else array


def _decode_words(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float64) if words.dtype == jnp.uint32 else words
