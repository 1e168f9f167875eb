"""A test on the accelerator that rules out aliasing, so that the host needs no QR."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import factorize_hessian
from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64, is_on_one_accelerator
from jaxlr.host.validation.arrays import BoolArray
from jaxlr.host.validation.features import FeatureMatrix
from jaxlr.host.validation.standardized_design import sample_active_rows

_MAX_VARIANCE_INFLATION = 1e9  # A column is aliased only above 1e22.


def _test_full_rank(X: Array, rows: Array, parameter_mask: Array) -> Array:
    design = jnp.pad(X[rows].astype(float), ((0, 0), (1, 0)), constant_values=1)
    factorization = factorize_hessian(
        dot(design.T, design), parameter_mask.astype(float), 1 / _MAX_VARIANCE_INFLATION
    )
    return factorization.is_positive_definite


_test_full_rank_program = CompiledFunction(_test_full_rank)


def is_clearly_full_rank(
    X: FeatureMatrix, column_mask: BoolArray, intercept: bool, active_mask: BoolArray | None
) -> bool:
    """Return True if the intercept and `column_mask` are well conditioned on a sample of rows.

    False is inconclusive, and is always the result for an X on the host.
    """
    if not is_on_one_accelerator(X.values) or X.column_count > MAX_HESSIAN_SIZE:
        return False
    rows = sample_active_rows(X, active_mask, 4 * X.column_count + 100)
    parameter_mask = np.append(intercept, column_mask)
    with enable_float64():
        return bool(_test_full_rank_program(X.values, rows, parameter_mask))
