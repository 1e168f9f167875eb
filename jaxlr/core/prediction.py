"""The linear predictor of new rows, as a traceable function."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import convert_to_common_float
from jaxlr.core.matrices.sparse_packing import is_sparse, pack_sparse_matrix
from jaxlr.core.objective import apply_coefficients
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.shape_validation import check_prediction_shape, check_row_values


def predict_linear(X: Any, theta: Array, offset: Any, layout: ParameterLayout) -> Array:
    """Return z, in the wider of the dtypes of X and `theta`, which must include an intercept."""
    matrix, theta, offset = convert_to_common_float((None if is_sparse(X) else X, theta), (offset,))
    shape = X.shape if is_sparse(X) else matrix.shape
    check_prediction_shape(shape, layout.get_coefficients(theta).shape[-1])
    if is_sparse(X):
        packed = pack_sparse_matrix(X, theta.dtype, False)
        matrix = packed.to_block(packed.center, jnp.ones(shape[1], theta.dtype))
    z = apply_coefficients(theta, matrix, layout)
    if offset is None or offset.ndim == 0:
        return z if offset is None else z + offset
    check_row_values("offset", offset, shape[0], *theta.shape[:-1])
    return z + layout.expand_row_values(offset)
