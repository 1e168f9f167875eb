"""The scale of row weights, and the default covariance that their values imply."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlr.host.validation.arrays import FloatArray

# XLA on a CPU flushes subnormals to 0: small weights, and the reciprocal of a large total weight.
_MAX_WEIGHT_EXPONENT = 256
# A coefficient is 0 to working precision at this penalty per unit of weight.
_MAX_RELATIVE_PENALTY = 1e200


class WeightKind(IntEnum):
    """The kind of a union of rows is the maximum of their kinds."""

    INDICATOR = 0  # All weights are 0 or 1.
    INTEGER = 1
    FRACTIONAL = 2


def classify_weights(weights: NDArray[Any] | None) -> WeightKind:
    if weights is None or np.all((weights == 0) | (weights == 1)):
        return WeightKind.INDICATOR
    if weights.dtype.kind != "f":
        return WeightKind.INTEGER
    with np.errstate(invalid="ignore"):  # fit_many reports non-finite weights later.
        is_fractional = np.abs(weights - np.rint(weights)) > 1e-12 * weights
    return WeightKind.FRACTIONAL if is_fractional.any() else WeightKind.INTEGER


def select_default_covariance(kind: WeightKind, counts: bool) -> str | None:
    """Return the covariance for cov=None, or None if the caller must choose it."""
    if counts or kind == WeightKind.INDICATOR:
        return "model"
    return "hc1" if kind == WeightKind.FRACTIONAL else None


def format_ambiguous_weights_message(function_name: str, weights_name: str = "weights") -> str:
    return (
        f"The values of {weights_name} are integers, which can be counts or sampling weights, and "
        f'the standard errors depend on which. Pass cov="model" to {function_name} for counts of '
        'trials or for precisions, counts=True for counts of identical rows, or cov="hc1" for '
        "sampling weights."
    )


def check_counts(kind: WeightKind, counts: bool, weights_name: str = "weights") -> None:
    if counts and kind == WeightKind.FRACTIONAL:
        raise ValueError(f"counts=True requires whole numbers in {weights_name}. Omit counts.")


def compute_weight_scale(weights: NDArray[Any]) -> FloatArray:
    """Return the power of 2 that divides the maximum weight into [2**-257, 2**256].

    It is 1 if the maximum is already in that range. The last axis of `weights` indexes rows.
    """
    exponent = np.frexp(weights.max(axis=-1))[1]
    excess = np.maximum(np.abs(exponent) - _MAX_WEIGHT_EXPONENT, 0)
    return np.ldexp(1.0, np.sign(exponent) * excess)


def rescale_penalty(penalty: FloatArray, weight_scale: Any) -> FloatArray:
    """Return penalty / weight_scale. A positive penalty remains positive and finite."""
    limits = np.finfo(np.float64)
    with np.errstate(over="ignore", under="ignore"):
        return np.clip(penalty / weight_scale, limits.tiny * (penalty > 0), limits.max)


def rescale_weights(weights: FloatArray) -> tuple[FloatArray, float]:
    """Return `weights` divided by their scale, and that scale."""
    scale = float(compute_weight_scale(weights))
    return weights if scale == 1 else weights / scale, scale


def compute_max_penalty(total_weight: Any) -> Any:
    """Return a bound on a penalty, such that its ratio to `total_weight` does not overflow."""
    return _MAX_RELATIVE_PENALTY * total_weight
