"""Reading the arguments that have a value for each column: penalties and bounds."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jaxlr.core.bounds import Bounds
from jaxlr.core.shape_validation import check_bounds_pair, check_penalty_shape
from jaxlr.host.errors import format_items, format_value
from jaxlr.host.validation.arrays import (
    FloatArray,
    is_pandas,
    read_vector,
    squeeze_column,
    to_numbers,
    to_numpy,
)
from jaxlr.host.validation.features import FeatureMatrix

type _Reader = Callable[[str, Any], FloatArray]  # From a name and a value to valid numbers.


def read_penalty(name: str, penalty: Any, X: FeatureMatrix, default: float = 0.0) -> FloatArray:
    """Return a non-negative value for each column of X. A mapping's other columns get `default`."""
    return _read_column_values(name, penalty, X, default, _read_non_negative)


def read_bounds(bounds: Any, X: FeatureMatrix) -> Bounds | None:
    """Return the limits of each column of X, or None if all are infinite."""
    if bounds is None:
        return None
    check_bounds_pair(bounds)
    lower, upper = (
        _read_column_values(
            f"bounds[{index}]", default if limit is None else limit, X, default, _read_limits
        )
        for index, (limit, default) in enumerate(zip(bounds, (-np.inf, np.inf), strict=True))
    )
    if len(columns := np.flatnonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf))):
        raise ValueError(
            f"bounds is ({lower[columns[0]]:g}, {upper[columns[0]]:g}) for "
            f"{format_items('column', X.get_column_labels(columns[:1]))}, which no coefficient "
            "satisfies. Pass (lower, upper) with lower <= upper."
        )
    return limits if (limits := Bounds(lower, upper)).is_bounded.any() else None


def _read_non_negative(name: str, values: Any) -> FloatArray:
    check_not_negative(name, numbers := read_vector(name, values))
    return numbers


def _read_limits(name: str, values: Any) -> FloatArray:
    numbers = to_numbers(name, squeeze_column(to_numpy(name, values))).astype(np.float64)
    if np.isnan(numbers).any():
        raise ValueError(f"{name} has a missing value. For no limit, use -numpy.inf or numpy.inf.")
    return numbers


def _read_column_values(
    name: str, values: Any, X: FeatureMatrix, default: float, read: _Reader
) -> FloatArray:
    if X.encoding is not None:  # The values refer to the frame's columns, not to their levels.
        columns = X.encoding.columns
        frame_columns = FeatureMatrix(np.empty((0, len(columns))), [each.name for each in columns])
        numbers = _read_column_values(name, values, frame_columns, default, read)
        return np.repeat(numbers, [each.coefficient_count for each in columns])
    if isinstance(values, Mapping):
        return _expand_mapping(name, values, X, default, read)
    check_penalty_shape(name, numbers := read(name, values), X.column_count)
    check_column_labels(X.names, name, values)
    return np.full(X.column_count, numbers)


def _expand_mapping(
    name: str, mapping: Mapping[Any, Any], X: FeatureMatrix, default: float, read: _Reader
) -> FloatArray:
    labels = X.get_column_labels(range(X.column_count))
    indices = {label: index for index, label in enumerate(labels)}
    if unknown_keys := [key for key in mapping if key not in indices]:
        expected = "column indices, as X has no names" if X.names is None else "its column names"
        raise ValueError(
            f"{name} has {format_items('key', unknown_keys)}, which X has no column for. Use "
            f"{expected}."
        )
    values = np.full(X.column_count, default)
    for key, value in mapping.items():
        number = read(entry_name := f"{name}[{format_value(key)}]", value)
        if number.ndim:
            raise ValueError(f"{entry_name} must be one number, but has shape {number.shape}.")
        values[indices[key]] = number
    return values


def check_column_labels(column_names: list[Hashable] | None, name: str, values: Any) -> None:
    """Raise if `values` is a pandas object whose labels differ from the column names of X."""
    if not is_pandas(values) or not column_names:
        return
    labels = list(values.axes[-1])
    if labels != list(range(len(labels))) and labels[-len(column_names) :] != column_names:
        raise ValueError(
            f"The index of {name} differs from the columns of X. Put it in their order, or pass "
            f"{name}.to_numpy() to match them by position."
        )


def check_not_negative(name: str, values: FloatArray) -> None:
    if (values < 0).any():
        index = np.argmax(values < 0)
        location = f" at position {index}" if values.ndim else ""
        raise ValueError(f"{name} is negative{location} ({values.flat[index]:g}). Use 0 or more.")
