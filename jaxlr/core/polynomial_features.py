"""The polynomial feature map."""

import math
from itertools import combinations_with_replacement
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxlr.core.shape_validation import check_not_categorical

_MAX_COLUMN_COUNT = 10**6


def polynomial_features(X: Any, degree: int) -> Any:
    """Return every product of 1 to `degree` columns of X: u, v, u^2, uv, v^2, u^3, ...

    There is no constant column. A JAX array gives a JAX array and anything else a NumPy one, so
    float64 data stay float64 whatever `jax_enable_x64` is. Integers become floats, and masked
    values NaN.
    """
    check_not_categorical(X)
    if not isinstance(X, jax.Array):
        X = np.asarray(np.ma.filled(np.ma.asarray(X, np.float64), np.nan))
    if X.ndim != 2 or X.shape[1] == 0:
        raise ValueError(
            f"X must have shape (rows, columns), but has shape {X.shape}. "
            "For a single column, pass X.reshape(-1, 1)."
        )
    if not isinstance(degree, Integral) or degree < 1:
        raise ValueError(f"degree must be an integer of at least 1, but is {degree!r}.")
    if math.comb(X.shape[1] + degree, degree) > _MAX_COLUMN_COUNT:
        raise ValueError(
            f"degree={degree} on {X.shape[1]} columns exceeds the limit of {_MAX_COLUMN_COUNT:,} "
            "columns. Lower the degree or pass fewer columns."
        )
    X = X if jax.dtypes.issubdtype(X.dtype, np.inexact) else X.astype(float)
    blocks = []
    for power in range(1, degree + 1):
        factors = np.array(list(combinations_with_replacement(range(X.shape[1]), power)))
        block = X[:, factors[:, 0]]
        for column_indices in factors.T[1:]:
            block = block * X[:, column_indices]
        blocks.append(block)
    return X.__array_namespace__().concat(blocks, axis=1)
