"""`Inference`: standard errors, tests, intervals and effects of a fitted model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.core.families.registry import get_family
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.formula.new_rows import read_new_rows
from jaxlr.host.errors import format_items
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, read_vector
from jaxlr.inference import hypotheses, term_tests
from jaxlr.inference.contrasts import ParameterIndex, read_contrasts
from jaxlr.inference.covariance import compute_covariance_factor, read_covariance_options
from jaxlr.inference.distributions import compute_critical_value
from jaxlr.inference.estimability import compute_null_space, warn_not_estimable
from jaxlr.inference.estimates import Estimates, build_bound_columns
from jaxlr.inference.fit_statistics import compute_fit_statistics
from jaxlr.inference.hypotheses import Test, Tests
from jaxlr.inference.likelihood import Likelihood
from jaxlr.inference.margins import compute_marginal_effects
from jaxlr.inference.prediction_intervals import compute_prediction_intervals
from jaxlr.inference.profile_intervals import compute_profile_intervals, compute_profile_pvalues
from jaxlr.inference.response_statistics import read_weighting
from jaxlr.inference.summary import build_footer, build_header, build_parameter_names
from jaxlr.inference.tables import Table
from jaxlr.inference.training_data import TrainingData


class Inference(Estimates):
    """The result of `Model.inference`. The intercept, or an ordinal model's thresholds, come first.

    A multinomial model reports the contrast of each class with the first, grouped by class.

    Attributes:
        names, estimate, stderr, z, pvalues, cov: Of the parameters; NaN where one is aliased. The
            model-based covariance is the inverse of the observed information.
        cov_type: The covariance estimator.
        nobs, df_residual, df_null, loglik, deviance, null_deviance, aic, bic, dispersion: As in R,
            but with sampling weights scaled to a mean of 1. For a `Family`, `loglik` is minus the
            summed loss, and the deviances are NaN.
        penalized_loglik: `loglik` plus Firth's term, if the fit has it.
        r_squared: McFadden's; the ordinary one for the gaussian family; NaN for a `Family`.
    """

    def __init__(self, training: TrainingData, cov: str | None, groups: Any, counts: bool) -> None:
        self._training_data: TrainingData | None = training
        training = training._replace(dataset=training.dataset.with_matrix_cache())
        spec, family = training.spec, training.spec.family
        if (coefficient_count := spec.column_count * family.predictor_count) > MAX_HESSIAN_SIZE:
            raise MemoryError(
                f"Inference requires the Hessian of {coefficient_count} coefficients, but the "
                f"limit is {MAX_HESSIAN_SIZE}. Use fewer columns or classes."
            )
        weighting = read_weighting(training)
        options = read_covariance_options(training, cov, groups, counts, weighting.kind)
        likelihood = Likelihood(training, with_covariance=True)
        if not np.isfinite(likelihood.covariance_factor).all():
            raise ValueError(
                "The Hessian is singular at the optimum, so there are no standard errors. Drop "
                "nearly dependent columns."
            )
        fit = compute_fit_statistics(likelihood, weighting, options.cov_type, counts)
        self.cov_type = options.cov_type
        self.nobs, self.df_residual, self.df_null = fit.nobs, fit.df_residual, fit.df_null
        self.loglik, self.penalized_loglik = fit.loglik, fit.penalized_loglik
        self.deviance, self.null_deviance = fit.deviance, fit.null_deviance
        self.aic, self.bic = fit.aic, fit.bic
        self.r_squared, self.dispersion = fit.r_squared, fit.dispersion

        # A pickle contains these attributes, so none refers to the rows or to a user's functions.
        self._theta_covariance_factor = compute_covariance_factor(likelihood, options, fit)
        self._odds_ratio_error = _format_odds_ratio_error(family)
        self._null_space = compute_null_space(training)
        self._term_structure = term_tests.build_term_structure(training)
        self._predictor_count = family.predictor_count
        self._threshold_count = training.intercept_count if spec.layout.has_thresholds else 0
        self._columns = training.reported_columns
        self._header_lines = build_header(training)
        self._footer_lines = build_footer(
            training, fit, options.cov_type, options.cluster_count, counts
        )
        classes: Any = training.dataset.classes
        classes = classes[1:] if family.score_count else classes
        super().__init__(
            build_parameter_names(family, training.column_names, spec.intercept, classes),
            training.convert_to_reported(training.theta),
            training.convert_to_reported(self._theta_covariance_factor),
            fit.df_residual if family.has_dispersion else None,
            np.isin(self._columns, training.aliased),
        )

    def conf_int(self, level: float = 0.95, method: str = "wald") -> FloatArray:
        """Return "wald" or "profile" likelihood intervals, with shape (len(names), 2)."""
        return self._compute_intervals(level, method, start_index=0)

    def odds_ratios(self, level: float = 0.95, method: str = "wald") -> OddsRatios:
        """Return exp of each coefficient and of its interval, with the p-value of `method`.

        The family must be binomial, multinomial or ordinal. An ordinal model's ratios are for the
        odds of a higher class, and its thresholds are omitted.
        """
        if self._odds_ratio_error is not None:
            raise ValueError(self._odds_ratio_error)
        start_index, pvalues = self._threshold_count, self.pvalues
        bounds = self._compute_intervals(level, method, start_index)
        if method == "profile":
            likelihood = self._build_likelihood("A profile interval")
            pvalues = compute_profile_pvalues(
                likelihood, self._theta_covariance_factor, self.names, start_index
            )
        with np.errstate(over="ignore"):
            columns = {"odds ratio": np.exp(self.estimate[start_index:])}
            columns |= build_bound_columns(np.exp(bounds[start_index:]), level)
        return OddsRatios(self.names[start_index:], columns | {"p": pvalues[start_index:]})

    def wald_test(self, hypothesis: Any = None, value: Any = 0.0) -> Any:
        """Test that some parameters, or some contrasts of them, all equal `value`.

        `hypothesis` is the name of a term or parameter, a list of those, or a matrix with a row
        for each contrast. Without it, return the Type II `Test` of each term, by name.
        """
        if hypothesis is None:
            return self._compute_term_wald_tests(value)
        is_estimated = ~np.isnan(self.estimate)
        term_columns = self._term_structure.columns
        parameters = ParameterIndex(self.names, is_estimated, self._columns, term_columns)
        matrix, target = read_contrasts(hypothesis, value, parameters)
        # A contrast of estimated coefficients alone refers to the model without aliased columns.
        is_undefined = matrix[:, ~is_estimated].any(axis=1) & ~self._is_estimable(matrix)
        if is_undefined.any():
            warn_not_estimable("contrast", np.flatnonzero(is_undefined).tolist(), self._null_space)
            return Test(np.nan, len(matrix), np.nan)
        matrix = matrix[:, is_estimated]
        statistic = hypotheses.compute_wald_statistic(
            matrix @ self.estimate[is_estimated] - target,
            matrix @ self._covariance_factor[is_estimated],
        )
        return hypotheses.build_wald_test(statistic, len(matrix), self._residual_df)

    def lr_test(self, other: Any = None) -> Any:
        """Test against a nested model of the same rows, or against this one without some terms.

        `other` is a `Model` or its `Inference`, a term's name, or a list of names. Without it,
        return the Type II `Test` of each term, by name.
        """
        operation = "A likelihood-ratio test"
        likelihood = self._build_likelihood(operation)
        if other is None:
            return term_tests.compute_lr_tests(likelihood, self._term_structure, self.nobs)
        other = other.inference(cov="model") if hasattr(other, "inference") else other
        if isinstance(other, Inference):
            other_likelihood = other._build_likelihood(operation)
            return hypotheses.compute_nested_test(likelihood, other_likelihood, self.nobs)
        names, term_columns = np.atleast_1d(other).tolist(), self._term_structure.columns
        if unknown_names := [name for name in names if name not in term_columns]:
            raise ValueError(
                f"other contains {unknown_names[0]!r}, which is not among the "
                f"{format_items('term', list(term_columns))}."
            )
        columns = np.concatenate([term_columns[name] for name in names])
        return hypotheses.compute_omission_test(likelihood, self.nobs, columns)

    def predict_interval(self, X: Any, level: float = 0.95, *, offset: Any = None) -> FloatArray:
        """Return (rows, 2) bounds on the mean, which for two classes is the second's probability.

        A multinomial or ordinal model gives (rows, classes, 2), from a Wald interval for the logit
        of each probability. A row that the data do not identify is NaN.
        """
        training = self._get_training_data()
        features, offset = read_new_rows(
            None if training.source is None else training.source.design_spec,
            training.dataset.X.names,
            X,
            offset,
            encoding=training.dataset.X.encoding,
            has_offset=training.dataset.has_offset,
            class_count=training.spec.family.score_count,
        )
        bounds = compute_prediction_intervals(
            training.spec.family,
            training.theta,
            self._theta_covariance_factor,
            features,
            offset,
            compute_critical_value(level, self._residual_df),
        )
        if nan_rows := np.flatnonzero(~self._null_space.find_estimable_rows(features)).tolist():
            warn_not_estimable("row", nan_rows, self._null_space)
            bounds[nan_rows] = np.nan
        return bounds

    def marginal_effects(
        self, variables: Sequence[str] | None = None, *, discrete: bool = True
    ) -> Estimates:
        """Return each variable's average effect on the mean, with delta-method standard errors.

        The effect is a derivative, or for a factor or a 0/1 column the change from its reference.
        `discrete=False` takes the derivative of 0/1 columns too. The offset is held constant. A
        multinomial or ordinal model has an effect on the probability of each class.
        """
        training = self._get_training_data()
        training.check_in_memory("A marginal effect")
        Likelihood(training)  # Verifies that the training arrays have not changed.
        factor, residual_df = self._theta_covariance_factor, self._residual_df
        return compute_marginal_effects(
            training, self._null_space, factor, residual_df, variables, discrete
        )

    def summary(self, level: float = 0.95) -> Table:
        """Return the coefficients and the fit, for a terminal, a notebook or `to_frame`."""
        return replace(super().summary(level), above=self._header_lines, below=self._footer_lines)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_training_data": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_family" in state:  # A stored pickle of a binomial, multinomial or gaussian model.
            error = _format_odds_ratio_error(get_family(state["_family"]))
            state = state | {"_odds_ratio_error": error, "_threshold_count": 0}
        super().__setstate__(state)

    def _get_training_data(self) -> TrainingData:
        if self._training_data is None:
            raise ValueError(
                "This method requires the training rows, which a pickled or copied Inference does "
                "not contain. Fit the model again."
            )
        return self._training_data

    def _build_likelihood(self, operation: str) -> Likelihood:
        if self.cov_type != "model":
            remedy = "omit groups" if self.cov_type == "cluster" else 'pass cov="model"'
            raise ValueError(
                f"{operation} assumes that the likelihood is correct, but cov={self.cov_type!r} "
                f"does not. Use the Wald form, or {remedy}."
            )
        return Likelihood(self._get_training_data())

    def _compute_intervals(self, level: float, method: str, start_index: int) -> FloatArray:
        """The intervals of the parameters before `start_index` can be NaN."""
        if method not in ("wald", "profile"):
            raise ValueError(f'method must be "wald" or "profile", but method={method!r}.')
        if method == "profile":
            likelihood = self._build_likelihood("A profile interval")
            if not likelihood.training.spec.family.is_quadratic:  # Else they equal the Wald ones.
                value = compute_critical_value(level, self._residual_df)
                return compute_profile_intervals(
                    likelihood, self._theta_covariance_factor, self.names, value, start_index
                )
        return super().conf_int(level)

    def _compute_term_wald_tests(self, value: Any) -> Tests:
        if (target := read_vector("value", value)).size != 1:
            raise ValueError(
                f"value must be one number if hypothesis=None, but has shape {target.shape}."
            )
        is_slope, factor = self._columns >= 0, self._covariance_factor
        shape = (self._predictor_count, len(self._null_space.center))
        return term_tests.compute_wald_tests(
            self._term_structure,
            self._null_space,
            (self.estimate[is_slope] - target.item()).reshape(shape),
            factor[is_slope].reshape(*shape, factor.shape[-1]),
            self._residual_df,
        )

    def _is_estimable(self, contrasts: FloatArray) -> BoolArray:
        """Test each row of a matrix that has a column for each of `names`."""
        shape = (len(contrasts), self._predictor_count, len(self.names) // self._predictor_count)
        contrasts, is_slope = contrasts.reshape(shape), self._columns[: shape[2]] >= 0
        intercepts = contrasts[..., ~is_slope].sum(axis=-1, keepdims=True)
        if self._threshold_count:  # Increasing the intercept decreases every threshold equally.
            intercepts = -intercepts
        functions = np.concatenate([intercepts, contrasts[..., is_slope]], axis=-1)
        return np.all(self._null_space.is_estimable(functions), axis=1)

    def _find_slope_odds_ratios(self) -> IndexArray:
        """Return the rows of `odds_ratios` that are not intercepts."""
        return np.flatnonzero(self._columns[self._threshold_count :] >= 0)


class OddsRatios(Table):
    """A table with `names`, `estimate` and `conf_int`."""

    @property
    def estimate(self) -> FloatArray:
        """The odds ratios."""
        return self.columns["odds ratio"]

    @property
    def conf_int(self) -> FloatArray:
        """Their intervals, with shape (len(names), 2)."""
        return np.column_stack(list(self.columns.values())[1:3])


def _format_odds_ratio_error(family: BaseFamily) -> str | None:
    """Return the reason that `family` has no odds ratios, or None if it has them."""
    if family.has_log_odds:
        return None
    remedy = "Use estimate and conf_int(), or marginal_effects()."
    if family.response_type is ResponseType.COUNT:
        remedy = "exp(estimate) is a rate ratio, and exp(conf_int()) is its interval."
    elif family.response_type is ResponseType.BINARY:
        remedy = 'Use marginal_effects(), or fit with family="binomial".'
    return f"A {family.name} model has no odds ratios: its coefficients are not log odds. {remedy}"
