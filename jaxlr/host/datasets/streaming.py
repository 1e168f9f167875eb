"""A dataset that the compiled solver reads in blocks of one shape, which a thread prepares."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from jaxlr.core.matrices.stream import BlockStream, StreamedBlock
from jaxlr.host.datasets.base import (
    Dataset,
    PartitionedDataset,
    PartitionTotals,
    get_dataset_fields,
)
from jaxlr.host.datasets.batch import Batch, PartitionEncoding
from jaxlr.host.datasets.batch_source import BatchSource
from jaxlr.host.datasets.block_packing import allocate_block
from jaxlr.host.datasets.prefetching import ThreadSettings, prefetch
from jaxlr.host.datasets.priority_sampling import estimate_column_reliability
from jaxlr.host.datasets.storage_statistics import StorageStatistics
from jaxlr.host.datasets.stream_layout import StreamLayout, build_stream_layout
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.validation.arrays import FloatArray

_PREFETCHED_BLOCK_COUNT = 8

# The compiled solver identifies a reader by an integer, so that all sources share one program.
_readers: WeakValueDictionary[int, BlockReader] = WeakValueDictionary()
_handles = itertools.count()


def _read_block(handle: Any, block_index: Any) -> tuple[StreamedBlock, Any]:
    block, has_rows = _readers[int(handle)].read_block(starts_pass=int(block_index) == 0)
    return jax.tree.map(_encode_words, block), np.bool_(has_rows)


def _encode_words(values: Any) -> Any:
    return values[..., None].view(np.uint32) if values.dtype == np.float64 else values


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamingDataset(PartitionedDataset):
    """A dataset with a partition for each batch of a source."""

    reader: BlockReader
    checkpoint_writer: Callable[[FloatArray], None] | None = None

    def map_partitions[T](self, function: Callable[[Dataset], T]) -> Iterator[T]:
        return self.reader.map_batches(function)

    def raise_pending_error(self) -> None:
        self.reader.raise_pending_error()

    def write_checkpoint(self, theta: FloatArray) -> None:
        if self.checkpoint_writer is not None:
            self.checkpoint_writer(theta)


def build_streaming_dataset(
    source: BatchSource,
    sample: Batch,
    encoding: PartitionEncoding,
    totals: PartitionTotals,
    spec: ModelSpec,
    storage: StorageStatistics,
) -> StreamingDataset:
    sample_dataset = sample.to_dataset(encoding)
    with enable_float64():
        layout = build_stream_layout(sample_dataset, storage, spec)
    handle: Any = np.int32(next(_handles))
    reader = _readers[int(handle)] = BlockReader(source, encoding, layout)
    total_weight: Any = np.float64(totals.unscaled_total_weight / encoding.weight_scale)
    min_relative_weight: Any = np.float64(totals.min_relative_weight)
    sampled_fraction = min(sample.X.row_count / totals.row_count, 1)
    reliability: Any = estimate_column_reliability(sample.X, sampled_fraction)
    is_sample_complete: Any = np.bool_(sampled_fraction == 1)
    stream = BlockStream(
        handle,
        total_weight,
        min_relative_weight,
        reliability,
        is_sample_complete,
        _read_block,
        layout.block_format,
    )
    return StreamingDataset(
        **get_dataset_fields(sample_dataset),
        totals=totals,
        device_dataset=layout.device_sample._replace(stream=stream),
        reader=reader,
    )


class BlockReader:
    """Reads a source on another thread, as batches or as blocks of one shape."""

    def __init__(
        self, source: BatchSource, encoding: PartitionEncoding, layout: StreamLayout
    ) -> None:
        self._source, self._encoding, self._layout = source, encoding, layout
        self._settings = ThreadSettings.capture()
        self._blocks: Generator[StreamedBlock] | None = None
        self._error: BaseException | None = None

    def map_batches[T](self, function: Callable[[Dataset], T]) -> Iterator[T]:
        context = copy_context()

        def apply_function(batch: Batch) -> Iterator[T]:
            with enable_float64():
                # An asynchronous computation could still read the batch after it is overwritten.
                result = context.run(function, batch.to_dataset(self._encoding))
                result = jax.block_until_ready(result)
            yield result

        yield from prefetch(self._source.flat_map(apply_function), self._settings, 1)

    def raise_pending_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def cancel_pass(self) -> None:
        """End a pass that is still running after the caller was interrupted."""
        self._error = RuntimeError("The fit was interrupted.")

    def read_block(self, starts_pass: bool) -> tuple[StreamedBlock, bool]:
        """Return a block and True, or at the end of the pass a block of padding and False.

        An exception cannot cross the compiled loop. It is stored, and the weights become NaN.
        """
        try:
            if self._error is None:
                if starts_pass or self._blocks is None:
                    blocks = self._generate_blocks()
                    self._blocks = prefetch(blocks, self._settings, _PREFETCHED_BLOCK_COUNT)
                block = next(self._blocks, None)
                return block or allocate_block(self._layout.block_format), block is not None
        except BaseException as error:
            self._error = error
        self._blocks = None
        block = allocate_block(self._layout.block_format)
        block.weights[:] = np.nan
        return block, False

    def _generate_blocks(self) -> Generator[StreamedBlock]:
        """Make one pass."""
        packer = self._layout.create_packer()

        def pack_batch(batch: Batch) -> Iterator[StreamedBlock]:
            return packer.pack_partition(batch.to_dataset(self._encoding), batch.owns_memory)

        yield from self._source.flat_map(pack_batch)
        yield from packer.flush_block()
