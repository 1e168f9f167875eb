"""Conversion of any supported container to a NumPy array, without a copy where possible."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
lazy import narwhals as nw

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.host.errors import NonFiniteError, format_value

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]

_CHUNK_ELEMENT_COUNT = 2**18
_NON_NUMERIC_TYPES = (str, bytes, np.datetime64, np.timedelta64, np.complexfloating, np.ndarray)
_UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_\d+__")


def to_numpy(name: str, values: Any) -> NDArray[Any]:
    """Return the values as an array of any dtype. Missing values become NaN or None."""
    if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
        values = np.ma.stack(values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        is_numeric = values.dtype.kind in "biuf"
        return np.ma.filled(values.astype(float if is_numeric else object), np.nan)
    if isinstance(values, np.ndarray | float | int):
        return np.asarray(values)
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by jit, vmap or grad, but this function needs concrete "
            "values. Use jaxlr.solve inside JAX transformations."
        )
    if isinstance(values, jax.Array):
        return np.asarray(jax.device_get(values))  # Explicit, for jax.transfer_guard.
    if is_sparse(values):
        raise TypeError(f"{name} is sparse, which only X may be. Pass {name}.toarray().")
    if isinstance(values, Mapping):
        raise TypeError(
            f"{name} is a {type(values).__name__}, but must be an array or a data frame. For a "
            f"mapping of columns, pass pandas.DataFrame({name}) or polars.DataFrame({name})."
        )
    table = as_table(name, values)
    if table is not None:
        table = drop_stored_index(table) if isinstance(table, nw.DataFrame) else table
        return np.asarray(decode_arrow_dictionaries(table).to_numpy())
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths. Make them equal.") from error
    # NumPy would convert the numbers and NaNs of a mixed list to text.
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def as_table(name: str, values: Any) -> Any:
    """Return a narwhals DataFrame or Series, or None if the values are neither."""
    if isinstance(values, np.ndarray | list | float | int | jax.Array | None):
        return None
    if type(values).__name__ == "RecordBatch":  # narwhals supports only Arrow's Table.
        values = sys.modules["pyarrow"].table(values)
    try:
        table = nw.from_native(values, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} repeats a column name. Rename or drop one. {error}") from error
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Call .collect() on it first.")
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def drop_stored_index(frame: nw.DataFrame[Any]) -> nw.DataFrame[Any]:
    """Remove the columns in which Arrow or Parquet stores the index of a pandas frame."""
    if frame.implementation.is_pandas_like():
        return frame
    index_names = [name for name in frame.columns if _UNNAMED_INDEX_PATTERN.fullmatch(name)]
    if frame.implementation.is_pyarrow():
        metadata = frame.to_native().schema.pandas_metadata or {}
        index_names += metadata.get("index_columns", [])
    stored_names = [name for name in frame.columns if name in index_names]
    return frame.drop(stored_names) if stored_names else frame


def decode_arrow_dictionaries(table: Any) -> Any:
    """Decode dictionary columns, whose nulls ChunkedArray.to_numpy would replace with a level."""
    if not table.implementation.is_pyarrow():
        return table
    if isinstance(table, nw.DataFrame):
        return table.with_columns(*map(decode_arrow_dictionaries, table.iter_columns()))
    native = table.to_native()
    if not sys.modules["pyarrow"].types.is_dictionary(native.type):
        return table
    return nw.from_native(native.cast(native.type.value_type), series_only=True).alias(table.name)


def to_numbers(name: str, array: NDArray[Any], remedy: str = "Pass numbers.") -> NDArray[Any]:
    """Return booleans, integers or floats that JAX can read, with NaN where a value is missing."""
    kind = array.dtype.kind
    if kind in "biuf":
        is_supported = array.dtype.isnative and array.dtype.itemsize <= 8
        return array if is_supported else array.astype(np.float64)
    if kind == "V" and jax.dtypes.issubdtype(array.dtype, np.floating):
        return array.astype(np.float32)  # bfloat16 and the float8 types.
    if kind != "O":
        descriptions = {"c": "complex numbers", "M": "dates", "m": "durations", "V": "records"}
        raise TypeError(f"{name} holds {descriptions.get(kind, 'text')} ({array.dtype}). {remedy}")
    numbers = np.empty(array.shape)
    for index, value in np.ndenumerate(array):
        if is_missing(value):
            numbers[index] = np.nan
        elif hasattr(value, "__float__") and not isinstance(value, _NON_NUMERIC_TYPES):
            numbers[index] = value
        else:
            axes = zip(("row", "column"), index, strict=False)
            location = "".join(f", {axis} {position}" for axis, position in axes)
            raise TypeError(
                f"{name}{location} holds {format_value(value)}, which is not a number. {remedy}"
            )
    return numbers


def is_missing(value: Any) -> bool:
    try:
        return (
            value is None
            or value is np.ma.masked
            or (not getattr(value, "shape", ()) and bool(value != value))
        )
    except TypeError:  # pandas.NA has no truth value.
        return True


def squeeze_column(array: NDArray[Any]) -> NDArray[Any]:
    """Return a single column as a vector, and any other array unchanged."""
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def read_vector(name: str, values: Any) -> NDArray[np.float64]:
    """Return finite float64 values, or raise with the index of the first that is not."""
    vector = to_numbers(name, squeeze_column(to_numpy(name, values))).astype(np.float64, copy=False)
    if not np.isfinite(vector).all():
        index = np.flatnonzero(~np.isfinite(vector))[0]
        location = f" at position {index}" if vector.ndim else ""
        raise make_nonfinite_error(name, vector.flat[index], location)
    return vector


def read_offset(values: Any) -> NDArray[np.float64]:
    """Return finite float64 values. With a column for each class, -inf masks a class."""
    offset = to_numbers("offset", squeeze_column(to_numpy("offset", values)))
    if offset.ndim != 2:
        return read_vector("offset", offset)
    is_masked = np.isneginf(offset)
    if (masked_rows := is_masked.all(axis=1)).any():
        raise ValueError(
            f"offset is -inf for every class in row {np.argmax(masked_rows)}. Leave at least one "
            "class unmasked."
        )
    return np.where(is_masked, -np.inf, read_vector("offset", np.where(is_masked, 0, offset)))


def make_nonfinite_error(name: str, value: float, location: str) -> NonFiniteError:
    is_nan = bool(np.isnan(value))
    description = "a missing value (NaN)" if is_nan else f"an infinite value ({value})"
    message = f"{name} has {description}{location}. Fill in or drop such values first."
    return NonFiniteError(message, name, is_nan)


def is_pandas(values: Any) -> bool:
    return hasattr(values, "iloc")


def check_aligned(**arguments: Any) -> None:
    """Raise if two pandas arguments, or pandas values of a mapping, have different indexes."""
    indexes = []
    for name, values in arguments.items():
        if is_pandas(values):
            indexes.append((name, values.index))
        elif isinstance(values, Mapping):
            indexes += [
                (f"{name}[{format_value(key)}]", column.index)
                for key, column in values.items()
                if is_pandas(column)
            ]
    for name, index in indexes[1:]:
        first_name, expected_index = indexes[0]
        if not index.equals(expected_index):
            raise ValueError(
                f"The indexes of {first_name} and {name} differ, so their rows may be misaligned. "
                f"Pass {name}.loc[{first_name}.index] to match them by label, or "
                f"{name}.to_numpy() to match them by position."
            )


def iterate_row_chunks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield consecutive row ranges of at most `_CHUNK_ELEMENT_COUNT` elements, or of one row."""
    length = max(_CHUNK_ELEMENT_COUNT // max(column_count, 1), 1)
    return (slice(start, start + length) for start in range(0, row_count, length))
