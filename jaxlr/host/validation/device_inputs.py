"""Validation of y, weights and offset on the accelerator that holds them.

Only values that need no encoding and no error message stay there. The rest go through the host's
validators, at the cost of a transfer.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.device_transfer import RowValues
from jaxlr.host.runtime.devices import enable_float64, is_on_one_accelerator
from jaxlr.host.validation.response_encoders import ResponseEncoder
from jaxlr.host.validation.weights import compute_weight_scale


def _compute_ranges(arrays: list[Array]) -> Array:
    """Return the minimum and the maximum of each array. NaN propagates to both."""
    return jnp.array([[x.min(), x.max()] for x in arrays], jnp.float64)


_compute_ranges_program = CompiledFunction(_compute_ranges)


def compute_ranges(*arrays: Array) -> Any:
    """Return a NumPy row of (minimum, maximum) for each array."""
    with enable_float64():
        return np.asarray(_compute_ranges_program(list(arrays)))


def is_encoded_response(y: Array, observed_range: Any, encoder: ResponseEncoder) -> bool:
    """Return whether the solver can read y without conversion."""
    if y.dtype.isbuiltin != 1:  # bfloat16 and the other types that NumPy lacks.
        return False
    return bool(np.isfinite(observed_range).all()) and encoder.is_encoded(*observed_range.tolist())


def get_encoded_classes(y: Array, encoder: ResponseEncoder) -> NDArray[Any] | None:
    """Return the classes of a y for which `is_encoded_response` is true."""
    return np.array([0, 1], y.dtype) if encoder.has_classes else None


def read_device_row_values(
    X: Any, y: Any, weights: Any, offset: Any, encoder: ResponseEncoder
) -> tuple[RowValues, NDArray[Any] | None] | None:
    """Return the row values and the classes, or None if the host must validate them."""
    vectors = {"y": y, "weights": weights, "offset": offset}
    vectors = {name: values for name, values in vectors.items() if values is not None}
    if "y" not in vectors or not is_on_one_accelerator(X, *vectors.values()):
        return None
    if X.ndim != 2 or any(values.shape != X.shape[:1] for values in vectors.values()):
        return None
    ranges = dict(zip(vectors, compute_ranges(*vectors.values()), strict=True))
    weight_range = ranges.get("weights", np.ones(2))
    if not (
        is_encoded_response(y, ranges["y"], encoder)
        and np.isfinite(list(ranges.values())).all()
        and weight_range[0] > 0
        and compute_weight_scale(weight_range) == 1
    ):
        return None
    with enable_float64():
        weights, offset = (None if x is None else x.astype(float) for x in (weights, offset))
    return RowValues(y, weights, offset), get_encoded_classes(y, encoder)
