"""Log-likelihoods, deviances and information criteria, by the conventions of R."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from jaxlr.core.families.base import ResponseType
from jaxlr.core.families.registry import get_family
from jaxlr.host.validation.weights import WeightKind
from jaxlr.inference.distributions import estimate_dispersion
from jaxlr.inference.likelihood import Likelihood
from jaxlr.inference.response_statistics import (
    ResponseStatistics,
    Weighting,
    compute_response_statistics,
)


class FitStatistics(NamedTuple):
    """The attributes of `Inference` that describe the fit, and the scale of their weights.

    Attributes:
        has_sampling_weights: If set, the statistics are for weights scaled to a mean of 1.
        weight_multiplier: The ratio of the weights of the statistics to those of the dataset.
    """

    nobs: float
    df_residual: float
    df_null: float
    loglik: float
    penalized_loglik: float
    deviance: float
    null_deviance: float
    aic: float
    bic: float
    r_squared: float
    dispersion: float
    has_sampling_weights: bool
    weight_multiplier: float


def compute_fit_statistics(
    likelihood: Likelihood, weighting: Weighting, cov_type: str, as_counts: bool
) -> FitStatistics:
    """With `as_counts`, the statistics are those of the data with each row repeated."""
    training = likelihood.training
    dataset, family = training.dataset, training.spec.family
    has_sampling_weights = (
        cov_type != "model" and not as_counts and weighting.kind != WeightKind.INDICATOR
    )
    # R's glm counts rows. Given frequency weights, MASS::polr counts their sum instead, and
    # nnet::multinom does so in BIC only.
    has_frequency_weights = weighting.kind == WeightKind.INTEGER and not has_sampling_weights
    nobs: float = dataset.row_count
    if as_counts or (has_frequency_weights and family.response_type is ResponseType.ORDINAL):
        nobs = training.unscaled_total_weight
    is_weight_sum_in_bic = has_frequency_weights and family.response_type is ResponseType.NOMINAL
    bic_sample_size = training.unscaled_total_weight if is_weight_sum_in_bic else nobs

    case_weights, multiplier = weighting.case_weights, dataset.weight_scale
    if has_sampling_weights:
        multiplier = nobs / (training.total_weight if case_weights is None else case_weights.sum())
    sums = compute_response_statistics(dataset, family, case_weights, has_sampling_weights)
    if as_counts and family.is_classifier:  # Each repeated row has one label, not proportions.
        sums = sums._replace(saturated_loss=0.0, log_normalizer=0.0)

    total_weight = training.total_weight * multiplier
    loss, saturated_loss = total_weight * likelihood.loss, multiplier * sums.saturated_loss
    # A loss with no known minimum has an arbitrary constant, so no statistic uses its null model.
    null_loss = np.nan
    if not np.isnan(saturated_loss):
        null_loss = total_weight * _compute_null_cost(likelihood, sums)
    parameter_count = training.rank * family.predictor_count + family.has_dispersion
    df_residual = (nobs - training.rank) * family.predictor_count
    with np.errstate(divide="ignore", invalid="ignore"):
        if family.has_dispersion:
            loglik = 0.0 if as_counts else (sums.log_weight_sum + nobs * np.log(multiplier)) / 2
            loglik -= nobs / 2 * (np.log(4 * np.pi * loss / nobs) + 1)
            dispersion = float(estimate_dispersion(loss, df_residual))
            r_squared = 1 - np.divide(loss, null_loss)
        else:
            log_normalizer = multiplier * sums.log_normalizer
            loglik, dispersion = -(loss + log_normalizer), 1.0
            r_squared = 1 - np.divide(loss + log_normalizer, null_loss + log_normalizer)
    return FitStatistics(
        nobs=nobs,
        df_residual=df_residual,
        df_null=(nobs - training.intercept_count) * family.predictor_count,
        loglik=float(loglik),
        penalized_loglik=float(loglik + total_weight * (likelihood.loss - likelihood.cost)),
        deviance=float(2 * (loss - saturated_loss)),
        null_deviance=float(2 * (null_loss - saturated_loss)),
        aic=float(2 * parameter_count - 2 * loglik),
        bic=float(np.log(bic_sample_size) * parameter_count - 2 * loglik),
        r_squared=float(r_squared),
        dispersion=dispersion,
        has_sampling_weights=has_sampling_weights,
        weight_multiplier=multiplier,
    )


def _compute_null_cost(likelihood: Likelihood, sums: ResponseStatistics) -> float:
    """Return the minimum mean loss of the model that has only the intercepts and the offset."""
    training = likelihood.training
    spec, family = training.spec, training.spec.family
    if spec.intercept and not sums.offset_count:  # The fitted mean is the mean of y.
        means = sums.moments / training.total_weight
        if family.is_classifier:
            return float(entr(means).sum())
        if family.is_quadratic:
            return float(means[1] - means[0] ** 2) / 2
    if spec.intercept and family.starts_at_null_model and not training.dataset.is_partitioned:
        return likelihood.initial_cost
    if family.is_firth:
        spec = spec._replace(family=get_family(family.argument))
        likelihood = Likelihood(training._replace(spec=spec, cost=likelihood.loss))
    return likelihood.minimize_without(np.arange(spec.column_count))
