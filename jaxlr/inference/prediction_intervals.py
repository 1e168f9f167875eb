"""Wald intervals for the mean of a row, computed on the scale of the link."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit, logsumexp, softmax

from jaxlr.core.families.base import BaseFamily
from jaxlr.host.errors import format_items, warn
from jaxlr.host.prediction import compute_mean, expand_scores, predict_scores
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.validation.arrays import FloatArray, iterate_row_chunks
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.inference.padding import choose_padded_length, pad_with_last_row

# Points in an interval of z, relative to its half-width, at which the mean must be within bounds.
_MONOTONICITY_GRID = np.array([-0.999, -0.5, 0, 0.5, 0.999])


def compute_prediction_intervals(
    family: BaseFamily,
    theta: FloatArray,
    covariance_factor: FloatArray,
    X: FeatureMatrix,
    offset: FloatArray | None,
    critical_value: float,
) -> FloatArray:
    """Return (rows, 2) if z is a scalar, and otherwise (rows, classes, 2).

    In the second case, the link of a class is the logit of its probability.
    """
    layout = family.layout
    scores = predict_scores(
        X, layout.get_coefficients(theta), layout.get_reported_intercept(theta), offset
    )
    z = expand_scores(scores, layout.get_thresholds(theta))
    class_count = z.shape[1] + layout.has_thresholds if z.ndim == 2 else 0
    centers = np.empty((len(z), class_count)) if class_count else z
    stderr, factor_size = np.empty_like(centers), covariance_factor.shape[-1]
    intercept_factor, coef_factor = layout.split_parameters(np.moveaxis(covariance_factor, -1, 0))
    row_size = max(class_count, 1) * (factor_size + class_count) + X.column_count
    for rows in iterate_row_chunks(X.row_count, row_size):
        # A factor of the covariance of each row's z, on the last axis.
        products = np.tensordot(X.get_dense_block(rows), coef_factor, (1, -1))
        z_factor = np.moveaxis(layout.expand_row_values(products) + intercept_factor, 1, -1)
        if not class_count:
            stderr[rows] = np.linalg.norm(z_factor, axis=-1)
        elif layout.has_thresholds:
            padded_z = pad_with_last_row(z[rows], choose_padded_length(X.row_count, rows))
            with enable_float64():
                results = jax.device_get(_class_loss_program(family, padded_z))
            losses, gradients = (result[: len(z_factor)] for result in results)
            centers[rows], stderr[rows] = _compute_class_logits(-losses, -gradients @ z_factor)
        else:
            centers[rows], stderr[rows] = _compute_class_logits(z[rows], z_factor)
    half_widths = critical_value * stderr
    if class_count:
        return expit(centers[..., None] + half_widths[..., None] * [-1, 1])
    return _compute_mean_bounds(family, centers, half_widths)


def _compute_class_losses(family: BaseFamily, z: Array) -> tuple[Array, Array]:
    """Return -log P(y = k) for each row and ordered class k, and its gradient in z."""
    labels = jnp.arange(z.shape[1] + 1, dtype=z.dtype)
    compute_for_row = jax.vmap(jax.value_and_grad(family.compute_loss), (None, 0))
    return jax.vmap(compute_for_row, (0, None))(z, labels)


_class_loss_program = CompiledFunction(_compute_class_losses, static_argnums=(0,))


def _compute_class_logits(
    scores: FloatArray, score_factor: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the logit of each entry of softmax(scores), and its standard error."""
    other_scores = np.where(np.eye(scores.shape[1], dtype=bool), -np.inf, scores[:, None])
    logit_factor = score_factor - softmax(other_scores, axis=2) @ score_factor
    return scores - logsumexp(other_scores, axis=2), np.linalg.norm(logit_factor, axis=-1)


def _compute_mean_bounds(family: BaseFamily, z: FloatArray, half_widths: FloatArray) -> FloatArray:
    """Map the ends of each interval through the mean, which can be decreasing."""

    def compute_means(positions: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            return compute_mean(family, z + positions[:, None] * half_widths)

    first, second = compute_means(np.array([-1.0, 1.0]))
    lower, upper = np.minimum(first, second), np.maximum(first, second)
    bounds = np.column_stack([lower, upper])
    if family.has_monotonic_mean:
        return bounds
    means = compute_means(_MONOTONICITY_GRID)
    with np.errstate(invalid="ignore"):
        is_bounded = np.isclose(means, means.clip(lower, upper), rtol=1e-12, atol=0).all(axis=0)
    if invalid_rows := np.flatnonzero(~is_bounded).tolist():
        bounds[invalid_rows] = np.nan
        warn(
            UserWarning(
                f"The interval is NaN for {format_items('row', invalid_rows)}: the family's mean "
                "is undefined or not monotonic on the interval of the linear predictor. Pass a "
                "lower level, or rows that are closer to the training data."
            )
        )
    return bounds
