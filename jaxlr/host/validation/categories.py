"""Reading a frame with categorical columns, as an indicator column for each level."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals as nw
lazy import scipy.sparse

from jaxlr.host.errors import format_items, format_value
from jaxlr.host.validation.arrays import (
    BoolArray,
    IndexArray,
    as_table,
    decode_arrow_dictionaries,
    drop_stored_index,
    is_missing,
    is_pandas,
)
from jaxlr.host.validation.features import FeatureMatrix, convert_column, select_columns
from jaxlr.host.validation.frame_encoding import ColumnEncoding, FrameEncoding, build_frame_encoding
from jaxlr.host.validation.response import get_category_order

# Up to this many columns for each column of the frame, a dense X is smaller than a sparse one.
_MAX_DENSE_EXPANSION = 3


class Factorization(NamedTuple):
    codes: IndexArray  # Each row's index in `values`.
    values: list[Any]


def find_categorical_frame(X: Any) -> nw.DataFrame[Any] | None:
    """Return X as a frame if it has a categorical column, and otherwise None."""
    if is_pandas(X) and (X.ndim != 2 or all(dtype.kind != "O" for dtype in set(X.dtypes))):
        return None  # The schema of a wide frame is slow to build.
    frame = None if isinstance(X, FeatureMatrix) else as_table("X", X)
    if frame is None or not isinstance(frame, nw.DataFrame):
        return None
    frame = drop_stored_index(frame)
    return frame if any(map(is_categorical, frame.schema.dtypes())) else None


def encode_training_frame(
    frame: nw.DataFrame[Any],
    find_penalized: Callable[[FeatureMatrix], BoolArray],
    has_intercept: bool,
    active_mask: BoolArray | None = None,
) -> FeatureMatrix:
    """Return the columns to fit, with their `encoding`.

    Args:
        find_penalized: Maps a matrix with the frame's column names to a mask of those columns.
        active_mask: The rows of positive weight. A level that has none is unseen.
    """
    levels, factorizations = {}, {}
    for column in frame.iter_columns():
        if is_categorical(column.dtype):
            factorizations[column.name] = factorization = factorize_column(column)
            active_levels = find_active_levels(factorization, active_mask)
            levels[column.name] = sort_levels(active_levels, get_level_order(column))
    encoding = choose_encoding([*frame.columns], levels, find_penalized, has_intercept)
    return FrameEncoder(encoding).build_matrix(frame, factorizations)


def choose_encoding(
    names: list[Any],
    column_levels: dict[Any, list[Any]],
    find_penalized: Callable[[FeatureMatrix], BoolArray],
    has_intercept: bool,
) -> FrameEncoding:
    """`column_levels` maps the name of each categorical column to its ordered levels."""
    penalized_mask = find_penalized(FeatureMatrix(np.empty((0, len(names))), names))
    columns, spans_constant = [], bool(has_intercept)
    for name, is_penalized in zip(names, penalized_mask.tolist(), strict=True):
        if (levels := column_levels.get(name)) is None:
            columns.append(ColumnEncoding(name))
            continue
        # As in R, the first unpenalized factor of a model with no intercept keeps every level.
        has_reference = spans_constant and not is_penalized and bool(levels)
        columns.append(ColumnEncoding(name, levels, has_reference, is_penalized))
        spans_constant |= not is_penalized
    encoding = build_frame_encoding(columns)
    if repeated := [name for name, n in Counter(encoding.coefficient_names).items() if n > 1]:
        raise ValueError(
            f"X would have two coefficients with the {format_items('name', repeated)}. Rename a "
            "column, or give all levels of a column one type."
        )
    return encoding


def encode_new_frame(X: Any, encoding: FrameEncoding) -> FeatureMatrix:
    """Return the columns of a prediction. A column of levels need not have a categorical type."""
    names = [column.name for column in encoding.columns]
    if not isinstance(frame := as_table("X", X), nw.DataFrame):
        raise TypeError(
            f"The model was fitted on categorical columns, but X has type {type(X).__name__}. "
            f"Pass a data frame with the {format_items('column', names)}."
        )
    frame, factorizations = select_columns(frame, names), {}
    for column, column_encoding in zip(frame.iter_columns(), encoding.columns, strict=True):
        if column_encoding.levels is not None:
            factorizations[column.name] = factorization = factorize_column(column)
            _check_unseen_levels(factorization, column_encoding)
    return FrameEncoder(encoding).build_matrix(frame, factorizations)


def is_categorical(dtype: Any) -> bool:
    return dtype in (nw.Categorical, nw.Enum)


def factorize_column(column: nw.Series[Any]) -> Factorization:
    if column.implementation.is_pandas():
        codes, uniques = column.to_native().factorize(use_na_sentinel=False)
        values = uniques.tolist()
    else:
        codes, values = _factorize_arrow_layout(decode_arrow_dictionaries(column))
    if missing_codes := [code for code, value in enumerate(values) if is_missing(value)]:
        raise ValueError(
            f"X has a missing value in row {np.argmax(np.isin(codes, missing_codes))}, column "
            f"{format_value(column.name)}. Drop the row, or give such rows a level of their own."
        )
    return Factorization(codes, [*map(_normalize_level, values)])


def _factorize_arrow_layout(column: nw.Series[Any]) -> tuple[Any, list[Any]]:
    column = column.cast(nw.String) if is_categorical(column.dtype) else column
    if (
        len(column)
        and not column.null_count()
        and (column.dtype == nw.String or column.dtype.is_integer())
    ):
        values = column.unique().to_list()
        codes = column.replace_strict(values, range(len(values)), return_dtype=nw.Int32)
        return codes.to_numpy(), values
    if column.dtype.is_nested() or column.dtype == nw.Unknown:
        raise TypeError(
            f"X column {format_value(column.name)} has a nested or extension type, whose values "
            "cannot be matched to levels. Convert it to text, or pass a pandas frame."
        )
    indices: dict[Any, int] = {}  # Other types do not survive a round trip through Python values.
    row_codes = [indices.setdefault(value, len(indices)) for value in column.to_list()]
    return np.array(row_codes, np.intp), list(indices)


def _normalize_level(value: Any) -> Any:
    """Give a fraction one value in every storage: a float32 0.1 and a Decimal 0.1 are 0.1."""
    if not isinstance(value, float | Decimal) or not math.isfinite(value):
        return value
    if value == int(value):
        return value if isinstance(value, float) else int(value)
    single = np.float32(value := float(value))
    return float(str(single)) if float(single) == value else value


def find_active_levels(factorization: Factorization, active_mask: BoolArray | None) -> list[Any]:
    """Return the values that occur in a row of `active_mask`."""
    codes, values = factorization
    counts = np.bincount(codes if active_mask is None else codes[active_mask])
    return [values[index] for index in np.flatnonzero(counts)]


def get_level_order(column: nw.Series[Any]) -> list[Any] | None:
    """Return the declared levels, or None if the column's type declares no order."""
    order = get_category_order(column.to_native())
    return None if order is None else [*map(_normalize_level, order)]


