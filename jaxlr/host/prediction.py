"""Prediction. A host X uses NumPy, which needs no compilation for a new row count."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.families.registry import get_family
from jaxlr.core.matrices.blocks import multiply_fused
from jaxlr.core.shape_validation import check_prediction_shape, check_row_values
from jaxlr.host.runtime import devices
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import is_device_resident
from jaxlr.host.validation.arrays import FloatArray, read_offset
from jaxlr.host.validation.features import FeatureMatrix


class Coefficients(NamedTuple):
    """The parameters of a model, as its attributes report them."""

    coef: Any
    intercept: Any
    thresholds: Any = None


def predict_scores(X: FeatureMatrix, coef: FloatArray, intercept: Any, offset: Any) -> FloatArray:
    """Return intercept + X @ coef + offset, with a column for each row that coef has."""
    check_prediction_shape(X.values.shape, coef.shape[-1])
    z = X.matvec(coef.T)
    if not np.isfinite(z).all():
        X.check_finite()
        if z.ndim == 2 or np.isnan(z).any():  # An infinite logit alone still gives a probability.
            raise ValueError(
                f"X has values so large that row {np.argwhere(~np.isfinite(z))[0, 0]}'s score "
                "overflows. Check or rescale them."
            )
    z += intercept
    if offset is not None:
        offset = read_offset(offset)
        check_row_values("offset", offset, *z.shape)
        z += offset
    return z


def expand_scores(scores: Any, thresholds: Any) -> Any:
    """Return the family's z, which for an ordinal model has a column for each threshold."""
    return scores if thresholds is None else scores[:, None] - thresholds[None]


def _predict_on_device(
    X: Array, coefficients: Coefficients, offset: Array | None, family: BaseFamily | None
) -> tuple[Array, Array]:
    coef, intercept, thresholds = coefficients
    z = multiply_fused(X, coef.T)
    is_finite = jnp.isfinite(z).all()
    z += intercept[None] if offset is None else intercept[None] + offset
    if family is None:
        return z, is_finite
    return family.compute_probabilities(expand_scores(z, thresholds)), is_finite


_predict_program = CompiledFunction(_predict_on_device, static_argnums=(3,))


def compute_predictions(
    X: FeatureMatrix, coefficients: Coefficients, offset: Any, family: BaseFamily | None
) -> Any:
    """Return the class probabilities under `family`, or the scores if that is None.

    If X is on an accelerator, so is the result.
    """
    coef, intercept, thresholds = coefficients
    if not (is_device_resident(X.values) and devices.is_accelerator(devices.get_device(X.values))):
        z = predict_scores(X, coef, intercept, offset)
        return z if family is None else family.compute_probabilities(expand_scores(z, thresholds))
    check_prediction_shape(X.values.shape, coef.shape[-1])
    if offset is not None:
        offset = read_offset(offset)
        check_row_values("offset", offset, X.row_count, *coef.shape[:-1])
    with devices.enable_float64():
        coefficients = coefficients._replace(intercept=np.asarray(intercept, np.float64))
        result, is_finite = _predict_program(X.values, coefficients, offset, family)
        if not is_finite:
            predict_scores(X, coef, intercept, offset)  # Raises, unless only a logit is infinite.
    return result


def compute_mean(family: BaseFamily, z: FloatArray) -> FloatArray:
    """Return the family's mean as a NumPy array, computed in float64."""
    if isinstance(family.argument, str):  # A built-in family uses NumPy, even in a forked process.
        return family.compute_mean(z)
    with devices.enable_float64():
        return np.array(family.compute_mean(z))


def compute_class_probabilities(z: FloatArray) -> FloatArray:
    """Return (rows, classes), from one logit for each row or one score for each class."""
    return get_family("multinomial" if z.ndim == 2 else "binomial").compute_probabilities(z)


def compute_log_probabilities(z: FloatArray) -> FloatArray:
    """Return the logarithms of `compute_class_probabilities`, without underflow."""
    if z.ndim == 1:
        return (np.minimum([-z, z], 0) - np.log1p(np.exp(-np.abs(z)))).T
    z = z - z.max(axis=1, keepdims=True)
    return z - np.logaddexp.reduce(z, axis=1, keepdims=True)
