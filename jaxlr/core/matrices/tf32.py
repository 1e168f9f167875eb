"""Products of float32 matrices on tensor cores, whose TF32 format has 10 mantissa bits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

# Tensor cores truncate as they accumulate, so the error of a sum grows with its length.
_BATCH_ROW_COUNT = 4096
_COLUMN_ALIGNMENT = 8
TF32_HESSIAN_ERROR = 6e-5  # A bound on the relative error of an entry of `compute_tf32_gram`.


def round_to_tf32(values: Array) -> Array:
    """Round to TF32's 10 bits. Tensor cores would truncate, and a CPU would keep all 23."""
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=10)


def multiply_tf32(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=lax.Precision.DEFAULT)


def compute_tf32_gram(matrix: Array, dtype: DTypeLike) -> Array:
    """Return matrix' @ matrix in `dtype`, for a float32 `matrix`."""
    row_count, column_count = matrix.shape
    batch_size = min(_BATCH_ROW_COUNT, row_count)
    padding = ((0, -row_count % batch_size), (0, -column_count % _COLUMN_ALIGNMENT))
    padded = jnp.pad(round_to_tf32(matrix), padding)
    batches = padded.reshape(-1, batch_size, padded.shape[1])
    multiply = partial(jnp.einsum, "ri,rj->ij", precision=lax.Precision.DEFAULT)
    grams = jax.vmap(multiply)(batches, batches)
    return jnp.sum(grams, axis=0, dtype=dtype)[:column_count, :column_count]
