"""Reading X: a matrix of numbers, with its column names if it has any."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
lazy import narwhals as nw

from jaxlr.core.matrices.blocks import multiply_fused
from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.parameters import ParameterLayout
from jaxlr.host.errors import format_items
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64, is_device_resident, is_sharded, shard_by_rows
from jaxlr.host.validation.arrays import (
    FloatArray,
    IndexArray,
    as_table,
    drop_stored_index,
    is_missing,
    is_pandas,
    iterate_row_chunks,
    make_nonfinite_error,
    to_numbers,
    to_numpy,
)
from jaxlr.host.validation.frame_encoding import FrameEncoding

_REMEDY = (
    "Convert it to numbers: one 0/1 column for each level of a category but the first "
    "(pandas.get_dummies, polars' to_dummies), or the time since some date. To fit a frame with a "
    "column of categorical type, use fit, fit_path, an estimator, or fit_batches with that "
    "type in the first batch."
)

_DEFAULT_LAYOUT = ParameterLayout()


def _take_rows(X: jax.Array, rows: jax.Array) -> jax.Array:
    return X[rows].astype(np.float64)


_multiply_program = CompiledFunction(multiply_fused)
_take_rows_program = CompiledFunction(_take_rows)


class FeatureMatrix(NamedTuple):
    values: Any  # A NumPy array, a CSR array, or a JAX array that stays on its accelerator.
    names: list[Hashable] | None
    encoding: FrameEncoding | None = None  # Set if the columns come from categorical ones.

    @property
    def row_count(self) -> int:
        return int(self.values.shape[0])

    @property
    def column_count(self) -> int:
        return int(self.values.shape[1])

    def get_column_labels(self, columns: Iterable[int]) -> list[Hashable]:
        """Return the columns' names, or their indices if there are no names."""
        return [int(j) if self.names is None else self.names[j] for j in columns]

    def matvec(self, coef: FloatArray) -> FloatArray:
        """Return X @ coef without making a float64 copy of a dense X."""
        X = self.values
        if is_device_resident(X):
            with enable_float64():
                return np.array(_multiply_program(X, coef))
        with np.errstate(all="ignore"):  # Callers test the result for NaN.
            if X.dtype == np.float64 or self.row_count == 0 or is_sparse(X):
                return X @ coef
            return np.concatenate([X[rows] @ coef for rows in iterate_row_chunks(*X.shape)])

    def apply_coefficients(
        self, theta: FloatArray, layout: ParameterLayout = _DEFAULT_LAYOUT
    ) -> FloatArray:
        """Return intercept + X @ coef, with a column for each class or threshold of theta."""
        intercept, coef = layout.split_parameters(theta)
        return layout.expand_row_values(self.matvec(coef.T)) + intercept

    def take_rows(self, rows: IndexArray) -> FeatureMatrix:
        """Return a copy of some rows on the host. A sparse X stays sparse."""
        is_dense = not is_sparse(self.values)
        return self._replace(values=self.get_dense_block(rows) if is_dense else self.values[rows])

    def get_dense_block(
        self, rows: IndexArray | slice, columns: IndexArray | slice = slice(None)
    ) -> NDArray[Any]:
        """Return part of X as a dense NumPy array."""
        if is_sparse(self.values):
            return self.values[rows][:, columns].toarray()
        if not is_device_resident(self.values):
            return self.values[rows][:, columns]
        with enable_float64():
            # A slice of a sharded array would gather all of it first.
            indices = np.arange(*rows.indices(self.row_count)) if isinstance(rows, slice) else rows
            return np.array(_take_rows_program(self.values, indices))[:, columns]

    def check_finite(self, rows: IndexArray | None = None) -> None:
        """Raise with the location of the first NaN or infinity in `rows`, by default all rows."""
        if is_sparse(self.values):
            entries = np.flatnonzero(~np.isfinite(self.values.data))
            invalid_rows = np.searchsorted(self.values.indptr, entries, "right") - 1
            rows = invalid_rows if rows is None else invalid_rows[np.isin(invalid_rows, rows)]
        elif rows is None:
            rows = np.arange(self.row_count)
        for chunk in iterate_row_chunks(len(rows), self.column_count):
            values = self.get_dense_block(rows[chunk])
            if not (is_finite := np.isfinite(values)).all():
                index, column = np.argwhere(~is_finite)[0]
                column_label = format_items("column", self.get_column_labels([int(column)]))
                location = f" in row {rows[chunk][index]}, {column_label}"
                raise make_nonfinite_error("X", values[index, column], location)


