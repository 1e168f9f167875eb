"""The operations that a formula may use without `trusted=True`.

Each computes a row from that row alone, and does bounded work on any operand: integers have 64
bits, text cannot be repeated or formatted, and arrays of different shapes do not broadcast.
"""

import ast
import inspect
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import transforms
from formulaic.transforms import TRANSFORMS, ContrastsRegistry


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    # How many leading parameters take a column or a scalar. The others must be constants.
    row_parameter_count: int
    state_keys: tuple[str, ...] = ()  # What a stateful transform stores in the fit.


class CategoricalValues(NamedTuple):
    """The result of `C`."""

    values: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


def _convert_to_operand(value: Any) -> Any:
    """Return a numeric or temporal operand, or raise."""
    if isinstance(value, pd.Series) and value.dtype == object:
        value = value.infer_objects()
    has_labels = isinstance(value, pd.Series | np.ndarray) and value.dtype.kind in "OSTU"
    if has_labels or isinstance(value, str | bytes | CategoricalValues):
        raise TypeError("Arithmetic needs numbers, but an operand holds text or categories.")
    return value


def _convert_to_float(value: Any) -> Any:
    """NumPy adds booleans by logical or and lets integers overflow; Python's have no limit."""
    if isinstance(value, pd.Series | np.ndarray | np.generic):
        return value.astype(np.float64) if value.dtype.kind in "biu" else value
    return np.float64(value) if isinstance(value, int | float) else value


def _convert_from_categorical(value: Any) -> Any:
    is_categorical = isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    return value.astype(object) if is_categorical else value


def _convert_to_series(value: Any) -> Any:
    return pd.Series(value) if isinstance(value, np.ndarray) and value.ndim == 1 else value


def _convert_to_condition(value: Any) -> Any:
    """Replace NA by False. The evaluator tracks those rows as missing."""
    is_nullable = isinstance(getattr(value, "dtype", None), pd.BooleanDtype)
    return value.fillna(False).astype(bool) if is_nullable else value


def _apply_arithmetic(function: Callable[..., Any], *operands: Any) -> Any:
    if {int} != set(map(type, operands)) <= {list, tuple, int}:
        return function(*operands)  # As in [0] * 3. An operand that is a list requires trust.
    # Addition also concatenates text.
    if function not in (operator.add, np.add) or CategoricalValues in map(type, operands):
        operands = tuple(map(_convert_to_operand, operands))
    result = function(*(_convert_to_float(_convert_from_categorical(v)) for v in operands))
    # A constant such as 2 + 1 stays an integer, so that it can be a degree or a level.
    is_integer = function is not operator.truediv and all(type(v) is int for v in operands)
    if is_integer and abs(result) <= 2**53 and result == int(result):
        return int(result)
    return result


def _apply_bitwise(function: Callable[..., Any], *operands: Any) -> Any:
    operands = tuple(map(_convert_to_operand, operands))
    return function(*(np.asarray(v)[()] if isinstance(v, int) else v for v in operands))


def _compare_equality(function: Callable[..., Any], left: Any, right: Any) -> Any:
    if isinstance(left, pd.Series) and isinstance(right, pd.Series):
        left, right = _convert_from_categorical(left), _convert_from_categorical(right)
    return function(left, right)


def _select_values(condition: Any, x: Any, y: Any) -> Any:
    choices = (v.astype(float) if _convert_to_condition(v) is not v else v for v in (x, y))
    return np.where(_convert_to_condition(condition), *choices)


def _keep_values(values: Any, cond: Any, other: Any = np.nan) -> Any:
    """Apply `Series.where`, with a result type that does not depend on which rows are replaced."""
    values, other = _convert_to_series(values), _convert_from_categorical(other)
    if isinstance(values.dtype, pd.CategoricalDtype):
        new_categories = pd.Index(np.atleast_1d(other)).dropna().difference(values.cat.categories)
        values = values.cat.add_categories(new_categories)
    elif values.dtype.kind == "b" and np.asarray(other).dtype.kind != "b":
        values = values.astype(np.float64)
    return values.where(_convert_to_condition(cond), other)


