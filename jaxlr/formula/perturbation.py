"""The change in X, through all terms of a formula, for a change in one variable."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlr.formula import design_matrix, encoding
from jaxlr.formula.evaluation import evaluate_factor
from jaxlr.formula.expressions import Call, Variable, parse_factors
from jaxlr.formula.recipe import FormulaSource
from jaxlr.host.validation.arrays import FloatArray

_RELATIVE_STEP = 1e-6


class Perturbation(NamedTuple):
    name: str
    X: FloatArray
    dX: FloatArray
    is_discrete: bool  # Whether dX is a difference between two levels, or else a derivative.


def build_perturbations(
    source: FormulaSource, name: str, X: FloatArray, discrete: bool
) -> Iterator[Perturbation]:
    """Yield the difference of each level from the reference, or a derivative for a number."""
    column = source.frame[name]
    if (levels := _find_levels(source, name)) is not None:
        yield from _compute_level_differences(source, name, levels)
    elif column.dtype.kind == "b" or (
        discrete and column.dtype.kind in "iuf" and column.dropna().isin([0, 1]).all()
    ):
        (difference,) = _compute_level_differences(source, name, [0, 1])
        yield difference._replace(name=name)
    else:
        yield Perturbation(name, X, _compute_derivative(source, name, X), False)


def _find_levels(source: FormulaSource, name: str) -> list[Any] | None:
    """Return a categorical variable's levels with the reference first, or None for a number."""
    spec, column = source.design_spec, source.frame[name]
    for factor, expression in parse_factors(spec).items():
        node = expression.root
        # C(g), and C(g.fillna(...)), have the values of g as their levels.
        while isinstance(node, Call) and node.operation.name in ("C", "I", "fillna"):
            node = node.arguments[node.operation.parameters[0]]
        if isinstance(node, Variable) and node.name == name and factor.expression in spec.levels:
            levels = list(spec.levels[factor.expression])
            state = spec.state.get(factor.expression, {})
            values, _ = evaluate_factor(
                factor, expression, source.frame, spec.context, state, is_fitting=False
            )
            values = encoding.normalize_values(factor, values, len(column))
            contrasts = getattr(values, "contrasts", None)
            levels.insert(0, levels.pop(encoding.find_reference_index(factor, contrasts, levels)))
            return levels
    if column.dtype.kind in "biufMm":
        return None
    return list(column.astype("category").cat.remove_unused_categories().cat.categories.tolist())


def _build_with_values(source: FormulaSource, name: str, values: Any) -> FloatArray:
    frame = source.frame.copy(deep=False)
    frame[name] = values
    X = design_matrix.build_design_matrix(source.design_spec, frame)
    X.check_finite()
    return np.asarray(X.get_dense_block(slice(None)), np.float64)


def _compute_level_differences(
    source: FormulaSource, name: str, levels: list[Any]
) -> Iterator[Perturbation]:
    column = source.frame[name]
    observed = set(column.dropna().unique().tolist())

    def build_at_level(level: Any) -> FloatArray:
        # A level that only imputation produces may not have the variable's type.
        is_imputed = column.hasnans and level not in observed
        values = pd.Series([None if is_imputed else level]).repeat(len(column))
        return _build_with_values(source, name, values.array)

    reference_X = build_at_level(levels[0])
    for level in levels[1:]:
        dX = build_at_level(level) - reference_X
        yield Perturbation(f"{name}[T.{level}]", reference_X, dX, True)


def _compute_derivative(source: FormulaSource, name: str, X: FloatArray) -> FloatArray:
    """Return dX / d(variable) by central differences: per day for times, and 0 where it is missing.

    The differences stay within the data's range, and are short near 0, as log(x) requires.
    """
    column = source.frame[name]
    is_time = column.dtype.kind in "Mm"
    x = (column.astype(np.int64).where(column.notna()) if is_time else column).to_numpy(np.float64)
    scale, minimum, maximum = np.nanstd(x) or 1.0, np.nanmin(x), np.nanmax(x)
    step = _RELATIVE_STEP * np.where(x == 0, scale, np.clip(np.abs(x), 1e-3 * scale, scale))
    if is_time:  # Each step is a whole number of ticks that float64 resolves.
        step = 4 * np.ceil(np.maximum(step / 4, np.spacing(np.abs(x))))

    def compute_difference(
        source: FormulaSource, x: FloatArray, step: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        endpoints = np.maximum(x - step, minimum), np.minimum(x + step, maximum)
        below, above = (
            _build_with_values(source, name, _convert_ticks(end, column) if is_time else end)
            for end in endpoints
        )
        return above - below, np.nan_to_num(endpoints[1] - endpoints[0])

    difference, interval_length = compute_difference(source, x, step)
    derivatives = difference / np.where(interval_length > 0, interval_length, 1)[:, None]
    expressions = parse_factors(source.design_spec)
    factors = {factor for factor, value in expressions.items() if name in value.variables}
    is_dependent = design_matrix.find_dependent_columns(source.design_spec, factors)
    is_varying = np.ptp(X[~np.isnan(x)], axis=0) > 0
    is_step_function = is_dependent & is_varying & ~derivatives.any(axis=0)

    # At a jump, or at sqrt(0), the largest difference quotient depends on the step.
    rows = np.abs(derivatives).argmax(axis=0)
    subset = source._replace(frame=source.frame.iloc[rows].reset_index(drop=True))
    difference, interval_length = compute_difference(subset, x[rows], step[rows] / 4)
    expected = np.diagonal(derivatives[rows]) * interval_length
    if is_step_function.any() or not np.allclose(np.diagonal(difference), expected, 0.1, 0):
        raise ValueError(
            f"The formula is not differentiable in {name!r}: a term is discontinuous, or has an "
            "unbounded derivative. Make that term a column of the data, or pass the other "
            "variables to marginal_effects."
        )
    if is_time:
        derivatives *= np.timedelta64(1, "D") / np.timedelta64(1, column.dt.unit)
    return derivatives


def _convert_ticks(ticks: FloatArray, template: Any) -> Any:
    """Return counts of `template`'s time unit as a column of its type. NaN becomes NaT."""
    times = pd.Series(ticks.astype(f"{template.dtype.kind}8[{template.dt.unit}]"))
    timezone = getattr(template.dtype, "tz", None)
    return times if timezone is None else times.dt.tz_localize("UTC").dt.tz_convert(timezone)
