"""Encoding evaluated factors as the columns of X, with formulaic's contrasts and interactions."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues, Formula, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.parser import types
from formulaic.transforms import C, ContrastsRegistry

from jaxlr.formula.evaluation import make_evaluation_error
from jaxlr.formula.operations import CategoricalValues
from jaxlr.formula.recipe import Factor
from jaxlr.host.errors import MAX_LISTED_VALUES, format_items

# The two endings of the error for a value that is not among a factor's levels.
UNLISTED_LEVEL_MESSAGE = "is not among its levels. List every level"
UNSEEN_LEVEL_MESSAGE = "was not in the training data. Drop or recode such rows"

_MIN_SPARSE_LEVEL_COUNT, _MIN_LEVELS_PER_FACTOR, _MIN_SPARSE_ELEMENT_COUNT = 64, 8, 2**21
_CATEGORICAL = types.Factor.Kind.CATEGORICAL
_PLACEHOLDER = re.compile("\x1f[0-9]+\x1f")


class EncodedTerms(NamedTuple):
    table: Any  # A pandas frame or a sparse matrix, with the intercept's column if there is one.
    column_names: list[list[str]]  # For each term.
    levels: dict[str, list[Any]]  # Of the categorical factors that formulaic's own transforms made.


def normalize_values(factor: Factor, values: Any, row_count: int) -> Any:
    """Return a float vector, CategoricalValues, or several columns in one of formulaic's types."""
    is_categorical = isinstance(values, CategoricalValues)
    column = values.values if is_categorical else values
    if not is_categorical and (isinstance(values, FactorValues | dict) or np.ndim(values) == 2):
        return values
    if np.ndim(column) == 0:
        column = np.full(row_count, column)
    if np.shape(column) != (row_count,):
        raise ValueError(
            f"In the formula, {factor.expression} has shape {np.shape(column)}, but must have one "
            f"value for each of the {row_count} rows."
        )
    column = column if isinstance(column, pd.Series) else pd.Series(column)
    if is_categorical:
        values = values._replace(values=column)
        return _parse_date_levels(values) if column.dtype.kind == "M" else values
    if column.dtype.kind in "Mmc":
        raise TypeError(
            f"Column {factor.expression!r} holds "
            f"{'complex numbers' if column.dtype.kind == 'c' else 'times'}. Convert it to a "
            f"number, or write C({factor.expression})."
        )
    if pd.api.types.is_numeric_dtype(column.dtype):
        return column.to_numpy(np.float64, na_value=np.nan)
    return CategoricalValues(column)


def _parse_date_levels(categorical: CategoricalValues) -> CategoricalValues:
    """Read the levels and the reference of a date column, which a formula gives as text."""
    contrasts, levels = categorical.contrasts, categorical.levels
    timezone = getattr(categorical.values.dtype, "tz", None)

    def parse_date(value: Any) -> Any:
        return pd.Timestamp(value, tz=timezone) if isinstance(value, str) else value

    if isinstance(contrasts, ContrastsRegistry.treatment):
        contrasts = dataclasses.replace(contrasts, base=parse_date(contrasts.base))
    levels = None if levels is None else list(map(parse_date, levels))
    return categorical._replace(contrasts=contrasts, levels=levels)


def find_levels(factor: Factor, categorical: CategoricalValues) -> list[Any]:
    """Return the levels given to `C`, or else those that occur, in category or sorted order."""
    if categorical.levels is None:
        column = categorical.values.astype("category").cat.remove_unused_categories()
        return list(column.cat.categories.tolist())
    levels = pd.Index(categorical.levels, tupleize_cols=False)
    if not levels.is_unique:
        raise ValueError(f"In {factor.expression}, levels has a duplicate. List each level once.")
    return list(levels.tolist())


def find_reference_index(factor: Factor, contrasts: Any, levels: list[Any]) -> int:
    """Return the index of the level that treatment coding omits, or 0 for other contrasts."""
    if not isinstance(contrasts, ContrastsRegistry.treatment):
        return 0
    try:
        coded_levels = set(contrasts.get_coding_column_names(levels))
    except ValueError:
        raise ValueError(
            f"In {factor.expression}, the reference {contrasts.base!r} is not among the "
            f"{format_items('level', levels, limit=MAX_LISTED_VALUES)}. Pass one of them."
        ) from None
    return next(index for index, level in enumerate(levels) if level not in coded_levels)


