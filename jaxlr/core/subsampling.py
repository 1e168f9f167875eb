"""The stratified subsample of rows from which curvature is estimated."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlr.core.matrices.device_dataset import DeviceDataset


def draw_row_indices(data: DeviceDataset, size: int) -> Array:
    """Draw one row from each of `size` strata of equal weight, in proportion to its weight.

    Strata cover sorted data evenly, and the random offset in each avoids aliasing on periodic data.
    """
    dtype, index_dtype = data.y.dtype, data.row_count.dtype
    quantiles = (jnp.arange(size, dtype=dtype) + draw_uniform((size,), dtype)) / size
    if data.weights is None:
        indices = quantiles * data.row_count.astype(dtype)
    else:
        cumulative_weights = data.X.compute_cumulative_sum(data.get_row_weights())
        indices = jnp.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    return jnp.minimum(indices.astype(index_dtype), data.row_count - 1)


def draw_uniform(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return deterministic pseudo-random numbers in [0, 1]."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _hash_counter(counter).astype(dtype) / 2.0**32


def _hash_counter(counter: Array) -> Array:
    """Return pseudo-random bits. jax.random is slow to compile, and depends on global flags."""
    bits = counter + jnp.uint32(1)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = bits * jnp.uint32(multiplier)
        bits = bits ^ (bits >> 15)
    return bits
