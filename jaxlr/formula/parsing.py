"""Reading the arguments of `fit_formula`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlr.core.families.registry import get_family
from jaxlr.core.shape_validation import check_row_values
from jaxlr.formula import frames, variables
from jaxlr.formula.design_matrix import fit_design_spec
from jaxlr.formula.evaluation import PREDEFINED_NAMES, evaluate_factor
from jaxlr.formula.expressions import Expression, parse_factor
from jaxlr.formula.missing import (
    MissingMasks,
    check_complete,
    find_missing_values,
    find_unimputed_values,
)
from jaxlr.formula.offset import compute_training_offset
from jaxlr.formula.recipe import INTERCEPT, DesignSpec, Factor, FormulaSource, OffsetTerm
from jaxlr.formula.response import RESPONSE_FUNCTIONS, check_response, evaluate_response
from jaxlr.formula.terms import parse_formula
from jaxlr.host.errors import format_items
from jaxlr.host.validation.arrays import drop_stored_index, read_vector, squeeze_column, to_numpy
from jaxlr.host.validation.features import FeatureMatrix


class FormulaData(NamedTuple):
    X: FeatureMatrix
    y: Any
    weights: Any
    offset: Any
    intercept: bool
    source: FormulaSource
    folds: Any


def read_formula(
    formula: str,
    data: Any,
    missing: str,
    context: Mapping[str, Any],
    row_arguments: dict[str, Any],
    is_penalized: bool = False,
    family: Any = None,
) -> FormulaData:
    """Return the arguments of `fit`, in the rows that have no missing value.

    Args:
        row_arguments: weights, offset, and groups or cv. Each is None, a column name, or one
            value for each row.
    """
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}.')
    family = None if family is None else get_family(family)
    table = frames.read_table(data, **row_arguments)
    column_names = {key: name for key, name in row_arguments.items() if isinstance(name, str)}
    dot_columns = [c for c in drop_stored_index(table).columns if c not in column_names.values()]
    response, terms, offset_factor = parse_formula(formula, dot_columns, "offset" not in context)
    if offset_factor is not None and row_arguments.get("offset") is not None:
        raise ValueError(
            f"The formula has offset({offset_factor.expression}), and offset= is not None. To use "
            "their sum, remove offset= and add its column to the formula as offset(column)."
        )
    response_context = {**RESPONSE_FUNCTIONS, **context}
    response_expressions = _parse_factors([response], table, response_context)
    expressions = _parse_factors([factor for term in terms for factor in term], table, context)
    offset_expressions = _parse_factors([offset_factor] if offset_factor else [], table, context)
    all_expressions = response_expressions | expressions | offset_expressions

    frame = frames.read_columns(table, _list_variables(all_expressions))
    row_values = _read_row_arguments(row_arguments, table)
    masks = _find_missing_variables(frame, all_expressions, response_context)
    for key, mask in find_missing_values(row_values).items():
        name = column_names.get(key, key)
        masks[name] = masks.get(name, False) | mask
    row_mask = _select_complete_rows(masks, len(frame), missing)
    frame, row_values = (each[row_mask].reset_index(drop=True) for each in (frame, row_values))

    row_indices = np.flatnonzero(row_mask)
    y, trial_counts = evaluate_response(
        response, response_expressions[response], frame, response_context, family, row_indices
    )
    weights, frequency_weights = row_values.get("weights"), None
    if trial_counts is not None:
        frequency_weights = None if weights is None else read_vector("weights", weights)
        weights = trial_counts * (1 if frequency_weights is None else frequency_weights)
    if not row_mask.all():
        check_response(y, weights, family, row_indices)

    offset_term = offset_factor and OffsetTerm(
        expression=offset_factor.expression, variables=_list_variables(offset_expressions)
    )
    unfitted_spec = DesignSpec(
        text=formula,
        outcome=response.expression,
        terms=terms,
        columns={},
        variables=_list_variables(expressions),
        categories={},
        booleans=[],
        levels={},
        state={},
        offset=offset_term or column_names.get("offset"),
        row_wise=True,
        context=_select_used_context(context, expressions | offset_expressions),
    )
    # With counts or a penalty, a level that occurs in one row can have a finite coefficient.
    allows_saturation = is_penalized or trial_counts is not None
    spec, X, predictors = fit_design_spec(
        unfitted_spec, frame[unfitted_spec.variables], allows_saturation
    )
    offset = row_values.get("offset")
    if (offset_spec := spec.build_offset_spec()) is not None:
        offset = compute_training_offset(offset_spec, frame, row_indices)
    groups = row_values.get("groups")
    source = FormulaSource(spec, table, row_mask, predictors, groups, frequency_weights)
    return FormulaData(X, y, weights, offset, INTERCEPT in terms, source, row_values.get("cv"))


def _find_missing_variables(
    frame: Any, expressions: Mapping[Factor, Expression], context: Mapping[str, Any]
) -> MissingMasks:
    def compute_mask(factor: Factor) -> Any:
        expression = expressions[factor]
        types = variables.infer_types(frame[expression.variables], expressions)
        columns = variables.convert_frame(frame, types, expressions)
        return evaluate_factor(factor, expression, columns, context, {}, is_fitting=True).missing

    return find_unimputed_values(frame, expressions, compute_mask)


def _select_complete_rows(masks: MissingMasks, row_count: int, missing: str) -> Any:
    if missing == "raise":
        check_complete(masks, 'Impute them, or pass missing="drop" to exclude those rows.')
    row_mask = ~np.any([np.zeros(row_count, bool), *masks.values()], axis=0)
    if not row_mask.any():
        raise ValueError("The data have no complete rows. Check the columns that the formula uses.")
    return row_mask


def _select_used_context(
    context: Mapping[str, Any], expressions: Mapping[Factor, Expression]
) -> dict[str, Any]:
    used_names = {name for expression in expressions.values() for name in expression.external_names}
    return {name: value for name, value in context.items() if name in used_names}


def _list_variables(expressions: Mapping[Factor, Expression]) -> list[str]:
    return list(dict.fromkeys(name for value in expressions.values() for name in value.variables))


def _parse_factors(
    factors: list[Factor], table: Any, context: Mapping[str, Any]
) -> dict[Factor, Expression]:
    """Parse the factors, and raise on a name that is neither a column nor in `context`."""
    columns, context_names = frozenset(table.columns), frozenset(context)
    expressions = {}
    for factor in factors:
        try:
            expression = expressions[factor] = parse_factor(factor, columns, context_names)
        except (SyntaxError, RecursionError) as error:
            message = f"In the formula, {factor.expression} cannot be parsed. {error}"
            raise ValueError(message) from error
        unknown_names = [name for name in expression.variables if name not in columns]
        for name in expression.external_names:
            if name not in context and name not in PREDEFINED_NAMES:
                unknown_names.append(name)
            elif _get_length(context.get(name)) == len(table):
                raise ValueError(f"context[{name!r}] has a value for each row. Make it a column.")
        if unknown_names:
            remedy = "Pass your own functions and constants as context={...}."
            if unknown_names[0] == "offset":
                remedy = 'An offset must be a whole term with one argument: "y ~ x + offset(z)".'
            raise ValueError(
                f"The formula uses {unknown_names[0]!r}, but the data have only "
                f"{format_items('column', table.columns)}. {remedy}"
            )
    return expressions


def _get_length(value: Any) -> int | None:
    """Return the length of a list or an array, or None for any other value."""
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _read_row_arguments(row_arguments: dict[str, Any], table: Any) -> Any:
    """Return a pandas frame with a column for each argument that is not None."""

    def read_values(name: str, values: Any) -> Any:
        if isinstance(values, str):
            return frames.read_columns(table, [values])[values]
        array = squeeze_column(to_numpy(name, values))
        check_row_values(name, array, len(table))
        return frames.convert_byte_order(array)

    columns = {name: read_values(name, v) for name, v in row_arguments.items() if v is not None}
    return pd.DataFrame(columns, pd.RangeIndex(len(table)))
