"""Wald and likelihood-ratio tests."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from jaxlr.host.diagnostics.aliasing import find_aliased_columns
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.rank import compute_column_rank
from jaxlr.host.validation.standardized_design import estimate_standardized_design
from jaxlr.inference.likelihood import NO_COLUMNS, Likelihood
from jaxlr.inference.tables import Table
from jaxlr.inference.training_data import TrainingData

_MIN_SINGULAR_VALUE = 1e-7  # Of a factor of the correlation matrix of some contrasts.
_NESTING_TOLERANCE = 1.5e-7  # On the norm of a residual, relative to that of the linear predictor.


class Test(NamedTuple):
    """A chi-squared statistic, or an F statistic for a gaussian model's Wald test."""

    statistic: float
    df: int
    pvalue: float


class Tests(dict[str, Test]):
    """The test of each term, by name. It prints as a table."""

    def table(self) -> Table:
        columns = np.reshape(list(self.values()), (-1, 3)).T
        return Table(list(self), dict(zip(("statistic", "df", "p"), columns, strict=True)))

    def to_frame(self) -> Any:
        return self.table().to_frame()

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def compute_wald_statistic(values: FloatArray, covariance_factor: FloatArray) -> float:
    """Return the chi-squared statistic for the hypothesis that `values` have mean 0."""
    if len(values) == 0:
        return 0.0
    stderr = np.linalg.norm(covariance_factor, axis=1)
    stderr[stderr == 0] = 1
    correlation_factor = covariance_factor / stderr[:, None]
    left_vectors, singular_values, _ = np.linalg.svd(correlation_factor, full_matrices=False)
    if len(singular_values) < len(values) or not singular_values[-1] > _MIN_SINGULAR_VALUE:
        raise ValueError(
            f"The {len(values)} contrasts have a singular covariance: they are linearly dependent, "
            "or the cluster count does not exceed their count. Test fewer contrasts."
        )
    return float(np.sum((values / stderr @ left_vectors / singular_values) ** 2))


def build_wald_test(statistic: float, df: int, residual_df: float | None) -> Test:
    """Return a chi-squared test, or an F test if there is a `residual_df`."""
    if df == 0:
        return Test(np.nan, 0, np.nan)
    statistic = max(statistic, 0.0)
    if residual_df is None:
        return Test(statistic, df, float(chdtrc(df, statistic)))
    return Test(statistic / df, df, float(fdtrc(df, residual_df, statistic / df)))


def compute_omission_test(
    likelihood: Likelihood,
    nobs: float,
    columns: IndexArray,
    excluded_columns: IndexArray = NO_COLUMNS,
) -> Test:
    """Return the likelihood-ratio test of `columns` in the model without `excluded_columns`."""
    larger_cost, larger_rank = likelihood.cost, likelihood.training.rank
    if len(excluded_columns):
        larger_cost, larger_rank = _fit_without(likelihood, excluded_columns)
        columns = np.union1d(columns, excluded_columns)
    smaller_cost, smaller_rank = _fit_without(likelihood, columns)
    df = (larger_rank - smaller_rank) * likelihood.training.spec.family.predictor_count
    return _build_lr_test(likelihood.training, larger_cost, smaller_cost, df, nobs)


def _fit_without(likelihood: Likelihood, columns: IndexArray) -> tuple[float, int]:
    """Return the minimum of J and the rank of the model without `columns`."""
    training = likelihood.training
    dataset, spec, aliased = training.dataset, training.spec, training.aliased
    if len(aliased) and not spec.family.is_firth:  # An aliased column can replace an omitted one.
        remaining_mask = ~np.isin(np.arange(spec.column_count), columns)
        aliased = find_aliased_columns(dataset, remaining_mask, spec.intercept)
    rank = training.intercept_count + spec.column_count - len(np.union1d(aliased, columns))
    return likelihood.minimize_without(columns, aliased), rank