def read_features(X: Any, expected_columns: Sequence[Hashable] | None = None) -> FeatureMatrix:
    """Convert X. From a data frame, select `expected_columns` in that order."""
    if type(X) is np.ndarray:  # The tests below would be a fifth of the time to predict one row.
        return FeatureMatrix(to_numbers("X", X, _REMEDY), None)
    X = shard_by_rows(X) if is_sharded(X) else X
    if is_device_resident(X):
        return FeatureMatrix(X, None)
    if is_sparse(X):
        return FeatureMatrix(_convert_to_csr(X), None)
    frame = as_table("X", X)
    if not isinstance(frame, nw.DataFrame):
        return FeatureMatrix(to_numbers("X", to_numpy("X", X), _REMEDY), None)

    if expected_columns is None:
        frame = drop_stored_index(frame)
        return FeatureMatrix(_convert_frame(frame), list(frame.columns))
    frame = select_columns(frame, expected_columns)
    return FeatureMatrix(_convert_frame(frame), list(expected_columns))


def select_columns(frame: nw.DataFrame[Any], names: Sequence[Hashable]) -> nw.DataFrame[Any]:
    """Return the columns of a fit, in its order."""
    if list(names) == frame.columns:
        return frame
    column_indices: dict[Hashable, int] = {name: j for j, name in enumerate(frame.columns)}
    if missing := [name for name in names if name not in column_indices]:
        raise ValueError(
            f"X lacks {format_items('column', missing)}, which the model was fitted on. Pass "
            "all the columns of the fit, in any order."
        )
    return frame[:, [column_indices[name] for name in names]]


def _convert_to_csr(X: Any) -> Any:
    if X.ndim != 2:
        return X  # Callers check the shape.
    to_numbers("X", np.empty(0, X.dtype), _REMEDY)
    matrix = X.tocsr()
    if matrix.dtype in (np.float32, np.float64):
        return matrix
    if not matrix.has_canonical_format:
        # Duplicate entries are combined in the original dtype: by logical or for booleans.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix.astype(np.float64)


def _is_zero_filled_sparse(dtype: Any) -> bool:
    """Return whether `dtype` is a numeric pandas SparseDtype with fill value 0 or False."""
    if not hasattr(dtype, "fill_value") or dtype.subtype.kind not in "biuf":
        return False
    return not is_missing(dtype.fill_value) and dtype.fill_value == 0


def _convert_frame(frame: nw.DataFrame[Any]) -> Any:
    native = frame.to_native()
    if is_pandas(native):
        dtypes = set(native.dtypes)
        if len(dtypes) == 1 and all(isinstance(k, np.dtype) and k.kind in "biuf" for k in dtypes):
            return to_numbers("X", native.to_numpy())  # pandas returns a view of its memory.
        if dtypes and all(map(_is_zero_filled_sparse, dtypes)):
            # The common dtype of booleans and numbers would be object, which SciPy rejects.
            if len(dtypes) > 1:
                native = native.astype(sys.modules["pandas"].SparseDtype(np.float64, 0.0))
            return _convert_to_csr(native.sparse.to_coo())
    elif frame.implementation.is_polars() and set(frame.schema.dtypes()) in (
        {nw.Float64()},
        {nw.Float32()},
    ):
        return frame.to_numpy()
    values = np.empty(frame.shape, order="F")
    for j, column in enumerate(frame.iter_columns()):
        values[:, j] = convert_column(column)
    return values


def convert_column(column: nw.Series[Any]) -> NDArray[Any]:
    name, dtype = f"X column {column.name!r}", column.dtype
    if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown)):
        type_name = type(dtype).__name__  # The repr of an Enum lists all its categories.
        raise TypeError(f"{name} has type {type_name}, which is not numeric. {_REMEDY}")
    return to_numbers(name, column.to_numpy(), _REMEDY)
