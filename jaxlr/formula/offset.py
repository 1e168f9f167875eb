"""Evaluating the offset that a formula defines: its offset(...) terms, or a named column."""

from typing import Any

import numpy as np

from jaxlr.formula import frames, variables
from jaxlr.formula.design_matrix import build_design_matrix, fit_design_spec
from jaxlr.formula.expressions import parse_factors
from jaxlr.formula.recipe import DesignSpec
from jaxlr.host.validation.arrays import FloatArray, IndexArray, read_vector

_REMEDY = 'Compute the offset as a column of the data, and pass offset="its name".'


def compute_training_offset(
    offset_spec: DesignSpec, frame: Any, row_indices: IndexArray
) -> FloatArray:
    """Evaluate an offset term. Raise unless prediction can do so without any fitted state.

    Args:
        row_indices: The position in the caller's data of each row of `frame`, for error messages.
    """
    frame, expressions = frame[offset_spec.variables], parse_factors(offset_spec)
    term = f"offset({offset_spec.column_names[0]})"
    for name, variable_type in variables.infer_types(frame, expressions).items():
        if variable_type.is_categorical or variable_type.kind not in variables.NUMERIC_KINDS:
            raise TypeError(
                f"{term} requires numeric columns, but {name!r} has type {frame[name].dtype}. "
                + _REMEDY
            )
    fitted_spec, X, _ = fit_design_spec(offset_spec, frame, allows_saturation=False)
    if fitted_spec.levels or X.column_count != 1:
        raise ValueError(f"{term} must evaluate to one number for each row. {_REMEDY}")
    _check_finite(offset_spec, X.values[:, 0], row_indices)
    if fitted_spec.state or not fitted_spec.row_wise:
        raise ValueError(f"{term} computes a row's value from other rows. {_REMEDY}")
    # Evaluate again with the variable types of `offset_spec`, which prediction uses.
    return build_design_matrix(offset_spec, frame).values[:, 0]


def compute_new_offset(spec: DesignSpec, table: Any) -> FloatArray | None:
    """Return the offset for the rows of `table`, or None if the formula defines no offset."""
    if isinstance(spec.offset, str):
        return read_vector("offset", frames.read_columns(table, [spec.offset])[spec.offset])
    if (offset_spec := spec.build_offset_spec()) is None:
        return None
    frame = frames.read_columns(table, offset_spec.variables)
    offset = build_design_matrix(offset_spec, frame).values[:, 0]
    _check_finite(offset_spec, offset, np.arange(len(offset)))
    return offset


def _check_finite(offset_spec: DesignSpec, offset: FloatArray, row_indices: IndexArray) -> None:
    if not (is_finite := np.isfinite(offset)).all():
        row = np.argmin(is_finite)
        raise ValueError(
            f"offset({offset_spec.column_names[0]}) is {offset[row]} in row {row_indices[row]}, "
            "but must be finite. Drop such rows, for example those with an exposure of 0."
        )
