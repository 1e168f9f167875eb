"""Fitting a DesignSpec to the training rows of a data frame, and building X for any rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.formula import encoding, missing, variables
from jaxlr.formula.evaluation import MaskedValues, evaluate_factor
from jaxlr.formula.expressions import Expression, depends_on_rows, parse_factors
from jaxlr.formula.operations import CategoricalValues
from jaxlr.formula.recipe import INTERCEPT, DesignSpec, Factor, VariableType
from jaxlr.host.validation.features import FeatureMatrix, read_features

# A factor with more levels than this, and than half of the rows, is rejected as an identifier.
MIN_IDENTIFIER_LEVEL_COUNT = 100
# The threshold instead for a factor inside C(...), or if `allows_saturation`.
MAX_INTENDED_LEVEL_COUNT = 1000
MAX_PROBED_COLUMN_COUNT = 8

type Expressions = Mapping[Factor, Expression]


def fit_design_spec(
    unfitted_spec: DesignSpec, frame: Any, allows_saturation: bool
) -> tuple[DesignSpec, FeatureMatrix, Any]:
    """Fit the types, levels and transforms of a spec. Return it, X, and the converted `frame`.

    Args:
        allows_saturation: Whether a factor with one level for each row can have finite estimates.
    """
    expressions, row_count = parse_factors(unfitted_spec), len(frame)
    types = variables.infer_types(frame, expressions)
    frame = variables.convert_frame(frame, types, expressions)
    values, levels, states = {}, {}, {}
    for factor, expression in expressions.items():
        if factor.method == "literal":
            continue
        state: dict[int, Any] = {}
        result = evaluate_factor(
            factor, expression, frame, unfitted_spec.context, state, is_fitting=True
        )
        values[factor] = encoding.normalize_values(factor, result.values, row_count)
        if any(state.values()):
            states[factor.expression] = {site: value for site, value in state.items() if value}
        if isinstance(values[factor], CategoricalValues):
            levels[factor.expression] = encoding.find_levels(factor, values[factor])
            _check_level_count(factor, len(levels[factor.expression]), row_count, allows_saturation)
    encoded = encoding.encode_terms(
        unfitted_spec.terms, values, levels, row_count, encoding.UNLISTED_LEVEL_MESSAGE
    )
    name_counts = Counter(name for names in encoded.column_names for name in names)
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise ValueError(
            f"The formula gives two columns the name {duplicate_names[0]!r}. Rename a column."
        )
    spec = unfitted_spec._replace(
        columns={
            ":".join(factor.expression for factor in term): names
            for term, names in zip(unfitted_spec.terms, encoded.column_names, strict=True)
            if term != INTERCEPT
        },
        levels=levels | encoded.levels,
        state=states,
        types=variables.drop_unneeded_categories(types, expressions),
    )
    X = _extract_features(spec, encoded)
    if not _is_row_wise(spec, expressions, frame, X):
        spec = _restore_needed_categories(spec, types, frame, X)
    return spec, X, frame


def _restore_needed_categories(
    spec: DesignSpec, full_types: dict[str, VariableType], frame: Any, X: FeatureMatrix
) -> DesignSpec:
    """Keep the categories that code such as g.cat.codes reads, or mark the spec not row-wise."""
    expressions, minimal_types = parse_factors(spec), spec.types or {}
    names = [name for name, value in minimal_types.items() if value != full_types[name]]
    if not (names and _is_row_wise(spec._replace(types=full_types), expressions, frame, X)):
        return spec._replace(row_wise=False, state={})
    types = full_types
    for name in names:
        candidate = types | {name: minimal_types[name]}
        if _is_row_wise(spec._replace(types=candidate), expressions, frame, X):
            types = candidate
    return spec._replace(types=types)


def build_design_matrix(spec: DesignSpec, frame: Any) -> FeatureMatrix:
    """Return X for a pandas frame of the spec's variables, with a default index."""
    if not spec.row_wise:
        raise ValueError(
            f"The formula {spec.text!r} computes a row from other rows, as x - x.mean() does, so "
            "its values on new data would be inconsistent with the fit. Use center(x) or scale(x), "
            "which store the training statistics, or compute the column beforehand."
        )
    if len(frame) == 0:
        return FeatureMatrix(np.empty((0, len(spec.column_names))), list(spec.column_names))
    expressions = parse_factors(spec)
    frame = variables.convert_frame(frame, spec.types or {}, expressions)

    def evaluate_on_frame(factor: Factor) -> MaskedValues:
        state = spec.state.get(factor.expression, {})
        expression = expressions[factor]
        return evaluate_factor(factor, expression, frame, spec.context, state, is_fitting=False)

    unimputed = missing.find_unimputed_values(
        frame, expressions, lambda f: evaluate_on_frame(f).missing
    )
    missing.check_complete(unimputed, "Impute them, or drop those rows.")
    values = {}
    for factor in expressions:
        if factor.method != "literal":
            value = encoding.normalize_values(factor, evaluate_on_frame(factor).values, len(frame))
            values[factor] = _match_fitted_kind(factor, value, factor.expression in spec.levels)
    encoded = encoding.encode_terms(
        spec.terms, values, spec.levels, len(frame), encoding.UNSEEN_LEVEL_MESSAGE
    )
    return _extract_features(spec, encoded)


