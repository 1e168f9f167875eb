"""Evaluating an expression tree on a data frame, and tracking the propagation of missing values.

A comparison with NaN gives False, so the values alone do not show which rows are missing. Each
result therefore has a mask, which only an imputing operation clears.
"""

import ast
import builtins
import copy
import inspect
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxlr.formula.expressions import (
    Call,
    Constant,
    Expression,
    ExternalName,
    Node,
    PythonCode,
    Variable,
)
from jaxlr.formula.operations import CategoricalValues
from jaxlr.formula.recipe import Factor

PREDEFINED_NAMES = {**vars(builtins), **TRANSFORMS}
MAX_CAUSE_LENGTH = 300
_IMPUTING_OPERATIONS = {
    *("fillna", "nan_to_num", "isna", "notna", "isnan", "isfinite", "fmin", "fmax"),
    *("np.where", "where", "mask", "and_", "or_"),
}


class MaskedValues(NamedTuple):
    values: Any
    missing: Any  # A boolean for each row, or the scalar np.False_ if no row is missing.


def can_impute(expression: Expression) -> bool:
    return any(call.operation.name in _IMPUTING_OPERATIONS for call in expression.calls) or any(
        isinstance(node, PythonCode) and node.calls_context for node in expression.nodes
    )


def evaluate_factor(
    factor: Factor,
    expression: Expression,
    frame: Any,
    context: Mapping[str, Any],
    state: dict[int, Any],
    *,
    is_fitting: bool,
) -> MaskedValues:
    """Evaluate a factor. If `is_fitting`, store each transform's state in `state[call_site]`.

    Missing values are tracked only if `can_impute(expression)`: otherwise the caller excludes them.
    """
    state = state if is_fitting else copy.deepcopy(state)
    evaluator = _Evaluator(frame, context, state, is_fitting, can_impute(expression))
    try:
        with np.errstate(all="ignore"):
            return evaluator.evaluate_node(expression.root)
    except Exception as error:  # The caller's own functions can raise anything.
        raise make_evaluation_error(factor.expression, error) from error


def make_evaluation_error(subject: str, error: Exception) -> ValueError:
    cause = f"{type(error).__name__}: {error}"
    cause = cause[:MAX_CAUSE_LENGTH] + "..." * (len(cause) > MAX_CAUSE_LENGTH)
    return ValueError(f"In the formula, {subject} cannot be evaluated. {cause}")


class _Evaluator(NamedTuple):
    frame: Any
    context: Mapping[str, Any]
    state: dict[int, Any]
    is_fitting: bool
    tracks_missing: bool

    def evaluate_node(self, node: Node) -> MaskedValues:
        match node:
            case Constant(value):
                return MaskedValues(value, np.False_)
            case Variable(name):
                column = self.frame[name]
                missing = pd.isna(column.array) if self.tracks_missing else np.False_
                return MaskedValues(column, missing if missing.any() else np.False_)
            case ExternalName(name, call_site):
                value = self.context[name] if name in self.context else PREDEFINED_NAMES[name]
                if call_site is not None and _is_stateful(value):
                    value = partial(value, _state=self.state.setdefault(call_site, {}))
                return MaskedValues(value, np.False_)
        arguments = {name: self.evaluate_node(child) for name, child in node.arguments.items()}
        if isinstance(node, Call):
            return self._evaluate_call(node, arguments)
        return self._evaluate_code(node, arguments)

    def _evaluate_call(self, node: Call, arguments: dict[str, MaskedValues]) -> MaskedValues:
        operation, positional_count = node.operation, node.positional_count
        operands = [
            arguments[name]
            for name in operation.parameters[: operation.row_parameter_count]
            if name in arguments
        ]
        if len(operands) > 1:
            _check_shapes([operand.values for operand in operands])
        if operation.name == "xor" and self.is_fitting:
            _check_booleans([operand.values for operand in operands])
        positional = [argument.values for argument in arguments.values()][:positional_count]
        keywords = {name: arguments[name].values for name in list(arguments)[positional_count:]}
        if operation.state_keys and node.call_site is not None:
            keywords["_state"] = self.state.setdefault(node.call_site, {})
            values, missing = operands[0]
            if self.is_fitting and missing.any():  # Fit the state to the observed rows.
                operation.function(values[~missing], *positional[1:], **keywords)
        values = operation.function(*positional, **keywords)
        if isinstance(getattr(values, "dtype", None), pd.BooleanDtype) and not values.hasnans:
            values = values.astype(bool)
        missing = _merge_masks(operands)
        if missing.any() and operation.name in _IMPUTING_OPERATIONS:
            missing = _compute_imputed_mask(operation.name, operands)
        return MaskedValues(values, missing)

    def _evaluate_code(self, node: PythonCode, arguments: dict[str, MaskedValues]) -> MaskedValues:
        code = compile(ast.Expression(node.syntax), "<formula>", "eval")
        missing = _merge_masks(list(arguments.values()))
        names = {
            name: values.values if isinstance(values, CategoricalValues) else values
            for name, (values, _) in arguments.items()
        }
        values = eval(code, dict(names))
        row_shape = (len(self.frame),)
        if np.isscalar(values) or getattr(values, "shape", row_shape)[:1] != row_shape:
            return MaskedValues(values, np.False_)  # A statistic such as x.median().
        if missing.any() and node.calls_context:
            missing = missing & _find_propagated_rows(code, names, arguments, len(self.frame))
        return MaskedValues(values, missing)