def compute_level_codes(factor: Factor, column: Any, levels: list[Any], message: str) -> Any:
    """Return each row's index in `levels`. formulaic would treat an unseen level as a reference."""
    codes, unique_values = pd.factorize(column, use_na_sentinel=False)
    indices = {level: index for index, level in enumerate(levels)}
    values = unique_values.tolist()
    if unknown_levels := [value for value in values if value not in indices]:
        description = format_items("level", unknown_levels, limit=MAX_LISTED_VALUES)
        raise ValueError(f"In {factor.expression}, {description} {message}.")
    return np.array([indices[value] for value in values], np.intp)[codes]


def encode_terms(
    terms: list[list[Factor]],
    values: Mapping[Factor, Any],
    levels: Mapping[str, list[Any]],
    row_count: int,
    message: str,
) -> EncodedTerms:
    """Encode results of `normalize_values`. `message` ends the error for an unknown level."""
    placeholders = {factor: f"\x1f{index}\x1f" for index, factor in enumerate(values)}
    context, encoder_state = {}, {}
    for factor, value in values.items():
        factor_levels = levels.get(factor.expression)
        if isinstance(value, CategoricalValues):
            value = _encode_categorical(factor, value, levels[factor.expression], message)
        elif factor_levels is not None:
            compute_level_codes(factor, pd.Series(np.asarray(value)), factor_levels, message)
            encoder_state[placeholders[factor]] = (_CATEGORICAL, {"categories": factor_levels})
        context[placeholders[factor]] = value
    formula = Formula.from_spec(
        [
            types.Term(
                types.Factor(placeholders[factor], eval_method="lookup")
                if factor in placeholders
                else types.Factor(factor.expression, eval_method="literal")
                for factor in term
            )
            for term in terms
        ],
        ordering="none",
    )
    # A NaN is reported later, with its row and column, by the fit or the prediction.
    output = "sparse" if _has_large_factors(len(values), levels, row_count) else "pandas"
    spec = ModelSpec(formula, na_action="ignore", encoder_state=encoder_state, output=output)
    try:
        with np.errstate(all="ignore"):
            matrix = spec.get_model_matrix(pd.DataFrame(index=range(row_count)), context=context)
    except (FormulaicError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise make_evaluation_error("the contrasts or interactions", error) from error

    expressions = {placeholder: factor.expression for factor, placeholder in placeholders.items()}
    column_names = [
        [_PLACEHOLDER.sub(lambda m: expressions.get(m[0], m[0]), name) for name in part.columns]
        for part in matrix.model_spec.structure
    ]
    new_levels = {
        expressions[placeholder]: list(state["categories"])
        for placeholder, (_, state) in matrix.model_spec.encoder_state.items()
        if "categories" in state and expressions[placeholder] not in levels
    }
    return EncodedTerms(matrix.__wrapped__, column_names, new_levels)


def _has_large_factors(factor_count: int, levels: Mapping[str, list[Any]], row_count: int) -> bool:
    """Return whether a sparse X is faster and smaller than a dense one."""
    level_count = sum(map(len, levels.values()))
    has_many_levels = level_count >= max(
        _MIN_SPARSE_LEVEL_COUNT, _MIN_LEVELS_PER_FACTOR * factor_count
    )
    return has_many_levels and level_count * row_count >= _MIN_SPARSE_ELEMENT_COUNT


@dataclasses.dataclass(eq=False)
class _Level:
    """A wrapper for a level, because formulaic drops a string that starts with two underscores."""

    value: Any

    def __str__(self) -> str:
        return format(self.value)

    def __bool__(self) -> bool:
        # formulaic's reuse of an encoded factor, and so the columns, depend on this.
        return bool(self.value)


def _encode_categorical(
    factor: Factor, categorical: CategoricalValues, levels: list[Any], message: str
) -> Any:
    codes = compute_level_codes(factor, categorical.values, levels, message)
    contrasts, labels = categorical.contrasts, levels
    if contrasts is None or type(contrasts) in vars(ContrastsRegistry).values():
        labels = [_Level(level) for level in levels]
        if isinstance(contrasts, ContrastsRegistry.treatment):
            reference = labels[find_reference_index(factor, contrasts, levels)]
            contrasts = dataclasses.replace(contrasts, base=reference)
    column = pd.Series(pd.Categorical.from_codes(codes, pd.Index(labels, tupleize_cols=False)))
    return C(column, contrasts, spans_intercept=categorical.spans_intercept)
