"""Selecting the covariance estimator, and computing a factor of a sandwich covariance."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlr.core import influence
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.shape_validation import check_row_values
from jaxlr.formula.recipe import FormulaSource
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import replace_row_values
from jaxlr.host.errors import format_items, format_value
from jaxlr.host.fitting.device_evaluator import DeviceEvaluator
from jaxlr.host.validation.arrays import (
    FloatArray,
    IndexArray,
    check_aligned,
    is_missing,
    is_pandas,
    iterate_row_chunks,
    squeeze_column,
    to_numpy,
)
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.weights import (
    WeightKind,
    check_counts,
    format_ambiguous_weights_message,
    select_default_covariance,
)
from jaxlr.inference.fit_statistics import FitStatistics
from jaxlr.inference.likelihood import Likelihood
from jaxlr.inference.response_statistics import compute_class_proportions
from jaxlr.inference.training_data import TrainingData

COVARIANCE_TYPES = ("model", "hc0", "hc1", "hc3", "cluster")


class CovarianceOptions(NamedTuple):
    """The validated `cov`, `groups` and `counts` arguments.

    Attributes:
        group_indices: The cluster of each row, or None unless `cov_type` is "cluster".
        cluster_count: The number of clusters of positive weight, or None likewise.
    """

    cov_type: str
    as_counts: bool
    group_indices: IndexArray | None = None
    cluster_count: int | None = None


def read_covariance_options(
    training: TrainingData, cov: str | None, groups: Any, as_counts: bool, weight_kind: WeightKind
) -> CovarianceOptions:
    if cov is not None and not (isinstance(cov, str) and cov in COVARIANCE_TYPES):
        raise ValueError(
            f"cov={format_value(cov)} is not known. Use one of {list(COVARIANCE_TYPES)}."
        )
    check_counts(weight_kind, as_counts)
    if as_counts and training.dataset.weight_scale != 1:
        raise ValueError("counts=True requires weights below 1e77. Omit counts.")
    if (source := training.source) is not None:
        groups = source.groups if groups is None else _select_fitted_rows(groups, source)
    if groups is not None and cov not in (None, "cluster"):
        raise ValueError(
            f"cov={cov!r} would ignore the clusters that groups defines. Omit cov, or omit groups, "
            "in the fit too, to treat the rows as independent."
        )
    if groups is None and cov == "cluster":
        raise ValueError(
            'cov="cluster" requires groups, but groups=None. Pass a group label for each row.'
        )
    cov_type = cov or select_default_covariance(weight_kind, as_counts)
    cov_type = cov_type if groups is None else "cluster"
    if cov_type is None:
        raise ValueError(format_ambiguous_weights_message("inference or summary"))
    if cov_type in ("hc3", "cluster"):
        training.check_in_memory(f"cov={cov_type!r}")
    if training.spec.family.is_firth and cov_type != "model":
        raise ValueError(
            f"firth=True has no robust covariance, but cov, groups or non-integer weights select "
            f'cov={cov_type!r}. Pass cov="model" if the weights are precisions.'
        )
    if groups is None:
        return CovarianceOptions(cov_type, as_counts)
    group_indices = _encode_groups(groups, training)
    cluster_count = int(np.count_nonzero(np.bincount(group_indices, training.dataset.weights)))
    if cluster_count < 2:
        raise ValueError(
            'groups has only one group of positive weight, but cov="cluster" requires at least 2, '
            "and is accurate only with many."
        )
    return CovarianceOptions(cov_type, as_counts, group_indices, cluster_count)


def _select_fitted_rows(groups: Any, source: FormulaSource) -> Any:
    """`groups` is a column name, or has a label for each row of the data or of the fit."""
    if isinstance(groups, str):
        if groups not in source.table.columns:
            raise ValueError(f"groups={format_value(groups)} is not among the data's columns.")
        groups = source.table[groups].to_native()
    if np.shape(groups)[:1] != source.row_mask.shape:
        if is_pandas(data := source.table.to_native()):
            check_aligned(fitted_data=data.index[source.row_mask].to_frame(), groups=groups)
        return groups
    check_aligned(data=source.table.to_native(), groups=groups)
    return to_numpy("groups", groups)[source.row_mask]


def _encode_groups(groups: Any, training: TrainingData) -> IndexArray:
    if isinstance(groups, str):
        raise TypeError(
            f"groups={format_value(groups)} can name a column only after fit_formula. Pass a label "
            "for each row."
        )
    if training.source is None and (index := training.dataset.index) is not None:
        check_aligned(data=index.to_frame(), groups=groups)
    values = squeeze_column(to_numpy("groups", groups))
    check_row_values("groups", values, training.dataset.X.row_count)
    labels = values.tolist()
    label_indices = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    if any(map(is_missing, label_indices)):
        row = next(row for row, label in enumerate(labels) if is_missing(label))
        raise ValueError(f"groups has a missing value in row {row}. Pass a label for each row.")
    return np.fromiter(map(label_indices.__getitem__, labels), np.intp)


def compute_covariance_factor(
    likelihood: Likelihood, options: CovarianceOptions, fit: FitStatistics
) -> FloatArray:
    """Return a factor of the covariance of theta, with leading axes in the layout of theta."""
    training, factor = likelihood.training, likelihood.covariance_factor
    if options.cov_type == "model":
        return factor * np.sqrt(fit.dispersion) / fit.weight_multiplier**0.5

    def compute_meat(partition: Dataset) -> FloatArray:
        """Sum the outer products of the scores, in the basis of `factor`."""
        meat = np.zeros((factor.shape[-1],) * 2)
        for gradients in _iterate_loss_gradients(partition, training, options):
            for scores in _iterate_scores(
                partition.X, training.spec.layout, factor, gradients, options.group_indices
            ):
                meat += scores.T @ scores
        return meat

    meat = np.asarray(sum(training.dataset.map_partitions(compute_meat)))
    if options.cov_type == "hc1":
        residual_df = fit.nobs - training.rank
        meat *= fit.nobs / residual_df if residual_df > 0 else np.nan
    eigenvalues, eigenvectors = np.linalg.eigh(meat)
    if (cluster_count := options.cluster_count) is not None:
        eigenvalues *= cluster_count / (cluster_count - 1)
        # The scores of the clusters sum to 0, so any further rank is rounding error.
        eigenvalues[: -(cluster_count - 1)] = 0
    return factor @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)))


def _iterate_loss_gradients(
    dataset: Dataset, training: TrainingData, options: CovarianceOptions
) -> Iterator[FloatArray]:
    """Yield arrays in the shape of z. Each row is the loss gradient of an independent unit."""
    weights = dataset.row_weights
    if not weights.any():
        return
    spec = training.spec._replace(init=training.theta)
    as_counts = options.as_counts and options.group_indices is None

    def compute_gradients(dataset: Dataset, proportions: Any) -> FloatArray:
        evaluator = DeviceEvaluator(dataset, spec)
        if options.cov_type == "hc3":
            gradients = evaluator.evaluate(
                spec, training.aliased, influence.compute_hc3_loss_gradients, as_counts
            )[: len(weights)]
            _check_leverages(gradients)
        else:
            gradients = evaluator.evaluate(
                spec, training.aliased, influence.compute_row_loss_gradients
            )[: len(weights)]
        if not as_counts:
            return gradients
        return (gradients.T * np.sqrt(proportions / np.maximum(weights, 1))).T

    class_proportions = compute_class_proportions(dataset) if as_counts else None
    if class_proportions is None:
        yield compute_gradients(dataset, 1.0)
        return
    # A row of proportions represents weight * proportion rows with each label.
    for label, proportions in enumerate(class_proportions.T):
        labeled_dataset = replace_row_values(dataset, y=np.full(len(weights), label))
        yield compute_gradients(labeled_dataset, proportions)


def _check_leverages(gradients: FloatArray) -> None:
    is_undefined = np.isnan(gradients).reshape(len(gradients), -1).any(axis=1)
    if rows := np.flatnonzero(is_undefined).tolist():
        raise ValueError(
            f'cov="hc3" divides by 1 - leverage, which is 0 in {format_items("row", rows)}. '
            'Use cov="hc1", or drop the columns that fit those rows exactly.'
        )


def _iterate_scores(
    X: FeatureMatrix,
    layout: ParameterLayout,
    factor: FloatArray,
    loss_gradients: FloatArray,
    group_indices: IndexArray | None,
) -> Iterator[FloatArray]:
    """Yield chunks of the gradients in theta of the rows or clusters, multiplied by `factor`."""
    factor = factor.reshape(-1, factor.shape[-1])
    order = None if group_indices is None else np.argsort(group_indices, kind="stable")
    pending_group, pending_sum = -1, np.zeros((1, len(factor)))
    for chunk in iterate_row_chunks(X.row_count, len(factor)):
        rows = chunk if order is None else order[chunk]
        scores = _compute_row_scores(X.get_dense_block(rows), layout, loss_gradients[rows])
        if group_indices is not None:  # The last group can continue in the next chunk.
            groups = np.append(pending_group, group_indices[rows])
            group_starts = np.flatnonzero(np.diff(groups, prepend=-2))
            sums = np.add.reduceat(np.vstack([pending_sum, scores]), group_starts)
            pending_group, pending_sum, scores = groups[-1], sums[-1:], sums[:-1]
        yield scores @ factor
    yield pending_sum @ factor


def _compute_row_scores(
    X: FloatArray, layout: ParameterLayout, loss_gradients: FloatArray
) -> FloatArray:
    """Apply the transpose of the linear map from a flattened theta to each row's z."""
    # With thresholds, all entries of z contain the same X @ coef.
    product_gradients = loss_gradients.sum(axis=1) if layout.has_thresholds else loss_gradients
    coef_gradients = np.einsum("r...,rj->r...j", product_gradients, X)
    return layout.join_parameters(loss_gradients, coef_gradients).reshape(len(X), -1)
