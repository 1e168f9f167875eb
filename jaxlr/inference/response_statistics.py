"""Sums over y and the weights, which require no pass over X."""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.weights import WeightKind, classify_weights
from jaxlr.inference.training_data import TrainingData


class ResponseStatistics(NamedTuple):
    """Sums over rows, which are additive over partitions. The last three are weighted.

    Attributes:
        offset_count: The number of partitions that have an offset.
        log_weight_sum: The sum of the logarithms of the positive weights, if the family has a
            dispersion.
        saturated_loss: The loss of the saturated model, or NaN if the family does not define it.
        log_normalizer: The negative log-likelihood minus the loss. For grouped classes, it is
            minus the logarithm of the multinomial coefficients.
        moments: The weight of each class; the sum of counts; or, for a quadratic loss, the first
            two moments of y about an approximate mean.
    """

    offset_count: int
    log_weight_sum: float
    saturated_loss: float
    log_normalizer: float
    moments: FloatArray


class Weighting(NamedTuple):
    """The factorization of each row's weight into the trial count of cbind and a case weight.

    Attributes:
        kind: That of the case weights.
        case_weights: None without cbind, where they are the weights of the fit.
    """

    kind: WeightKind
    case_weights: FloatArray | None


def read_weighting(training: TrainingData) -> Weighting:
    dataset, source = training.dataset, training.source
    if source is not None and source.design_spec.is_grouped:
        case_weights = 1.0 if source.frequency_weights is None else source.frequency_weights
        case_weights = np.where(dataset.row_weights > 0, case_weights, 0) / dataset.weight_scale
        trial_counts = dataset.row_weights / np.where(case_weights > 0, case_weights, 1)
        if classify_weights(trial_counts) != WeightKind.FRACTIONAL:
            return Weighting(classify_weights(case_weights), case_weights)
    kinds = dataset.map_partitions(lambda partition: classify_weights(partition.weights))
    return Weighting(max(kinds), None)


def compute_response_statistics(
    dataset: Dataset,
    family: BaseFamily,
    case_weights: FloatArray | None,
    has_sampling_weights: bool,
) -> ResponseStatistics:
    """Without `case_weights`, a weight is a count of trials, unless it is a sampling weight."""
    center = np.average(dataset.y, weights=dataset.weights) if family.is_quadratic else 0.0

    def summarize_partition(partition: Dataset) -> ResponseStatistics:
        if not family.is_classifier:
            return _summarize_numbers(partition, family, center)
        if case_weights is not None:
            return _summarize_classes(partition, family, case_weights)
        if has_sampling_weights:
            return _summarize_classes(partition, family, partition.row_weights)
        return _summarize_classes(partition, family, 1 / dataset.weight_scale)

    def merge(first: ResponseStatistics, second: ResponseStatistics) -> ResponseStatistics:
        return ResponseStatistics(*map(add, first, second, strict=True))

    return reduce(merge, dataset.map_partitions(summarize_partition))


def compute_class_proportions(dataset: Dataset) -> FloatArray | None:
    """Return (rows, classes) with 0 in rows of weight 0, or None if every row has one label."""
    y = dataset.y
    if dataset.classes is None or y.dtype.kind != "f" or not np.any((y > 0) & (y < 1)):
        return None
    proportions = y if y.ndim == 2 else np.column_stack([1 - y, y]).astype(np.float64)
    return np.where(dataset.row_weights[:, None] > 0, proportions, 0)


def _summarize_classes(
    dataset: Dataset, family: BaseFamily, case_weights: Any
) -> ResponseStatistics:
    assert dataset.classes is not None
    y, weights, proportions = dataset.y, dataset.row_weights, compute_class_proportions(dataset)
    is_active, saturated_loss, log_coefficient = weights > 0, 0.0, 0.0
    class_weights: Any
    if proportions is None and y.ndim == 1:
        class_weights = np.bincount(y.astype(np.intp) * is_active, weights, len(dataset.classes))
    else:
        proportions = y if proportions is None else proportions
        class_weights = weights[is_active] @ proportions[is_active]
        active_y = y[is_active].astype(np.float64, copy=False)
        saturated_loss = weights[is_active] @ family.compute_saturated_loss(active_y)
        trial_counts = weights / np.where(case_weights > 0, case_weights, 1)
        log_factorials = gammaln(trial_counts[:, None] * proportions + 1).sum(axis=1)
        log_coefficient = np.sum(case_weights * (gammaln(trial_counts + 1) - log_factorials))
    return ResponseStatistics(
        dataset.has_offset, 0.0, saturated_loss, -log_coefficient, class_weights
    )


def _summarize_numbers(dataset: Dataset, family: BaseFamily, center: float) -> ResponseStatistics:
    y, weights, log_weight_sum = dataset.y, dataset.row_weights, 0.0
    if dataset.weights is not None:
        y, weights = y[weights > 0], weights[weights > 0]
        log_weight_sum = np.log(weights).sum() if family.has_dispersion else 0.0
    if family.response_type is ResponseType.COUNT:
        y, weights = _merge_equal_counts(y, weights)
    y = y.astype(np.float64, copy=False)
    powers = (1, 2) if family.is_quadratic else ()
    moments = np.array([weights @ (y - center) ** power for power in powers])
    # With a dispersion, the normalizer depends on its estimate.
    log_normalizer = 0.0 if family.has_dispersion else weights @ family.compute_log_normalizer(y)
    saturated_loss = weights @ family.compute_saturated_loss(y)
    return ResponseStatistics(
        dataset.has_offset, log_weight_sum, saturated_loss, log_normalizer, moments
    )


def _merge_equal_counts(y: NDArray[Any], weights: FloatArray) -> tuple[NDArray[Any], FloatArray]:
    """Sum the weights by value if y has small integers, so that log(y!) is computed once each."""
    if y.max(initial=0) >= len(y) or not np.array_equal(counts := y.astype(np.intp), y):
        return y, weights
    value_weights = np.bincount(counts, weights)
    values = np.flatnonzero(value_weights)
    return values, value_weights[values]
