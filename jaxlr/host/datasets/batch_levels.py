"""The levels of the categorical columns of all batches, and the encoding of each batch by them."""

from itertools import pairwise
from typing import Any

import numpy as np
lazy import narwhals as nw

from jaxlr.host.errors import format_items, format_value
from jaxlr.host.validation import categories
from jaxlr.host.validation.arrays import BoolArray, as_table, drop_stored_index
from jaxlr.host.validation.features import FeatureMatrix, select_columns
from jaxlr.host.validation.fit_arguments import ModelArguments, read_weights
from jaxlr.host.validation.response import is_sorted, merge_level_orders

# Orders that each batch chooses arbitrarily have a number of pairs that grows with the row count.
_MAX_PAIRS_PER_LEVEL = 32


class _ColumnLevels:
    """The levels of one column that occur in a row of positive weight, and their declared order."""

    def __init__(self) -> None:
        self._levels: dict[Any, None] = {}
        self._declared_levels: set[Any] = set()
        self._successive_pairs: set[tuple[Any, Any]] = set()
        self._has_unsorted_order = self._is_ordered = self._exceeds_pair_limit = False

    def add_column(self, column: nw.Series[Any], active_mask: BoolArray | None) -> None:
        factorization = categories.factorize_column(column)
        self._levels |= dict.fromkeys(categories.find_active_levels(factorization, active_mask))
        if (order := categories.get_level_order(column)) is None:
            return
        self._has_unsorted_order |= not is_sorted(tuple(order))
        native_type = getattr(column.to_native(), "type", None)
        self._is_ordered |= column.dtype == nw.Enum or getattr(native_type, "ordered", False)
        self._declared_levels.update(order)
        if not self._exceeds_pair_limit:
            self._successive_pairs.update(pairwise(order))
        max_pair_count = _MAX_PAIRS_PER_LEVEL * len(self._declared_levels)
        if len(self._successive_pairs) > max_pair_count and not self._is_ordered:
            self._successive_pairs, self._exceeds_pair_limit = set(), True

    def sort_levels(self, name: Any) -> list[Any]:
        """Use the one order that agrees with every batch's, if there is one."""
        levels = list(self._levels)
        if not self._has_unsorted_order:
            return categories.sort_levels(levels, None)
        orders = [*map(list, self._successive_pairs), *([level] for level in levels)]
        try:
            return categories.sort_levels(levels, merge_level_orders(orders))
        except ValueError:
            if not self._is_ordered:
                return categories.sort_levels(levels, None)
        raise ValueError(
            f"X column {format_value(name)} is ordered, but its batches have conflicting or "
            "incomplete orders of levels. Give every batch the same categories."
        )


class LevelCollector:
    """Reads every batch once. The first batch determines which columns are categorical."""

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._names = list(frame.columns)
        self._columns = {
            name: _ColumnLevels()
            for name, dtype in frame.schema.items()
            if categories.is_categorical(dtype)
        }

    def add_frame(self, X: Any, weights: Any) -> None:
        frame = _read_frame(X, self._names)
        active_mask = _read_active_mask(weights, len(frame))
        for column in frame.iter_columns():
            if column.name in self._columns and len(frame):
                self._columns[column.name].add_column(column, active_mask)

    def build_encoder(self, arguments: ModelArguments) -> BatchEncoder:
        levels = {name: column.sort_levels(name) for name, column in self._columns.items()}
        encoding = categories.choose_encoding(
            self._names, levels, arguments.find_penalized_columns, arguments.intercept
        )
        return BatchEncoder(categories.FrameEncoder(encoding))


class BatchEncoder:
    """Converts the X of each batch to the columns of the model."""

    def __init__(self, encoder: categories.FrameEncoder) -> None:
        columns, self._encoder = encoder.encoding.columns, encoder
        self._names = [column.name for column in columns]
        self._levels = {each.name: set(each.levels) for each in columns if each.levels is not None}

    def encode_frame(self, X: Any, weights: Any) -> FeatureMatrix:
        frame, factorizations = _read_frame(X, self._names), {}
        if len(frame) == 0:  # Its columns can have any type.
            return FeatureMatrix(np.empty((0, 0)), None)
        active_mask = _read_active_mask(weights, len(frame))
        for column in frame.iter_columns():
            if (known_levels := self._levels.get(column.name)) is None:
                continue
            factorizations[column.name] = factorization = categories.factorize_column(column)
            levels = categories.find_active_levels(factorization, active_mask)
            if new_levels := [level for level in levels if level not in known_levels]:
                raise ValueError(
                    f"The data changed between passes: X column {format_value(column.name)} has "
                    f"the new {format_items('level', new_levels)}. Read from a fixed snapshot."
                )
        return self._encoder.build_matrix(frame, factorizations)


def _read_frame(X: Any, names: list[Any]) -> nw.DataFrame[Any]:
    """Return the columns in the order of the first batch."""
    if not isinstance(frame := as_table("X", X), nw.DataFrame):
        raise TypeError(
            f"X has type {type(X).__name__}, but the first batch has categorical columns. Yield a "
            "data frame in every batch."
        )
    frame = drop_stored_index(frame)
    if len(frame) == 0:
        return frame
    if differing_names := sorted(set(frame.columns) ^ set(names), key=str):
        raise ValueError(
            f"Only one of X and the first batch has {format_items('column', differing_names)}. "
            "Give every batch the same columns."
        )
    return select_columns(frame, names)


def _read_active_mask(weights: Any, row_count: int) -> BoolArray | None:
    row_weights = read_weights(weights, row_count) if row_count else None
    return None if row_weights is None else row_weights > 0
