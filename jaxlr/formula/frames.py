"""Reading the columns of a pandas, polars or Arrow table, or of a dict, as pandas columns."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxlr.host.errors import format_items
from jaxlr.host.validation.arrays import as_table, check_aligned, is_pandas
from jaxlr.host.validation.response import get_category_order


def read_table(data: Any, **row_arguments: Any) -> Any:
    """Return a narwhals frame that is unaffected by later assignments to `data`.

    Raise unless the pandas objects among `data` and `row_arguments` have equal indexes.
    """
    check_aligned(data=data, **row_arguments)
    data = _convert_mapping(data) if isinstance(data, Mapping) else data
    table = as_table("data", data.copy(deep=False) if is_pandas(data) else data)
    if not isinstance(table, nw.DataFrame):
        raise TypeError(
            f"A formula needs a data frame, not {type(data).__name__}. Pass a pandas, polars or "
            "Arrow table with the columns that it names."
        )
    if not is_pandas(data):
        return table[:, :]
    return as_table("data", table.to_native().rename(columns=str))


def read_columns(table: Any, names: list[str]) -> Any:
    """Return the named columns as a pandas frame with a default index."""
    available_names = set(table.columns)
    if absent_names := [name for name in names if name not in available_names]:
        raise ValueError(
            f"The data lack {format_items('column', absent_names)}, which the formula needs."
        )
    columns = {name: _convert_column(table[name]) for name in names}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(table)))


def convert_byte_order(values: Any) -> Any:
    """Return an array or a Series in native byte order, which pandas needs to select rows."""
    is_swapped = isinstance(values.dtype, np.dtype) and not values.dtype.isnative
    return values.astype(values.dtype.newbyteorder()) if is_swapped else values


def _convert_mapping(data: Mapping[Any, Any]) -> Any:
    """Return a dict of columns as a frame. A dict of scalars is one row."""
    columns = {}
    for name, values in data.items():
        series = None if is_pandas(values) else as_table(f"data[{name!r}]", values)
        columns[name] = _convert_column(series).array if isinstance(series, nw.Series) else values
    is_one_row = columns and not any(map(pd.api.types.is_list_like, columns.values()))
    try:
        return pd.DataFrame(columns, index=[0] if is_one_row else None)
    except ValueError as error:
        raise ValueError(
            f"data is not a table ({error}). Pass columns of equal length, or scalars for one row."
        ) from error


def _convert_column(column: Any) -> Any:
    native = column.to_native()
    if is_pandas(native):
        if not isinstance(native.dtype, pd.ArrowDtype):
            return convert_byte_order(native.reset_index(drop=True))
        column = nw.from_native(native.array.__arrow_array__(), series_only=True)
    if column.implementation.is_pyarrow() and _has_pandas_extension_type(column.to_native()):
        return _convert_extension_array(column.to_native().combine_chunks())
    dtype = column.dtype
    if isinstance(dtype, nw.Categorical | nw.Enum):
        order = get_category_order(column.to_native())
        return pd.Series(pd.Categorical(column.to_list(), order, ordered=order is not None))
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        utc_values = pd.Series(column.to_numpy())
        return utc_values.dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    is_array = dtype.is_numeric() or isinstance(dtype, nw.Datetime | nw.Duration)
    return pd.Series(column.to_numpy() if is_array else column.to_list())


def _has_pandas_extension_type(array: Any) -> bool:
    """Return whether an Arrow array holds pandas' intervals or periods, in a dictionary or not."""
    value_type = getattr(array.type, "value_type", array.type)
    return getattr(value_type, "extension_name", "").startswith("pandas.")


def _convert_extension_array(array: Any) -> Any:
    if not hasattr(array, "dictionary"):
        return array.to_pandas()
    codes, categories = array.indices.fill_null(-1).to_numpy(), array.dictionary.to_pandas()
    return pd.Series(pd.Categorical.from_codes(codes, categories, array.type.ordered))
