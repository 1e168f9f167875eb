"""The values of a model file's header: JSON's types, with a tag on each that JSON would change."""

import datetime
import sys
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
lazy import pandas as pd

from jaxlr.host.errors import format_value

MAX_TEXT_ARRAY_BYTES = 2**28


def encode_value(value: Any) -> Any:
    match value:
        case np.ndarray() if value.dtype.kind in "biufUSO":
            return {
                "array": encode_value(value.tolist()),
                "dtype": value.dtype.str if value.dtype.kind in "biufO" else None,
            }
        case np.generic() if value.dtype.kind in "biuf":
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode_value(item) for item in value]
        case tuple():
            return {"tuple": encode_value(list(value))}
        case dict():
            return {"dict": [encode_value(list(pair)) for pair in value.items()]}
        case bytes():
            return {"bytes": value.hex()}
        case _ if "pandas" in sys.modules and (encoded := _encode_pandas_value(value)):
            return encoded
        case datetime.datetime():
            return {"datetime": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.time():
            return {"time": value.isoformat()}
        case datetime.tzinfo() if key := getattr(value, "key", getattr(value, "zone", None)):
            return {"timezone": key}
        case datetime.tzinfo() if (utc_offset := value.utcoffset(None)) is not None:
            return {"utc_offset": utc_offset.total_seconds()}
    raise TypeError(
        f"The model holds {format_value(value)}, and a {type(value).__name__} cannot be saved. "
        "Use text, numbers, dates or intervals for labels, levels and column names, and a "
        "ZoneInfo for a time zone."
    )


def _encode_pandas_value(value: Any) -> dict[str, Any] | None:
    match value:
        case pd.Timestamp():
            return {"timestamp": value.isoformat()}
        case datetime.timedelta():
            return {"timedelta": pd.Timedelta(value).isoformat()}
        case pd.Interval():
            return {"interval": encode_value([value.left, value.right, value.closed])}
        case pd.Period():
            return {"period": [value.ordinal, value.freqstr]}
    return None


def decode_value(value: Any) -> Any:
    match value:
        case {"array": items, "dtype": dtype}:
            return _decode_array(decode_value(items), dtype)
        case {"tuple": list(items)}:
            return tuple(decode_value(items))
        case {"dict": list(pairs)}:
            return dict(decode_value(pairs))
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"datetime": text}:
            return datetime.datetime.fromisoformat(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"time": text}:
            return datetime.time.fromisoformat(text)
        case {"timezone": str(key)}:
            return ZoneInfo(key)
        case {"utc_offset": seconds}:
            return datetime.timezone(datetime.timedelta(seconds=seconds))
        case {"timestamp": str(text)} if len(text) < 64:
            return pd.Timestamp(text)
        case {"timedelta": str(text)} if len(text) < 64:
            return pd.Timedelta(text)
        case {"interval": [left, right, closed]}:
            return pd.Interval(decode_value(left), decode_value(right), closed)
        case {"period": [int(ordinal), str(frequency)]} if len(frequency) < 64:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case dict():
            raise ValueError("it holds a value of an unknown kind")
        case list():
            return [decode_value(item) for item in value]
    return value


def _decode_array(items: Any, dtype: Any) -> Any:
    if dtype is not None:
        if not isinstance(dtype, str) or np.dtype(dtype).kind not in "biufO":
            raise ValueError("it holds an array of an unknown type")
        return np.array(items, dtype)
    # Every element of a text array takes the size of the longest.
    elements = np.array(items, object).ravel()
    if 4 * len(elements) * max(map(len, elements), default=0) > MAX_TEXT_ARRAY_BYTES:
        raise ValueError(f"it holds a text array of more than {MAX_TEXT_ARRAY_BYTES} bytes")
    if not all(isinstance(element, str | bytes) for element in elements):
        raise ValueError("it holds a text array with other values")
    return np.array(items)
