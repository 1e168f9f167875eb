"""Array utilities that the modules of `jaxlr.core` share."""

import math
from dataclasses import field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

_SMALL_MATRIX_THRESHOLD = 2**12  # Elements.
CACHE_LINE_BYTES = 64  # XLA copies any buffer that is not aligned to a cache line.

# A leaf of a pytree that is a NumPy value on the host, and a JAX array inside a compiled program.
type DeviceInput = Any


def make_static_field() -> Any:
    """Mark a field of a pytree dataclass as known at compile time."""
    return field(metadata={"static": True})


def dot(a: Array, b: Array) -> Array:
    """Multiply at the full precision of the dtype: GPUs otherwise round float32 to TF32."""
    default = partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    highest = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if jnp.result_type(a, b) == np.float64:
        return default(a, b)
    if a.ndim == b.ndim or max(a.size, b.size) < _SMALL_MATRIX_THRESHOLD:
        return highest(a, b)
    # A CPU always uses full precision, and HIGHEST selects a matrix-vector kernel 3 times slower.
    return lax.platform_dependent(a, b, cpu=default, default=highest)


def broadcast_columns(values: Array, template: Array) -> Array:
    """Repeat one value for each column along the leading axes of `template`."""
    return jnp.broadcast_to(values, template.shape)


def broadcast_rows(values: Array, template: Array) -> Array:
    """Shape one value for each row so that it broadcasts against `template`."""
    return jnp.expand_dims(values, range(1, template.ndim))


def slice_rows(values: Array, start: Array, length: int) -> Array:
    """Return `length` entries along the first axis, from `start`."""
    if length == len(values):
        return values
    return lax.dynamic_slice_in_dim(values, start, length, allow_negative_indices=False)


def gather_rows(values: Array, indices: Array) -> Array:
    """Return values[indices], with no bounds check: `indices` must be non-negative and in range."""
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def get_epsilon(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def select_tree[T](condition: Array, on_true: T, on_false: T) -> T:
    """Apply `jnp.where` to every leaf of two pytrees."""

    def select(a: Array, b: Array) -> Array:
        return a if a is b else jnp.where(condition, a, b)

    return jax.tree.map(select, on_true, on_false)


def convert_to_common_float(leading: tuple[Any, ...], following: tuple[Any, ...]) -> list[Any]:
    """Convert all values to the widest float dtype in `leading`, and to at least float32."""
    arrays = [None if x is None else jnp.asarray(x) for x in (*leading, *following)]
    if any(jnp.iscomplexobj(x) for x in arrays if x is not None):
        raise TypeError("Complex dtypes are not supported. Pass real arrays.")
    dtypes = [x.dtype for x in arrays[: len(leading)] if x is not None]
    widths = [dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    dtype = jnp.dtype(f"float{8 * max(4, *widths)}") if widths else jnp.result_type(float)
    # A constant that was first converted with x64 enabled can still be float64 without it.
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return [None if x is None else x.astype(dtype) for x in arrays]


def compute_median_magnitude(values: NDArray[Any]) -> NDArray[Any]:
    """Return the median magnitude of each column's non-zero values, or 0 if it has none."""
    magnitudes = np.sort(np.abs(values), axis=0)
    median_indices = len(magnitudes) - 1 - np.count_nonzero(magnitudes, axis=0) // 2
    return magnitudes[median_indices, np.arange(magnitudes.shape[1])]


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return a NumPy array that XLA will read without a copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)