def _find_propagated_rows(
    code: Any, names: dict[str, Any], arguments: dict[str, MaskedValues], row_count: int
) -> Any:
    """Return the rows in which a context function propagates missing values, or True for all.

    The function is called again on nullable columns, where a comparison with NA gives NA.
    """
    try:
        nullable_columns = {
            name: pd.Series(names[name]).convert_dtypes().mask(argument.missing)
            for name, argument in arguments.items()
            if argument.missing.any()
        }
        is_missing = np.asarray(pd.isna(eval(code, names | nullable_columns)))
    except Exception:  # A function that fails on NA does not impute it.
        return np.True_
    if is_missing.shape[:1] != (row_count,):
        return np.True_
    return is_missing.reshape(row_count, -1).any(axis=1)


def _merge_masks(operands: list[MaskedValues]) -> Any:
    return reduce(np.logical_or, (operand.missing for operand in operands), np.False_)


def _compute_imputed_mask(name: str, operands: list[MaskedValues]) -> Any:
    """Return the rows that are still missing after one of `_IMPUTING_OPERATIONS`."""

    def is_true(operand: MaskedValues) -> Any:
        return np.where(pd.isna(operand.values), False, operand.values).astype(bool)

    if any(np.ndim(operand.values) > 1 for operand in operands):
        return _merge_masks(operands)
    match name, operands:
        case "fillna", [values, fill]:
            return np.where(pd.isna(values.values), fill.missing, values.missing)
        case (("fmin" | "fmax"), [left, right]):
            left_nan, right_nan = (np.asarray(pd.isna(v.values)) for v in operands)
            both_nan = left_nan & right_nan
            return (left.missing & ~left_nan) | (right.missing & ~right_nan) | both_nan
        case (("and_" | "or_"), _):  # False & NA is False, and True | NA is True.
            is_decisive = [~v.missing & (is_true(v) == (name == "or_")) for v in operands]
            return _merge_masks(operands) & ~(is_decisive[0] | is_decisive[1])
        case "np.where", [condition, left, right]:
            return condition.missing | np.where(is_true(condition), left.missing, right.missing)
        case (("where" | "mask"), [values, condition, *others]):
            is_kept = is_true(condition) == (name == "where")
            other_missing = others[0].missing if others else np.True_
            return condition.missing | np.where(is_kept, values.missing, other_missing)
    return operands[0].missing & np.asarray(pd.notna(operands[0].values))


def _is_stateful(function: Any) -> bool:
    """Return whether a function follows formulaic's protocol for a stateful transform."""
    wrapped = getattr(function, "__wrapped__", None)
    return callable(wrapped) and "_state" in inspect.signature(wrapped).parameters


def _check_shapes(operands: list[Any]) -> None:
    arrays = (value for value in operands if isinstance(value, pd.Series | np.ndarray))
    if len(shapes := {array.shape for array in arrays} - {()}) > 1:
        raise ValueError(f"The operands have different shapes: {sorted(shapes)}.")


def _check_booleans(operands: list[Any]) -> None:
    if any(getattr(value, "dtype", np.dtype(type(value))).kind != "b" for value in operands):
        raise TypeError("^ is the exclusive or of booleans. For a power, write **.")
