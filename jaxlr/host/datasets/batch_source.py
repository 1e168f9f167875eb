"""Passes over the caller's batches, with the check that every pass yields the same rows."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

from jaxlr.core.shape_validation import check_row_values
from jaxlr.host.datasets.batch import Batch, align_columns, build_column_template, read_batch
from jaxlr.host.datasets.batch_levels import BatchEncoder, LevelCollector
from jaxlr.host.datasets.checksum import Checksum, RowHasher, build_row_hasher
from jaxlr.host.validation.categories import find_categorical_frame
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.fit_arguments import ModelArguments
from jaxlr.host.validation.response_encoders import get_response_encoder


class BatchSource:
    """The `make_batches` argument of `fit_batches`.

    Attributes:
        hasher: If it is None, it is built from the first batch.
        checksum: That of the first complete pass.
        check_batch: A validation that needs the results of the first pass.
    """

    def __init__(
        self,
        make_batches: Callable[[], Iterable[Any]],
        arguments: ModelArguments,
        hasher: RowHasher | None,
        progress_bar: Any,
    ) -> None:
        if not callable(make_batches):
            raise TypeError(
                f"make_batches must be a function, not a {type(make_batches).__name__}: the data "
                "are read several times. Pass one that restarts them, such as lambda: read(path)."
            )
        self.hasher, self.progress_bar = hasher, progress_bar
        self.checksum: Checksum | None = None
        self._make_batches, self._arguments = make_batches, arguments
        self._encoder = get_response_encoder(arguments.family)
        self._level_collector: LevelCollector | None = None
        self._frame_encoder: BatchEncoder | None = None
        self._column_template: FeatureMatrix | None = None
        self._offset_shape: tuple[int, ...] | None = None
        self.check_batch: Callable[[Batch], None] | None = None
        self._pass_count = 0

    def flat_map[T](self, function: Callable[[Batch], Iterable[T]]) -> Generator[T]:
        """Make one pass, and yield the items of `function` for each batch that has rows.

        The source may overwrite or unmap a batch as soon as the next is requested. No reference to
        the batch is left here by then, and `function` must copy whatever it keeps or yields.

        If X has categorical columns, the first call makes an earlier pass that finds their levels.
        """
        self._pass_count += 1
        if self.progress_bar is not None:
            self.progress_bar.set_postfix_str(f"pass {self._pass_count}", refresh=False)
            self.progress_bar.reset(self.checksum and self.checksum.row_count)
        if (batches := self._make_batches()) is None:
            raise TypeError("make_batches() returned None. Make it yield (X, y) for each batch.")
        try:
            yield from self._read_pass(batches, function)
        finally:
            if isinstance(batches, Generator):
                batches.close()  # On the thread that ran it, not in the garbage collector's.
        if (collector := self._level_collector) is not None:
            self._level_collector = None
            self._frame_encoder = collector.build_encoder(self._arguments)
            yield from self.flat_map(function)

    def _read_pass[T](
        self, batches: Iterable[Any], function: Callable[[Batch], Iterable[T]]
    ) -> Generator[T]:
        checksum = Checksum()
        batch_index = -1  # enumerate() would keep each item until it has the next.
        for arrays in batches:
            batch_index += 1
            try:
                _check_batch_length(arrays)
                if self._collect_levels(*arrays):
                    del arrays
                    continue
                batch = self._read_batch(*arrays)
                if row_count := len(batch.weights):
                    if self.hasher is None or self.hasher.column_count != batch.X.column_count:
                        self.hasher = build_row_hasher(batch)
                    checksum = checksum.merge(self.hasher.compute_checksum(batch))
            except (ValueError, TypeError) as error:
                error_type = ValueError if isinstance(error, ValueError) else TypeError
                location = f"In batch {batch_index} of pass {self._pass_count}"
                raise error_type(f"{location}: {error}") from error
            if self.checksum is not None and checksum.row_count > self.checksum.row_count:
                break
            if row_count:
                yield from function(batch)
            del arrays, batch
            if self.progress_bar is not None:
                self.progress_bar.update(row_count)
        if self._level_collector is None:
            self._check_unchanged(checksum)

    def _collect_levels(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> bool:
        """Return whether this pass only finds levels. The first batch with rows decides that."""
        is_first = self._column_template is None and self._frame_encoder is None
        if is_first and self._level_collector is None:
            if (frame := find_categorical_frame(X)) is None:
                return False
            if len(frame) == 0:
                return True
            self._level_collector = LevelCollector(frame)
        if self._level_collector is not None:
            self._level_collector.add_frame(X, weights)
        return self._level_collector is not None

    def _read_batch(self, X: Any, y: Any, weights: Any = None, offset: Any = None) -> Batch:
        encoder = self._frame_encoder
        features = None if encoder is None else encoder.encode_frame(X, weights)
        batch = read_batch(self._encoder, X, y, weights, offset, features=features)
        if len(batch.weights) == 0:
            return batch
        offset_shape = None if batch.offset is None else batch.offset.shape[1:]
        if self._column_template is None:
            self._column_template, self._offset_shape = build_column_template(batch.X), offset_shape
        self._check_offset(batch)
        if self.check_batch is not None:
            self.check_batch(batch)
        return align_columns(self._column_template, batch)

    def _check_offset(self, batch: Batch) -> None:
        if (batch.offset is None) != (self._offset_shape is None):
            here, first = ("missing", "one") if batch.offset is None else ("present", "none")
            raise ValueError(
                f"offset is {here}, but the first batch has {first}. Yield an offset in every "
                "batch or in none, with zeros for rows that have no offset."
            )
        class_count = self._offset_shape[0] if self._offset_shape else 0
        check_row_values("offset", batch.offset, batch.X.row_count, class_count)

    def _check_unchanged(self, checksum: Checksum) -> None:
        expected = self.checksum = self.checksum or checksum
        if (expected.row_count or self._frame_encoder is not None) and not checksum.row_count:
            raise ValueError(
                f"make_batches() gave no rows on pass {self._pass_count}, so its source can be "
                "read only once. Make it reopen the data at each call."
            )
        if not expected.matches(checksum):
            is_same_length = expected.row_count == checksum.row_count
            difference = "other values" if is_same_length else "another number of rows"
            raise ValueError(
                f"The data changed between passes: pass {self._pass_count} had {difference} than "
                "the first. Read from a fixed snapshot, with no random sampling or noise."
            )


def _check_batch_length(arrays: Any) -> None:
    if not isinstance(arrays, tuple | list) or len(arrays) not in (2, 3, 4):
        raise TypeError(
            "make_batches() must yield (X, y), (X, y, weights) or (X, y, weights, offset), not "
            f"this {type(arrays).__name__}."
        )