def compute_nested_test(first: Likelihood, second: Likelihood, nobs: float) -> Test:
    """Return the likelihood-ratio test of two fits to the same rows, given in either order."""
    smaller, larger = sorted((first, second), key=lambda likelihood: likelihood.training.rank)
    _check_comparable(smaller.training, larger.training)
    family = larger.training.spec.family
    df = (larger.training.rank - smaller.training.rank) * family.predictor_count
    if df == 0 or not _is_nested(smaller.training, larger.training):
        raise ValueError(
            "The models are not nested: neither is a special case of the other with fewer "
            "parameters. Compare their aic."
        )
    return _build_lr_test(larger.training, larger.cost, smaller.cost, df, nobs)


def _check_comparable(first: TrainingData, second: TrainingData) -> None:
    for training in (first, second):
        training.check_in_memory("Comparing two models")
    if first.spec.family.is_firth or second.spec.family.is_firth:
        raise ValueError(
            "The penalty of a Firth fit depends on its columns, so two models cannot be compared. "
            "Pass the names of terms to lr_test of the larger model."
        )
    if not (
        first.spec.family == second.spec.family
        and np.array_equal(first.dataset.y, second.dataset.y)
        and np.array_equal(first.dataset.row_weights, second.dataset.row_weights)
    ):
        raise ValueError(
            f"The two models differ in their rows ({first.dataset.X.row_count} and "
            f"{second.dataset.X.row_count}), y, weights or family. Fit both to the same rows with "
            "the same family, after dropping any rows that have missing values."
        )


def _is_nested(smaller: TrainingData, larger: TrainingData) -> bool:
    """Return whether `larger` can represent the fitted linear predictor of `smaller`."""
    layout = smaller.spec.layout
    z = smaller.dataset.X.apply_coefficients(smaller.theta, layout)
    smaller_offset, larger_offset = (
        0.0 if (offset := fit.dataset.offset) is None else offset for fit in (smaller, larger)
    )
    with np.errstate(invalid="ignore"):  # An offset of -inf masks a class.
        shift = np.where(smaller_offset == larger_offset, 0, smaller_offset - larger_offset)
        z = (z + layout.expand_row_values(shift)).reshape(len(z), -1)
        # Class scores are defined up to a constant, and thresholds differ by a constant.
        z = z[:, 1:] - z[:, :1] if smaller.spec.family.score_count else z[:, :1]
    return bool(np.isfinite(z).all()) and _is_in_column_space(larger, z)


def _is_in_column_space(training: TrainingData, values: FloatArray) -> bool:
    """Regress `values` on rows that have the rank of X, and test the residuals of all rows."""
    dataset, intercept = training.dataset, training.spec.intercept
    X, columns = dataset.X, np.setdiff1d(np.arange(training.spec.column_count), training.aliased)
    rows = compute_column_rank(X, columns, intercept, dataset.active_mask).spanning_rows
    standardized = estimate_standardized_design(X, columns, intercept, rows)
    design, row_scales = standardized.get_rows(rows)
    solution = np.linalg.lstsq(design, values[rows] / row_scales[:, None])[0]
    residuals = values - X.apply_coefficients(standardized.to_user_units(solution.T))
    weights = dataset.row_weights
    return bool(
        np.sum(weights @ residuals**2) <= _NESTING_TOLERANCE**2 * np.sum(weights @ values**2)
    )


def _build_lr_test(
    training: TrainingData, larger_cost: float, smaller_cost: float, df: int, nobs: float
) -> Test:
    """Compare the minima of J in a larger and a smaller model."""
    if training.spec.family.has_dispersion:
        with np.errstate(divide="ignore"):
            statistic = float(nobs * np.log(np.divide(smaller_cost, larger_cost)))
    else:
        statistic = 2 * training.unscaled_total_weight * (smaller_cost - larger_cost)
    statistic = max(statistic, 0.0)
    return Test(statistic, df, float(chdtrc(df, statistic)) if df else np.nan)