def find_dependent_columns(spec: DesignSpec, factors: set[Factor]) -> Any:
    """Return a mask of the columns of X whose term has one of `factors`."""
    is_dependent = [not factors.isdisjoint(term) for term in spec.terms if term != INTERCEPT]
    return np.repeat(np.array(is_dependent, bool), list(map(len, spec.columns.values())))


def _match_fitted_kind(factor: Factor, value: Any, has_levels: bool) -> Any:
    """Return a factor's values as categorical or numeric, whichever they were in the fit."""
    if has_levels and type(value) is np.ndarray:
        return encoding.normalize_values(factor, CategoricalValues(value), len(value))
    if has_levels or not isinstance(value, CategoricalValues):
        return value
    if (column := value.values.infer_objects()).dtype.kind not in "biuf":
        raise TypeError(
            f"{factor.expression} was numeric in the fit, but not in new data. Convert it."
        )
    return column.to_numpy(np.float64)


def _extract_features(spec: DesignSpec, encoded: encoding.EncodedTerms) -> FeatureMatrix:
    table, names = encoded.table, spec.column_names
    table = (table if is_sparse(table) else table.iloc)[:, int(INTERCEPT in spec.terms) :]
    if table.shape[1] != len(names):
        raise ValueError(
            f"The formula {spec.text!r} gives {table.shape[1]} columns on the new data, but "
            f"{len(names)} in the fit. Use terms whose columns do not depend on the data."
        )
    if is_sparse(table):
        return read_features(table)._replace(names=list(names))
    return read_features(table.set_axis(names, axis=1))


def _check_level_count(
    factor: Factor, level_count: int, row_count: int, allows_saturation: bool
) -> None:
    if level_count < 2:
        raise ValueError(
            f"There is only one level of factor {factor.expression!r}. Remove it from the formula."
        )
    is_intended = allows_saturation or factor.expression.startswith("C(")
    max_level_count = MAX_INTENDED_LEVEL_COUNT if is_intended else MIN_IDENTIFIER_LEVEL_COUNT
    if level_count > max(max_level_count, row_count / 2):
        raise ValueError(
            f"The factor {factor.expression!r} has {level_count} levels in {row_count} rows, so it "
            "looks like an identifier, or numbers stored as text. Remove it from the formula, as "
            'in "y ~ . - id", or convert it. To fit every level, pass a sparse X to jaxlr.fit.'
        )


def _is_row_wise(spec: DesignSpec, expressions: Expressions, frame: Any, X: FeatureMatrix) -> bool:
    """Return whether a few rows, evaluated in isolation, give the values that they have in X."""
    code_factors = {factor for factor, value in expressions.items() if value.requires_trust}
    if not code_factors:
        return True
    calls = (call for factor in code_factors for call in expressions[factor].calls)
    isin_arguments = (
        call.arguments.get("values") for call in calls if call.operation.name == "isin"
    )
    if any(node is not None and depends_on_rows(node) for node in isin_arguments):
        return False  # x.isin(z) can be False in every training row, which no probe detects.
    # Extreme rows change most when a mean, median, rank or range is computed from one row.
    inputs = frame[list({name for f in code_factors for name in expressions[f].variables})]
    numbers = inputs.select_dtypes(["number", "bool", "datetime", "datetimetz", "timedelta"])
    numbers = numbers.dropna(axis=1, how="all")
    columns = np.flatnonzero(find_dependent_columns(spec, code_factors))
    outputs = X.get_dense_block(slice(None), columns[:MAX_PROBED_COLUMN_COUNT])
    single_rows = {0, len(frame) - 1, *numbers.idxmin(), *numbers.idxmax()}
    single_rows |= {*inputs.isna().idxmax(), *outputs.argmin(axis=0), *outputs.argmax(axis=0)}
    probes = [np.array([row]) for row in single_rows]
    probes.append(np.linspace(len(frame) - 1, 0, 7).astype(np.intp))
    for rows in probes:
        try:
            probe_X = build_design_matrix(spec, frame.iloc[rows].reset_index(drop=True))
        except ValueError, TypeError:
            return False
        if not np.allclose(
            probe_X.get_dense_block(slice(None)), X.get_dense_block(rows), rtol=1e-9, atol=1e-12
        ):
            return False
    return True
