"""Inferring the type of a variable in the fit, and converting any column to that type."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxlr.formula.encoding import UNSEEN_LEVEL_MESSAGE
from jaxlr.formula.expressions import Call, Expression, PythonCode, Variable
from jaxlr.formula.recipe import Factor, VariableType
from jaxlr.host.errors import MAX_LISTED_VALUES, format_items

_KINDS = {
    "boolean": "boolean",
    "integer": "integer",
    "floating": "number",
    "mixed-integer-float": "number",
    "integer-na": "number",
    "decimal": "number",
    "string": "text",
    "date": "datetime",
    "datetime": "datetime",
    "datetime64": "datetime",
    "timedelta": "timedelta",
    "timedelta64": "timedelta",
}
NUMERIC_KINDS = ("number", "integer", "boolean")
_TIME_KINDS = ("datetime", "timedelta")
_DESCRIPTIONS = {
    **dict.fromkeys(("number", "integer", "number or time", "integer or time"), "numbers"),
    **{"boolean": "booleans", "text": "text", "datetime": "dates", "timedelta": "durations"},
}
# Operations whose result does not depend on the order of a variable's categories.
_ORDER_INDEPENDENT_OPERATIONS = ("eq", "ne", "isin", "isna", "notna", "C")
_COMPARING_OPERATIONS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "isin", "between", "C"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
}
# Equal values of these types can differ as text, as Interval(0, 3) and Interval(0.0, 3.0) do.
_VALUE_MATCHED_TYPES = (pd.Interval, datetime.date, datetime.timedelta)


def find_coded_variables(expressions: Mapping[Factor, Expression]) -> set[str]:
    """Return the variables inside `C`. They keep integers, so that a level reads 2, not 2.0."""
    coded = (value for factor, value in expressions.items() if factor.expression.startswith("C("))
    return {name for expression in coded for name in expression.variables}


def _find_dtype_dependent_variables(expressions: Mapping[Factor, Expression]) -> set[str]:
    """Return the variables that the caller's code or a bitwise operator receives directly."""
    return {
        argument.name
        for expression in expressions.values()
        for node in expression.nodes
        if isinstance(node, PythonCode)
        or (isinstance(node, Call) and node.operation.name in ("and_", "or_"))
        for argument in node.arguments.values()
        if isinstance(argument, Variable)
    }


def _find_compared_variables(expressions: Mapping[Factor, Expression]) -> set[str]:
    return {
        name
        for expression in expressions.values()
        if any(call.operation.name in _COMPARING_OPERATIONS for call in expression.calls)
        for name in expression.variables
    }


def find_order_dependent_variables(expressions: Mapping[Factor, Expression]) -> set[str]:
    return {
        argument.name
        for expression in expressions.values()
        for call in expression.calls
        if call.operation.name not in _ORDER_INDEPENDENT_OPERATIONS
        for argument in call.arguments.values()
        if isinstance(argument, Variable)
    }


def infer_types(frame: Any, expressions: Mapping[Factor, Expression]) -> dict[str, VariableType]:
    """Return each column's type, with all the categories of a categorical column."""
    coded = find_coded_variables(expressions) | _find_dtype_dependent_variables(expressions)
    return {name: _infer_type(column, name in coded) for name, column in frame.items()}


def drop_unneeded_categories(
    types: dict[str, VariableType], expressions: Mapping[Factor, Expression]
) -> dict[str, VariableType]:
    """Keep categories only where they define an order that is used, or are matched by value."""
    order_dependent = find_order_dependent_variables(expressions)

    def needs_categories(name: str, variable_type: VariableType) -> bool:
        first_categories = (variable_type.categories or [])[:1]
        return (variable_type.is_ordered and name in order_dependent) or any(
            isinstance(value, _VALUE_MATCHED_TYPES) for value in first_categories
        )

    return {
        name: value if needs_categories(name, value) else value._replace(categories=None)
        for name, value in types.items()
    }


def convert_frame(
    frame: Any, types: Mapping[str, VariableType], expressions: Mapping[Factor, Expression]
) -> Any:
    compared = _find_compared_variables(expressions)
    columns = {
        name: _convert_column(
            _widen_to_decimal(frame[name]) if name in compared else frame[name], value
        )
        for name, value in types.items()
    }
    return pd.DataFrame(columns, index=frame.index, copy=False)


def _widen_to_decimal(column: Any) -> Any:
    """Convert float32 to the float64 of its short decimal form, so that it equals that literal."""
    if getattr(column.dtype, "numpy_dtype", column.dtype) != np.float32:
        return column
    float32_values = column.to_numpy(np.float32, na_value=np.nan)
    exact = result = float32_values.astype(np.float64)
    with np.errstate(all="ignore"):
        for digit_count in (7, 6):
            scale = 10 ** np.maximum(digit_count - 1 - np.floor(np.log10(np.abs(exact))), 0)
            rounded = np.round(exact * scale) / scale
            result = np.where(rounded.astype(np.float32) == float32_values, rounded, result)
    return pd.Series(result, column.index, name=column.name)


def _infer_kind(column: Any) -> str | None:
    """Return the kind of a column that is not categorical, or None if it has no values."""
    inferred = pd.api.types.infer_dtype(column)
    if column.dtype == object and inferred != "string":  # NaT or NaN can change the inference.
        inferred = pd.api.types.infer_dtype(column.dropna())
    if inferred in ("mixed", "mixed-integer"):
        raise TypeError(f"Column {column.name!r} mixes types. Give all its values one type.")
    return None if inferred == "empty" else _KINDS.get(inferred, "other")


