"""The columns of zeros that a device's X has beyond the user's. Their coefficients stay at 0."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxlr.core.bounds import Bounds
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.host.model_spec import ModelSpec


class ColumnPadding(NamedTuple):
    """Converts arrays that have an axis of columns, or of intercepts and then columns."""

    column_count: int  # Of the padding alone.

    def pad(self, values: NDArray[Any], fill_value: Any = 0) -> NDArray[Any]:
        """Extend the last axis."""
        if not self.column_count:
            return values
        length = values.shape[-1]
        padded = np.full((*values.shape[:-1], length + self.column_count), fill_value, values.dtype)
        padded[..., :length] = values
        return padded

    def pad_penalty(self, penalty: Any) -> Any:
        """Repeat the last value, so that a penalty on every column remains one."""
        return None if penalty is None else self.pad(penalty, penalty[-1] if len(penalty) else 0)

    def pad_bounds(self, bounds: Bounds | None) -> Bounds | None:
        return bounds and Bounds(self.pad(bounds.lower, -np.inf), self.pad(bounds.upper, np.inf))

    def trim(self, values: Any) -> NDArray[Any]:
        """Shorten the last axis."""
        values = np.asarray(values)
        return values[..., : values.shape[-1] - self.column_count]


def get_column_padding(data: DeviceDataset, spec: ModelSpec) -> ColumnPadding:
    return ColumnPadding(data.X.column_count - spec.column_count)
