"""The deviance of a path on held-out rows, as R's cv.glmnet defines it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core.families.base import BaseFamily
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.runtime.shape_buckets import pad_rows, round_up_to_dense_bucket
from jaxlr.host.validation.arrays import FloatArray, IndexArray

_MIN_PROBABILITY = 1e-5  # It bounds the influence of one confident error.
_MIN_GROUPED_FOLD_SIZE = 3  # With fewer rows in the average fold, each row counts as a fold.


class DevianceSamples(NamedTuple):
    """Mean deviances with shape (samples, alphas), and the weight of each sample."""

    deviances: FloatArray
    weights: FloatArray


def score_fold(
    dataset: Dataset,
    spec: ModelSpec,
    thetas: Iterable[FloatArray],
    rows: IndexArray,
    fold_count: int,
) -> DevianceSamples:
    """Return one sample for the fold of `rows`, or one for each row if folds are tiny."""
    X, y, weights = dataset.X.take_rows(rows), dataset.y[rows], dataset.row_weights[rows]
    offset = 0 if dataset.offset is None else spec.layout.expand_row_values(dataset.offset[rows])
    row_deviances = (
        _compute_row_deviances(spec.family, X.apply_coefficients(theta, spec.layout) + offset, y)
        for theta in thetas
    )
    if dataset.row_count < _MIN_GROUPED_FOLD_SIZE * fold_count:
        return DevianceSamples(np.column_stack(list(row_deviances)), weights)
    means = [np.average(each, weights=weights) for each in row_deviances]
    return DevianceSamples(np.array([means]), weights.sum(keepdims=True))


def summarize_deviances(samples: Iterable[DevianceSamples]) -> tuple[FloatArray, FloatArray]:
    """Return the mean deviance at each alpha, and its standard error."""
    deviances, weights = map(np.concatenate, zip(*samples, strict=True))
    mean = np.average(deviances, axis=0, weights=weights)
    with np.errstate(all="ignore"):  # The deviance of a held-out count can overflow.
        variance = np.average((deviances - mean) ** 2, axis=0, weights=weights)
    return mean, np.sqrt(variance / (len(weights) - 1))


def _compute_row_deviances(family: BaseFamily, z: FloatArray, y: Any) -> FloatArray:
    # The saturated loss of a custom family is unknown, and would shift every alpha equally.
    saturated_losses = np.nan_to_num(family.compute_saturated_loss(y.astype(np.float64)))
    if not family.is_classifier:
        padded_count = round_up_to_dense_bucket(len(y), 1)
        with enable_float64():
            losses = _loss_program(family, pad_rows(z, padded_count), pad_rows(y, padded_count))
        return 2 * (np.asarray(losses)[: len(y)] - saturated_losses)
    probabilities = family.compute_probabilities(z).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    # For class indices this is one-hot, and for a binary proportion it is (1 - y, y).
    proportions = y if y.ndim == 2 else 1 - np.abs(y[:, None] - np.arange(probabilities.shape[1]))
    return -2 * (np.sum(proportions.clip(0) * np.log(probabilities), axis=1) + saturated_losses)


def _compute_losses(family: BaseFamily, z: Array, y: Array) -> Array:
    return family.compute_loss(z, family.encode_targets(y, None, jnp.zeros(()))[0])


_loss_program = CompiledFunction(_compute_losses, static_argnums=(0,))
