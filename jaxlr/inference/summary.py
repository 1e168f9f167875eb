"""The row names of a coefficient table, and the text above and below it."""

import math
from typing import Any

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.formula.recipe import DesignSpec
from jaxlr.host.errors import format_items
from jaxlr.inference.fit_statistics import FitStatistics
from jaxlr.inference.training_data import TrainingData

_COVARIANCE_DESCRIPTIONS = {"model": "model-based", "cluster": "cluster-robust"}


def build_parameter_names(
    family: BaseFamily, column_names: list[str], has_intercept: bool, classes: Any
) -> list[str]:
    """Name the entries of a flat theta. A multinomial theta has a row for each of `classes`."""
    names = column_names
    if has_intercept:
        names = family.layout.get_parameter_names(column_names, classes)
    return prefix_class_labels(names, classes) if family.score_count else names


def prefix_class_labels(names: list[str], classes: Any) -> list[str]:
    return [f"{label}: {name}" for label in classes for name in names]


def build_title(family: BaseFamily, classes: Any, design_spec: DesignSpec | None) -> list[str]:
    """Return the lines that identify the model, with or without inference."""
    lines = [family.title]
    if design_spec is not None:
        lines.append(f"Formula: {design_spec.text}")
    outcome = "y" if design_spec is None else design_spec.outcome
    if family.response_type is ResponseType.BINARY:
        is_grouped = design_spec is not None and design_spec.is_grouped
        event = "success" if is_grouped else f"{outcome} = {classes.tolist()[1]!r}"
        lines.append(f"Modelling the probability of {event}")
    elif family.response_type is ResponseType.ORDINAL:
        lines.append(f"A positive coefficient increases the odds of a higher class of {outcome}")
    return lines


def build_header(training: TrainingData) -> list[str]:
    dataset, family, source = training.dataset, training.spec.family, training.source
    classes: Any = dataset.classes
    lines = build_title(family, classes, None if source is None else source.design_spec)
    if family.score_count:
        lines.append(f"Each class against {classes.tolist()[0]!r}")
    lines.append(f"Rows: {dataset.row_count}")
    if source is not None and (dropped_count := int((~source.row_mask).sum())):
        lines[-1] += f" ({dropped_count} dropped for missing values)"
    if dataset.row_values.weights is not None:
        lines[-1] += f", of total weight {training.unscaled_total_weight:.10g}"
    return lines


def build_footer(
    training: TrainingData,
    fit: FitStatistics,
    cov_type: str,
    cluster_count: int | None,
    as_counts: bool,
) -> list[str]:
    """Return the statistics of the fit. Those that the family does not define are omitted."""
    description = _COVARIANCE_DESCRIPTIONS.get(cov_type, f"robust ({cov_type.upper()})")
    lines = [f"Standard errors: {description}"]
    if cluster_count:
        lines[-1] += f", {cluster_count} clusters"
    if as_counts:
        lines[-1] += "; a weight is a count of rows"
    has_deviance = not math.isnan(fit.deviance)
    if has_deviance:
        lines.append(
            f"Deviance: {fit.deviance:.7g} on {fit.df_residual:.0f} df; "
            f"null: {fit.null_deviance:.7g} on {fit.df_null:.0f} df"
        )
    lines.append(f"Log-likelihood: {fit.loglik:.7g}; AIC: {fit.aic:.7g}; BIC: {fit.bic:.7g}")
    if training.spec.family.has_dispersion:
        lines.append(
            f"R-squared: {fit.r_squared:.4f}; residual standard error: {fit.dispersion**0.5:.5g}"
        )
    elif has_deviance:
        lines.append(f"McFadden's R-squared: {fit.r_squared:.4f}")
    if fit.has_sampling_weights:
        lines.append("The statistics of the fit are for weights scaled to a mean of 1")
    if len(training.aliased):
        names = [training.column_names[index] for index in training.aliased]
        lines.append(f"Aliased, and not estimated: {format_items('column', names)}")
    return lines
