"""Evaluating the left-hand side of a formula."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms import ContrastsRegistry

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.formula import encoding, variables
from jaxlr.formula.evaluation import evaluate_factor
from jaxlr.formula.expressions import Expression
from jaxlr.formula.operations import CategoricalValues
from jaxlr.formula.recipe import Factor
from jaxlr.host.validation.arrays import FloatArray, IndexArray, to_numbers
from jaxlr.host.validation.fit_arguments import find_active_rows, read_weights
from jaxlr.host.validation.response import compute_finite_range, read_raw_response
from jaxlr.host.validation.response_encoders import get_response_encoder

RESPONSE_FUNCTIONS = {"cbind": lambda *counts: counts}


class FormulaResponse(NamedTuple):
    y: Any
    trial_counts: FloatArray | None = None  # With cbind, the total of which y is a proportion.


def evaluate_response(
    factor: Factor,
    expression: Expression,
    frame: Any,
    context: Mapping[str, Any],
    family: BaseFamily | None,
    row_indices: IndexArray,
) -> FormulaResponse:
    """Return y in the form that `fit` takes.

    Args:
        family: None if y selects the family.
        row_indices: The position in the caller's data of each row of `frame`, for error messages.
    """
    if factor.method == "lookup":
        y = frame[factor.expression]
    else:
        types = variables.infer_types(frame[expression.variables], {factor: expression})
        frame = variables.convert_frame(frame, types, {factor: expression})
        y = evaluate_factor(factor, expression, frame, context, {}, is_fitting=True).values
    if isinstance(y, CategoricalValues):
        is_ordinal = family is not None and family.response_type is ResponseType.ORDINAL
        y = _order_classes(factor, encoding.normalize_values(factor, y, len(frame)), is_ordinal)
    elif isinstance(y, tuple):
        _check_binary_family(factor, family)
        return _convert_counts(factor, y, row_indices)
    elif isinstance(y, FactorValues):
        y = y.copy()  # The proxy delegates the call, so the copy is a plain array.
    return FormulaResponse(y)


def check_response(
    y: Any, weights: Any, family: BaseFamily | None, row_indices: IndexArray
) -> None:
    """Raise any error that `fit` would for y, but with `row_indices` as the row numbers."""
    response = read_raw_response(y)._replace(
        format_location=lambda index: f" in row {row_indices[index]}"
    )
    if response.values.shape != row_indices.shape:
        return
    if response.values.dtype.kind == "f":
        compute_finite_range(response)
    weights = read_weights(weights, len(row_indices))
    active_mask = None if weights is None else find_active_rows(weights)
    get_response_encoder(family).encode_response(response, active_mask)


def _check_binary_family(factor: Factor, family: BaseFamily | None) -> None:
    if family is not None and family.response_type is not ResponseType.BINARY:
        raise ValueError(
            f"{factor.expression} counts the successes and failures of a binary outcome, but "
            f'family={family.name!r} is not binary. Use family="binomial", "probit" or "cloglog", '
            "or write a response of one column."
        )


def _convert_counts(factor: Factor, columns: tuple, row_indices: IndexArray) -> FormulaResponse:
    """Convert the columns of cbind to the proportion of successes and the trial count."""
    requirement = f"{factor.expression} must give successes and failures"
    if len(columns) != 2:
        raise ValueError(f"{requirement}, but its column count is {len(columns)}.")
    counts = np.column_stack([np.broadcast_to(column, len(row_indices)) for column in columns])
    counts = to_numbers(factor.expression, counts).astype(np.float64)
    if not (is_valid := (np.isfinite(counts) & (counts >= 0)).all(axis=1)).all():
        row = np.argmin(is_valid)
        raise ValueError(
            f"{requirement}, finite and none negative, but gives {counts[row, 0]:g} and "
            f"{counts[row, 1]:g} in row {row_indices[row]}."
        )
    trial_counts = counts.sum(axis=1)
    y = np.divide(counts[:, 0], trial_counts, np.zeros(len(counts)), where=trial_counts > 0)
    return FormulaResponse(y, trial_counts)


def _order_classes(factor: Factor, categorical: CategoricalValues, is_ordinal: bool) -> Any:
    """Return the result of `C` as a column. If `C` sets an order, the reference is first."""
    contrasts = categorical.contrasts
    if contrasts is None and categorical.levels is None:
        return categorical.values
    if contrasts is not None and is_ordinal:
        raise ValueError(
            f"The outcome {factor.expression} has contrasts, but ordinal classes have no reference "
            "level. List them from lowest to highest, as in C(y, levels=[...])."
        )
    if not isinstance(contrasts, ContrastsRegistry.treatment | None):
        raise ValueError(
            f"The outcome {factor.expression} has contrasts, which only a predictor can use. "
            "Order its classes with levels=[...] or Treatment(reference)."
        )
    levels = encoding.find_levels(factor, categorical)
    levels.insert(0, levels.pop(encoding.find_reference_index(factor, contrasts, levels)))
    codes = encoding.compute_level_codes(
        factor, categorical.values, levels, encoding.UNLISTED_LEVEL_MESSAGE
    )
    return pd.Series(pd.Categorical.from_codes(codes, levels, ordered=True))
