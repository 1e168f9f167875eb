"""Validation of the arguments of `cost` and `solve`, which may be traced."""

from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxlr.core.arrays import broadcast_rows, convert_to_common_float
from jaxlr.core.bounds import Bounds
from jaxlr.core.families.base import BaseFamily, ResponseType
from jaxlr.core.families.registry import check_firth, get_family, resolve_family
from jaxlr.core.matrices.base import DesignMatrix
from jaxlr.core.matrices.sparse_packing import is_sparse, pack_sparse_matrix
from jaxlr.core.matrices.zero_copy import MIN_VIEWED_BYTES, MIN_VIEWED_ROW_COUNT, view_matrix
from jaxlr.core.shape_validation import (
    check_bounds_pair,
    check_feature_shape,
    check_intercept,
    check_not_categorical,
    check_parameter_shape,
    check_penalty_shape,
    check_row_values,
)


class SolveArguments(NamedTuple):
    """The data and the penalties. After validation they are arrays of one float dtype."""

    X: Any  # After validation, an array or a DesignMatrix.
    y: Any
    l2: Any
    l1: Any  # After validation, None if it is known to be 0.
    weights: Any
    offset: Any
    bounds: Any = None  # After validation, a `Bounds` with a limit for each column, or None.

    @property
    def column_count(self) -> int:
        return self.X.column_count if isinstance(self.X, DesignMatrix) else self.X.shape[1]

    @property
    def borrows_memory(self) -> bool:
        return isinstance(self.X, DesignMatrix) and self.X.borrows_memory

    @property
    def total_weight(self) -> Array:
        if self.weights is None:
            return jnp.asarray(len(self.y), self.y.dtype)
        return jnp.sum(self.weights)


class ModelOptions(NamedTuple):
    """The static arguments that define J, as the caller gave them."""

    family: Any
    intercept: bool
    firth: bool = False
    class_count: int | None = None


def validate_arguments(
    arguments: SolveArguments,
    theta: Any,
    options: ModelOptions,
    *,
    for_solver: bool,
    centers_sparse: bool = False,
) -> tuple[SolveArguments, Array | None, BaseFamily]:
    """Return the converted arguments, theta and the family.

    Args:
        theta: The `init` of `solve` if `for_solver`, else the `theta` of `cost`.
        centers_sparse: Whether to center the columns of a sparse X that have no zeros.
    """
    X, given_y, l2, l1, weights, offset, bounds = arguments
    family, has_l1 = get_family(options.family), _may_be_nonzero(l1) or bounds is not None
    check_firth(
        options.firth, family, has_l1 or (options.firth is not False and _may_be_nonzero(l2))
    )
    _check_storage(X, options.firth)
    check_not_categorical(X)
    is_viewed = for_solver and _can_view(X, (arguments, theta))
    is_packed = is_sparse(X) or is_viewed
    dense_X = np.zeros(0, X.dtype) if is_packed else X
    # `cost` computes in theta's dtype if that is wider. `init` does not widen `solve`.
    leading, following = ((dense_X,), (theta,)) if for_solver else ((dense_X, theta), ())
    dense_X, theta, y, l2, l1, weights, offset = convert_to_common_float(
        leading, (*following, given_y, l2, l1 if has_l1 or np.ndim(l1) else None, weights, offset)
    )
    X = X if is_packed else dense_X
    check_feature_shape(X.shape)
    row_count, column_count = X.shape

    class_count = options.class_count
    _check_class_count(class_count, family)
    if family.response_type == ResponseType.NOMINAL:
        if not for_solver and y.ndim == 1 and theta.ndim == 2:
            class_count = len(theta)
        y = _encode_proportions(y, jnp.asarray(given_y).dtype, class_count)
        class_count = y.shape[1]
    elif family.response_type == ResponseType.ORDINAL:
        if not for_solver and y.ndim == 1 and theta.ndim == 1:
            class_count = max(len(theta) - column_count + 1, 2)
        y, class_count = _encode_class_indices(y, given_y, class_count)
    family = resolve_family(family, class_count or 0, has_l1 or not for_solver, options.firth)
    family = family.freeze(y.dtype)

    check_intercept(options.intercept, column_count, family)
    check_row_values("y", y, row_count, family.score_count)
    check_row_values("weights", weights, row_count)
    check_row_values("offset", offset, row_count, family.score_count)
    check_penalty_shape("l2", l2, column_count)
    check_penalty_shape("l1", l1, column_count)
    theta_name = "init" if for_solver else "theta"
    check_parameter_shape(theta_name, theta, column_count, family, options.intercept)
    if is_viewed:
        X = view_matrix(X, row_count)
    elif is_packed and column_count:
        X = pack_sparse_matrix(X, y.dtype, centers_sparse)
    elif is_packed:
        X = jnp.zeros(X.shape, y.dtype)
    bounds = None if bounds is None else _convert_bounds(bounds, column_count, y.dtype)
    return SolveArguments(X, y, l2, l1 if has_l1 else None, weights, offset, bounds), theta, family