def _mask_values(values: Any, cond: Any, other: Any = np.nan) -> Any:
    return _keep_values(values, ~_convert_to_condition(cond), other)


def _fill_missing(values: Any, value: Any) -> Any:
    return _keep_values(values, pd.notna(values), value)


def _replace_nonfinite(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    """Apply `np.nan_to_num`. `copy` is ignored, so that no operation modifies a column."""
    return np.nan_to_num(_convert_to_float(x), nan=float(nan), posinf=posinf, neginf=neginf)


def _clip_values(
    values: Any, lower: Any = None, upper: Any = None, min: Any = None, max: Any = None
) -> Any:
    return values.clip(min if lower is None else lower, max if upper is None else upper)


def _round_values(values: Any, decimals: int = 0) -> Any:
    return np.round(_convert_to_operand(values), decimals)


def _call_method(name: str, values: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(_convert_to_series(values), name)(*arguments, **keywords)


def _test_membership(column: Any, values: Any) -> Any:
    """Apply `Series.isin`, and read text as dates or durations where `==` would."""
    column = _convert_to_series(column)
    is_temporal = column.dtype.kind in "Mm" and pd.api.types.is_list_like(values)
    return column.isin(pd.array(list(values), column.dtype) if is_temporal else values)


def _apply_transform(
    function: Callable[..., Any], values: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    """Call one of formulaic's stateful transforms. Times count in the variable's fitted unit."""
    values = _convert_to_operand(values)
    if isinstance(values, pd.Series) and values.dtype.kind in "Mm":
        values = values.astype(np.int64).where(values.notna())
    if np.ndim(values) > 1 and function not in _COLUMN_WISE_TRANSFORMS:
        raise ValueError(f"The transform takes one column, but got shape {np.shape(values)}.")
    return function(_convert_to_float(values), *arguments, **keywords)


def _mark_categorical(
    data: Any, contrasts: Any = None, levels: Any = None, spans_intercept: bool = True
) -> CategoricalValues:
    if isinstance(contrasts, type):
        contrasts = contrasts()
    elif isinstance(contrasts, dict | list | tuple | range | np.ndarray | pd.DataFrame):
        contrasts = _make_custom_contrasts(contrasts)
    values = data.values if isinstance(data, CategoricalValues) else data
    return CategoricalValues(values, contrasts, levels, spans_intercept)


def _make_custom_contrasts(contrasts: Any, names: Any = None) -> Any:
    weights = contrasts if isinstance(contrasts, dict) else np.asarray(contrasts, np.float64)
    return ContrastsRegistry.custom(weights, names)


def _define(
    name: str,
    function: Callable[..., Any],
    row_parameter_count: int,
    parameters: str | None = None,
) -> Operation:
    names = inspect.signature(function).parameters if parameters is None else parameters.split()
    return Operation(name, function, tuple(names), row_parameter_count)


def _define_transform(name: str, *state_keys: str) -> Operation:
    function = TRANSFORMS[name]
    parameters = tuple(p for p in inspect.signature(function).parameters if p != "_state")
    return Operation(name, partial(_apply_transform, function), parameters, 1, state_keys)


def _define_operators(
    wrapper: Callable[..., Any] | None, names: dict[type[ast.AST], str]
) -> dict[type[ast.AST], Operation]:
    operations = {}
    for node_type, name in names.items():
        function = getattr(operator, name)
        count = 1 if issubclass(node_type, ast.unaryop) else 2
        function = function if wrapper is None else partial(wrapper, function)
        operations[node_type] = Operation(name, function, ("left", "right")[:count], count)
    return operations


@cache
def _define_ufunc(ufunc: np.ufunc) -> Operation:
    function: Callable[..., Any] = partial(_apply_bitwise, ufunc)
    if "d" * ufunc.nin + "->d" in ufunc.types or ufunc is np.isnan:
        function = partial(_apply_arithmetic, ufunc)
    elif "OO->?" in ufunc.types:  # Comparisons and logical functions.
        function = ufunc
    return Operation(ufunc.__name__, function, ("x1", "x2")[: ufunc.nin], ufunc.nin)


_COLUMN_WISE_TRANSFORMS = (transforms.center, transforms.scale, TRANSFORMS["standardize"])
_SCALE_KEYS = ("ddof", "center", "scale")
_SPLINE_KEYS = ("lower_bound", "upper_bound", "knots")

OPERATORS = (
    _define_operators(
        _apply_arithmetic,
        {
            ast.Add: "add",
            ast.Sub: "sub",
            ast.Mult: "mul",
            ast.Div: "truediv",
            ast.FloorDiv: "floordiv",
            ast.Mod: "mod",
            ast.Pow: "pow",
            ast.USub: "neg",
            ast.UAdd: "pos",
        },
    )
    | _define_operators(
        _apply_bitwise,
        {ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.Invert: "invert"},
    )
    | _define_operators(_compare_equality, {ast.Eq: "eq", ast.NotEq: "ne"})
    | _define_operators(None, {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"})
)

METHODS = {
    "abs": _define("abs", abs, 1),
    "between": _define("between", partial(_call_method, "between"), 3, "self left right inclusive"),
    "clip": _define("clip", _clip_values, 5),
    "fillna": _define("fillna", _fill_missing, 2),
    "isin": _define("isin", _test_membership, 1, "self values"),
    "isna": _define("isna", partial(_call_method, "isna"), 1, "self"),
    "isnull": _define("isna", partial(_call_method, "isna"), 1, "self"),
    "mask": _define("mask", _mask_values, 3),
    "notna": _define("notna", partial(_call_method, "notna"), 1, "self"),
    "notnull": _define("notna", partial(_call_method, "notna"), 1, "self"),
    "round": _define("round", _round_values, 1),
    "where": _define("where", _keep_values, 3),
}

CONTRAST_CLASSES = {
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{
        f"contr.{name}": getattr(ContrastsRegistry, name)
        for name in ("treatment", "SAS", "sum", "helmert", "diff", "poly")
    },
}

CONSTANTS = {
    **{f"np.{name}": getattr(np, name) for name in ("pi", "e", "inf", "nan")},
    **CONTRAST_CLASSES,
    "Treatment": ContrastsRegistry.treatment,
}

_FUNCTIONS = {
    "C": _define("C", _mark_categorical, 1),
    "I": _define("I", transforms.identity, 1),
    "abs": METHODS["abs"],
    "exp10": _define("exp10", partial(_apply_arithmetic, operator.pow, 10.0), 1, "x"),
    "range": _define("range", range, 0, "start stop step"),
    "np.clip": _define("clip", np.clip, 5, "a a_min a_max min max"),
    "np.nan_to_num": _define("nan_to_num", _replace_nonfinite, 1),
    "np.round": METHODS["round"],
    "np.where": _define("np.where", _select_values, 3),
    "contr.custom": _define("contr.custom", _make_custom_contrasts, 0),
    **{name: _define(name, function, 0) for name, function in CONTRAST_CLASSES.items()},
    **{name: _define_transform(name, *_SCALE_KEYS) for name in ("center", "scale", "standardize")},
    **{name: _define_transform(name, *_SPLINE_KEYS) for name in ("bs", "cr", "cs", "cc")},
    "poly": _define_transform("poly", "alpha", "norms2"),
}


def find_function(name: str) -> Operation | None:
    """Return the operation that a name such as "center" or "np.log" calls, if it is allowed."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    target = vars(np).get(name[3:]) if name.startswith("np.") else TRANSFORMS.get(name)
    is_elementwise = isinstance(target, np.ufunc) and target.signature is None and target.nout == 1
    return _define_ufunc(target) if is_elementwise else None
