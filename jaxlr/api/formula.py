"""`fit_formula` and `fit_formula_path`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxlr.api.fit import fit
from jaxlr.api.model import Model
from jaxlr.api.path import Path
from jaxlr.api.path_fitting import fit_path
from jaxlr.core.shape_validation import check_bounds_pair
from jaxlr.formula.recipe import FormulaSource
from jaxlr.host.errors import format_items, require_extra
from jaxlr.host.validation.arrays import read_vector
from jaxlr.host.validation.folds import is_fold_count
lazy from jaxlr.formula.parsing import FormulaData


def fit_formula(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    groups: Any = None,
    missing: str = "raise",
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Fit a formula such as "y ~ a * b + C(g)" to a pandas, polars or Arrow table.

    Args:
        weights: A column's name, or a value for each row of the data.
        offset: Likewise. A named column is also read from the data at prediction. Alternatively,
            write terms such as offset(log(n)), which are summed and evaluated at prediction.
        groups: Likewise. They make clustered standard errors the model's default.
        missing: "raise", or "drop" to omit the rows with a missing value that the fit would use.
        context: Your own functions and constants, by the names that the formula uses.
        options: Those of `fit`, except `intercept`: write "y ~ 0 + a" for none. A dict for
            `l1`, `l2` or a bound can name terms as well as columns.
    """
    if options.get("distributed"):
        raise ValueError(
            "Each process would estimate its own levels and knots. Build X, and use jaxlr.fit."
        )
    is_penalized = bool(options.get("firth")) or any(
        _has_positive_value(name, options.get(name, 0)) for name in ("l1", "l2")
    )
    row_arguments = {"weights": weights, "offset": offset, "groups": groups}
    parsed = _read_formula(formula, data, missing, context, row_arguments, is_penalized, options)
    X = parsed.X
    if options.get("devices") is not None:  # Only a dense X can be split among devices.
        X = X._replace(values=X.get_dense_block(slice(None)))
    model = fit(X, parsed.y, **_build_fit_options(parsed, options, ("l1", "l2")))
    return _attach_formula(model, parsed.source)


def fit_formula_path(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    cv: Any = None,
    missing: str = "raise",
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Path:
    """Fit a formula at a sequence of penalties. Each model predicts from a table.

    Args:
        cv: A number of folds, a column's name, or a fold label for each row of the data. Levels,
            knots and other transforms are estimated once, from all rows.
        options: Those of `fit_path`, except `intercept`. A dict for `penalty_factors` can name
            terms as well as columns.

    The other arguments are those of `fit_formula`.
    """
    if unknown_names := sorted(options.keys() & {"groups", "l1", "l2", "firth"}):
        raise TypeError(
            f"fit_formula_path does not take {', '.join(unknown_names)}. Set its penalties with "
            "alphas, l1_ratio and penalty_factors, and keep a group's rows in one fold with cv."
        )
    has_fold_column = cv is not None and (isinstance(cv, str) or not is_fold_count(cv))
    row_arguments = {"weights": weights, "offset": offset, "cv": cv if has_fold_column else None}
    parsed = _read_formula(formula, data, missing, context, row_arguments, True, options)
    options = _build_fit_options(parsed, options, ("penalty_factors",))
    path = fit_path(parsed.X, parsed.y, cv=parsed.folds if has_fold_column else cv, **options)
    return replace(path, models=[_attach_formula(model, parsed.source) for model in path.models])


def _has_positive_value(name: str, penalty: Any) -> bool:
    values = penalty.values() if isinstance(penalty, Mapping) else [penalty]
    return any(read_vector(name, value).any() for value in values)


def _read_formula(
    formula: str,
    data: Any,
    missing: str,
    context: Mapping[str, Any] | None,
    row_arguments: dict[str, Any],
    is_penalized: bool,
    options: dict[str, Any],
) -> FormulaData:
    if "intercept" in options:
        raise TypeError('The formula decides the intercept. For none, write "y ~ 0 + ...".')
    with require_extra("formula"):
        from jaxlr.formula.parsing import read_formula

    return read_formula(
        formula, data, missing, context or {}, row_arguments, is_penalized, options.get("family")
    )


def _build_fit_options(
    parsed: FormulaData, options: dict[str, Any], penalty_names: tuple[str, ...]
) -> dict[str, Any]:
    columns = parsed.source.design_spec.columns
    penalties = {
        name: _expand_terms(name, options[name], columns)
        for name in penalty_names
        if name in options
    }
    if (bounds := options.get("bounds")) is not None:
        check_bounds_pair(bounds)
        options = options | {
            "bounds": tuple(_expand_terms("bounds", each, columns) for each in bounds)
        }
    row_options = {"weights": parsed.weights, "offset": parsed.offset}
    return options | penalties | row_options | {"intercept": parsed.intercept}


def _expand_terms(name: str, penalty: Any, term_columns: Mapping[str, list[str]]) -> Any:
    """In a mapping, replace each term by its columns. A column's own entry takes precedence."""
    if not isinstance(penalty, Mapping):
        return penalty
    columns = {column for each in term_columns.values() for column in each}
    if unknown_keys := [key for key in penalty if key not in columns and key not in term_columns]:
        raise ValueError(
            f"{name} has {format_items('key', unknown_keys)}, which the formula has no term or "
            f"column for. It has {format_items('term', list(term_columns))}."
        )
    expanded = {c: value for key, value in penalty.items() for c in term_columns.get(key, [])}
    return expanded | {key: value for key, value in penalty.items() if key in columns}


def _attach_formula(model: Model, source: FormulaSource) -> Model:
    if (training := model._training) is not None:
        # The index of y numbers the fitted rows. The caller's index is in source.table.
        training = training._replace(dataset=replace(training.dataset, index=None), source=source)
    return replace(
        model,
        dropped_rows=int((~source.row_mask).sum()),
        _recipe=source.design_spec,
        _training=training,
    )