def sort_levels(levels: list[Any], order: list[Any] | None) -> list[Any]:
    if order is not None:
        ranks = {level: rank for rank, level in enumerate(order)}
        return sorted(levels, key=ranks.__getitem__)
    with suppress(TypeError):  # Some types have no order.
        return sorted(levels)
    return levels


def _check_unseen_levels(factorization: Factorization, column: ColumnEncoding) -> None:
    levels = set(column.levels or ())
    unseen = [value for value in factorization.values if value not in levels]
    if not unseen:
        return
    subject = f"X column {format_value(column.name)} has the {format_items('level', unseen)}"
    # Otherwise a column that was read as text, where the fit had numbers, would match no level.
    kinds, texts = {*map(_get_kind, levels)}, {*map(str, levels)}
    if retyped := [
        value for value in unseen if _get_kind(value) not in kinds or str(value) in texts
    ]:
        raise TypeError(
            f"{subject}. {format_value(retyped[0])} has type {_get_kind(retyped[0])}, but the "
            f"fitted levels have type {' or '.join(sorted(kinds))}. Convert the column to their "
            "type."
        )
    if not column.allows_unseen:
        raise ValueError(
            f"{subject}, which the fit did not have. Drop such rows, or fit with a penalty on "
            "that column, under which an unseen level contributes 0."
        )


def _get_kind(value: Any) -> str:
    if isinstance(value, datetime):
        return "naive datetime" if value.tzinfo is None else "datetime with a time zone"
    if isinstance(value, timedelta):
        return "timedelta"
    return "number" if isinstance(value, Number) else type(value).__name__


class FrameEncoder:
    """Converts any number of frames that have the columns of `encoding`, in its order."""

    def __init__(self, encoding: FrameEncoding) -> None:
        self.encoding, columns = encoding, encoding.columns
        counts = (column.coefficient_count for column in columns)
        self._starts = list(itertools.accumulate(counts, initial=0))
        self._level_indices = [
            dict(zip((column.levels or [])[column.has_reference :], itertools.count(start)))
            for column, start in zip(columns, self._starts, strict=False)
        ]

    def build_matrix(
        self, frame: nw.DataFrame[Any], factorizations: dict[Any, Factorization]
    ) -> FeatureMatrix:
        """Each column gives a row one entry, or none for a level with no coefficient."""
        encoding = self.encoding
        indices, entries = np.empty(frame.shape[::-1], np.int32), np.ones(frame.shape[::-1])
        for position, column in enumerate(encoding.columns):
            if column.levels is None:
                indices[position] = self._starts[position]
                entries[position] = convert_column(frame[:, position])
                continue
            level_indices = self._level_indices[position]
            codes, values = factorizations[column.name]
            indices[position] = np.array([level_indices.get(value, -1) for value in values])[codes]
        is_stored, shape = indices.T >= 0, (len(frame), len(encoding.coefficient_names))
        indptr = np.append(0, np.cumsum(is_stored.sum(axis=1)))
        indptr = indptr.astype(np.int32) if indptr[-1] < 2**31 else indptr
        matrix = scipy.sparse.csr_array((entries.T[is_stored], indices.T[is_stored], indptr), shape)
        is_dense = shape[1] <= _MAX_DENSE_EXPANSION * len(encoding.columns)
        return FeatureMatrix(
            matrix.toarray() if is_dense else matrix, encoding.coefficient_names, encoding
        )