def replace_invalid_with_nan(arguments: SolveArguments, family: BaseFamily) -> SolveArguments:
    """Mark values that are out of range, since traced code cannot raise for them."""
    X, y, l2, l1, weights, offset, bounds = arguments
    if bounds is not None:
        is_feasible = (bounds.lower <= bounds.upper) & (bounds.lower < jnp.inf)
        l2 = jnp.where(is_feasible & (bounds.upper > -jnp.inf), l2, jnp.nan)
    is_valid = family.find_valid_responses(y)
    if weights is not None:
        is_valid |= broadcast_rows(weights == 0, y)
    l2, l1, weights = jax.tree.map(lambda x: jnp.where(x >= 0, x, jnp.nan), (l2, l1, weights))
    return SolveArguments(X, jnp.where(is_valid, y, jnp.nan), l2, l1, weights, offset, bounds)


def _convert_bounds(bounds: Any, column_count: int, dtype: DTypeLike) -> Bounds:
    def convert_limit(name: str, limit: Any, default: float) -> Array:
        limit = jnp.asarray(default if limit is None else limit).astype(dtype)
        check_penalty_shape(name, limit, column_count)
        return jnp.broadcast_to(limit, (column_count,))

    check_bounds_pair(bounds)
    lower, upper = bounds
    return Bounds(
        convert_limit("bounds[0]", lower, -np.inf), convert_limit("bounds[1]", upper, np.inf)
    )


def _check_storage(X: Any, firth: bool) -> None:
    if hasattr(X, "todense") and not is_sparse(X):
        raise TypeError(
            f"X is a {type(X).__name__}, which is not supported. Pass a scipy.sparse array, from "
            "outside any JAX transformation, or a dense array."
        )
    if firth and is_sparse(X):
        raise ValueError(
            "firth=True needs a dense X here. Use jaxlr.fit, which takes a sparse one."
        )


def _check_class_count(class_count: Any, family: BaseFamily) -> None:
    if class_count is None:
        return
    if family.response_type not in (ResponseType.NOMINAL, ResponseType.ORDINAL):
        raise ValueError(
            f'class_count={class_count!r} requires family="multinomial" or "ordinal", but '
            f"family={family.name!r}."
        )
    if not (isinstance(class_count, Integral) and int(class_count) >= 2):
        raise ValueError(
            f"class_count must be a Python integer of at least 2, but is {class_count!r}. Under "
            "jax.jit, make it a static argument."
        )


def _check_class_matrix(y: Array, class_count: int | None) -> None:
    if y.ndim != 2 or y.shape[1] < 2 or class_count not in (None, y.shape[1]):
        raise ValueError(
            f"y has shape {y.shape} and class_count={class_count}. Pass one-hot labels with shape "
            "(rows, classes), or class indices with shape (rows,) and class_count."
        )


def _encode_proportions(y: Array, input_dtype: DTypeLike, class_count: int | None) -> Array:
    """Return (rows, classes) from class indices or proportions. An invalid index gives NaN."""
    if y.ndim == 1 and class_count is not None:
        one_hot = y[:, None] == jnp.arange(class_count, dtype=y.dtype)[None]
        return jnp.where(one_hot.any(axis=1, keepdims=True), one_hot.astype(y.dtype), jnp.nan)
    _check_class_matrix(y, class_count)
    if not jnp.issubdtype(input_dtype, jnp.floating) or input_dtype == y.dtype:
        return y
    # Rows sum to 1 only within the rounding error of the dtype that they were given in.
    totals = lax.stop_gradient(jnp.sum(y, axis=1, keepdims=True))
    return y / jnp.where(jnp.abs(totals - 1) <= 2 * float(jnp.finfo(input_dtype).eps), totals, 1)


def _encode_class_indices(y: Array, given_y: Any, class_count: int | None) -> tuple[Array, int]:
    """Return indices and the class count. A row that is neither an index nor one-hot gives NaN."""
    if y.ndim == 1 and class_count is not None:
        return y, class_count
    if y.ndim == 1 and not _is_traced(given_y):
        classes = np.unique(np.asarray(given_y))
        if len(classes) < 2 or not np.array_equal(classes, np.arange(len(classes))):
            raise ValueError(
                f"y must hold each class index from 0 to class_count - 1, but has {len(classes)} "
                f"distinct values from {classes[0]:g} to {classes[-1]:g}. Recode it with "
                "numpy.unique(y, return_inverse=True)[1], or use jaxlr.fit, which takes labels."
            )
        return y, len(classes)
    _check_class_matrix(y, class_count)
    is_one_hot = (jnp.max(y, axis=1) == 1) & (jnp.count_nonzero(y, axis=1) == 1)
    return jnp.where(is_one_hot, jnp.argmax(y, axis=1).astype(y.dtype), jnp.nan), y.shape[1]


def _can_view(X: Any, arguments: Any) -> bool:
    """Return whether X is a large NumPy matrix that a call outside any trace can read in place."""
    is_large = type(X) is np.ndarray and X.ndim == 2 and X.nbytes >= MIN_VIEWED_BYTES
    if not is_large or len(X) < max(MIN_VIEWED_ROW_COUNT, X.shape[1]):
        return False
    if X.dtype not in (np.float32, jnp.result_type(float)):
        return False
    probe = jnp.zeros(())  # It is traced under jit, and otherwise is on the default device.
    arrays = [x for x in (probe, *jax.tree.leaves(arguments)) if isinstance(x, jax.Array)]
    return not _is_traced(arrays) and all(
        device.platform == "cpu" and len(x.devices()) == 1 for x in arrays for device in x.devices()
    )


def _is_traced(values: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))


def _may_be_nonzero(penalty: Any) -> bool:
    return _is_traced(penalty) or bool(np.asarray(penalty).any())
