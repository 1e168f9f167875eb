"""Special functions that take a JAX or a NumPy array, so that a mean is written once for both.

Prediction on the host uses NumPy, which needs no compilation for a new row count.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import scipy.special
lazy from jax.scipy import special as jax_special


def get_special_functions(values: Any) -> Any:
    """Return `scipy.special` or its JAX counterpart."""
    return jax_special if isinstance(values, jax.Array) else scipy.special


def compute_bounded_exp(z: jax.Array) -> jax.Array:
    """Return exp(z), continued linearly above 1e215 in float64 and 1e26 in float32.

    An overflow would give NaN when it is multiplied by a weight or a proportion of 0.
    """
    limit = 0.7 * math.log(jnp.finfo(z.dtype).max)
    is_large = z > limit
    return jnp.exp(jnp.where(is_large, limit, z)) * jnp.where(is_large, 1 + z - limit, 1)


def compute_sigmoid(z: Any) -> Any:
    if isinstance(z, jax.Array):
        return jax.nn.sigmoid(z)
    # scipy.special.expit is not vectorized, and takes longer to import than to predict.
    with np.errstate(over="ignore"):
        result = np.asarray(-z)
        np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def compute_sigmoid_pair(z: Any) -> Any:
    """Return sigmoid(-z) and sigmoid(z) on a new first axis. 1 - p would lose small values."""
    if isinstance(z, jax.Array):
        return jax.nn.sigmoid(jnp.stack([-z, z]))
    odds = np.empty((2, len(z)))
    with np.errstate(over="ignore", divide="ignore"):
        np.exp(z, out=odds[0])
        np.reciprocal(odds[0], out=odds[1])
    odds += 1
    return np.reciprocal(odds, out=odds)


def compute_softmax(scores: Any) -> Any:
    if isinstance(scores, jax.Array):
        return jax.nn.softmax(scores, axis=-1)
    result = np.array(scores.T, order="C")  # NumPy is slow to reduce a short last axis.
    result -= result.max(axis=0)
    np.exp(result, out=result)
    result /= result.sum(axis=0)
    return result.T
