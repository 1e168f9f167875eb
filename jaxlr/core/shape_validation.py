"""Validators that read only shapes, so that they apply to traced and concrete arrays alike."""

from typing import Any

import numpy as np

from jaxlr.core.families.base import BaseFamily


def check_feature_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must have shape (rows, columns), but has shape {shape}. "
            "For a single column, pass X.reshape(-1, 1)."
        )
    if shape[0] == 0:
        raise ValueError("X has no rows. Check the filter or the file that it came from.")


def check_intercept(intercept: Any, column_count: int, family: BaseFamily) -> None:
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, not {intercept!r}.")
    if not intercept and family.layout.has_thresholds:
        raise ValueError(
            f"intercept=False is not possible with family={family.name!r}, whose thresholds are "
            'its intercepts. Omit intercept, and any "0 +" or "- 1" in a formula.'
        )
    if column_count == 0 and not intercept:
        raise ValueError("X has no columns and intercept=False, so there is nothing to fit.")


def check_not_categorical(X: Any) -> None:
    """Conversion to an array would treat the levels of a data frame's column as quantities."""
    dtypes = getattr(X, "dtypes", ()) if hasattr(X, "columns") else ()
    if any(hasattr(dtype, "categories") for dtype in dtypes):
        raise TypeError(
            "X has a categorical column, which only fit, fit_path, fit_batches, formulas and the "
            "estimators accept. Convert it to indicator columns, for example with "
            "pandas.get_dummies."
        )


def check_bounds_pair(bounds: Any) -> None:
    # A list of two pairs could be SciPy's (lower, upper) for each of two columns.
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not is_pair or (isinstance(bounds, list) and any(type(each) is tuple for each in bounds)):
        raise TypeError(
            "bounds must be a tuple (lower, upper), each of which is None, a number, or a value "
            "for each column. For non-negative coefficients, pass bounds=(0, None)."
        )


def check_penalty_shape(name: str, values: Any, column_count: int) -> None:
    if values is not None and values.shape not in ((), (column_count,)):
        raise ValueError(
            f"{name} has shape {values.shape}, but X has {column_count} columns. Pass one number, "
            "or one for each column; the intercept is never penalized or bounded."
        )


def check_parameter_shape(
    name: str, values: Any, column_count: int, family: BaseFamily, intercept: bool
) -> None:
    """Raise unless `values` is None or has the shape of the user's theta."""
    *class_shape, length = family.get_theta_shape(column_count)
    shape = (*class_shape, length if intercept else column_count)
    if values is not None and values.shape != shape:
        layout = family.layout.description if intercept else "coef alone, as intercept=False"
        raise ValueError(
            f"{name} must have shape {shape}, but has shape {values.shape}. "
            f"Pass {layout}{', for each class' if class_shape else ''}."
        )


def check_row_values(name: str, values: Any, row_count: int, class_count: int = 0) -> None:
    """Raise unless `values` is None or has one value per row, and per class if there are any."""
    shape = (row_count, class_count) if class_count else (row_count,)
    if values is not None and values.shape != shape:
        unit = "row of X and each class" if class_count else "row of X"
        raise ValueError(
            f"{name} must have shape {shape}, one value for each {unit}, but has shape "
            f"{values.shape}. Pass a {'matrix' if class_count else 'vector'} aligned with X."
        )


def check_prediction_shape(shape: tuple[int, ...], column_count: int) -> None:
    if shape[1:] != (column_count,):
        raise ValueError(
            f"X must have shape (rows, {column_count}), with the columns that the model was fitted "
            f"on, but has shape {shape}. For a single row, pass X[[i]] or X.iloc[[i]]."
        )