def _infer_type(column: Any, keeps_integers: bool) -> VariableType:
    if isinstance(column.dtype, pd.CategoricalDtype):
        is_ordered = bool(column.cat.ordered)
        column = column if is_ordered else column.cat.remove_unused_categories()
        categories = column.cat.categories
        inferred = pd.api.types.infer_dtype(categories)
        is_simple = inferred in ("string", "integer", "floating", "boolean")
        kind = _KINDS[inferred] if is_simple else "other"
        return VariableType(kind, True, is_ordered, categories.tolist())
    kind = _infer_kind(column) or "number"
    if kind in _TIME_KINDS:
        times = _convert_to_times(column, kind)
        return VariableType(kind, unit=times.dt.unit, timezone=getattr(times.dtype, "tz", None))
    # Powers and products of integers would overflow without an error.
    return VariableType("number" if kind == "integer" and not keeps_integers else kind)


def _convert_column(column: Any, variable_type: VariableType) -> Any:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if variable_type.kind == "label":  # Version 1 took the type of such a column from the new data.
        variable_type = _infer_type(column, keeps_integers=True)
    if variable_type.is_categorical:
        return _convert_to_categorical(column, variable_type)
    return _convert_values(column.astype(object) if is_categorical else column, variable_type)


def _convert_values(column: Any, variable_type: VariableType) -> Any:
    kind, expected_kind = _infer_kind(column), variable_type.kind
    if expected_kind.endswith(" or time"):
        if kind in _TIME_KINDS:
            return _convert_to_times(column, kind)
        expected_kind = expected_kind.removesuffix(" or time")
    is_compatible = kind == expected_kind or {kind, expected_kind} <= set(NUMERIC_KINDS)
    if not is_compatible and expected_kind != "other":
        if column.notna().any():
            error_type = ValueError if expected_kind == "text" else TypeError
            raise error_type(
                f"Column {column.name!r} held {_DESCRIPTIONS[expected_kind]} in the fit, but has "
                f"type {column.dtype} in the new data. Convert it."
            )
        column = pd.Series(None, column.index, dtype=object, name=column.name)
    if expected_kind in NUMERIC_KINDS:
        return _convert_to_numbers(column, kind, expected_kind)
    if expected_kind in _TIME_KINDS:
        return _convert_to_fitted_times(column, variable_type)
    return column.astype(object) if expected_kind == "text" else column


def _convert_to_numbers(column: Any, kind: str | None, expected_kind: str) -> Any:
    if kind == expected_kind != "number" and not column.hasnans:
        if kind == "boolean":
            return column.astype(bool)
        return column.astype(np.int64 if column.max() < 2**63 else np.uint64)
    numbers = pd.Series(column.to_numpy(np.float64, na_value=np.nan), column.index, copy=False)
    if expected_kind == "boolean" and numbers.dropna().isin([0, 1]).all():
        return numbers.astype("boolean" if numbers.hasnans else bool)
    if expected_kind == "integer" and ((numbers.round() == numbers) & (abs(numbers) < 2**53)).all():
        return numbers.astype(np.int64)
    return numbers


def _convert_to_times(column: Any, kind: str) -> Any:
    return pd.to_datetime(column) if kind == "datetime" else pd.to_timedelta(column)


def _convert_to_fitted_times(column: Any, variable_type: VariableType) -> Any:
    times = _convert_to_times(column, variable_type.kind)
    timezone = getattr(times.dtype, "tz", None)
    if (timezone is None) != (variable_type.timezone is None):
        if times.notna().any():
            raise TypeError(
                f"Column {column.name!r} had time zone {variable_type.timezone} in the fit, but "
                f"has {timezone} in the new data. Convert it with dt.tz_localize."
            )
        times = times.dt.tz_localize(variable_type.timezone)
    elif timezone is not None:
        times = times.dt.tz_convert(variable_type.timezone)
    return times.dt.as_unit(variable_type.unit)


def _convert_to_categorical(column: Any, variable_type: VariableType) -> Any:
    """Return a categorical column whose categories are numbers, booleans or text."""
    codes, unique_values = pd.factorize(column)
    values, categories = unique_values.tolist(), variable_type.categories
    if variable_type.kind == "other":
        labels = {_normalize_date(value): str(value) for value in categories or ()}
        values = [labels.get(_normalize_date(value), str(value)) for value in values]
        categories = None if categories is None else list(labels.values())
    elif values:
        unique_column = pd.Series(values, name=column.name)
        values = _convert_values(unique_column, VariableType(variable_type.kind)).tolist()
    indices = {value: index for index, value in enumerate(categories or ())}
    unseen_levels = [value for value in dict.fromkeys(values) if value not in indices]
    if unseen_levels and variable_type.is_ordered and categories is not None:
        description = format_items("level", unseen_levels, limit=MAX_LISTED_VALUES)
        raise ValueError(f"In {column.name}, {description} {UNSEEN_LEVEL_MESSAGE}.")
    indices |= {value: index for index, value in enumerate(sorted(unseen_levels), len(indices))}
    codes = np.array([*map(indices.__getitem__, values), -1])[codes]
    is_ordered = variable_type.is_ordered and categories is not None
    return pd.Series(pd.Categorical.from_codes(codes, list(indices), is_ordered), column.index)


def _normalize_date(value: Any) -> Any:
    return pd.Timestamp(value) if isinstance(value, datetime.date) else value
