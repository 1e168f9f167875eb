"""Padding chunks of rows to a few lengths, so that a compiled function is reused."""

from typing import Any

import numpy as np

from jaxlr.host.validation.arrays import FloatArray


def choose_padded_length(row_count: int, chunk: slice) -> int:
    """Return the length of a chunk from `iterate_row_chunks`, or a smaller power of 2."""
    return int(min(chunk.stop - chunk.start, 2 ** row_count.bit_length()))


def pad_with_last_row(values: Any, length: int) -> FloatArray:
    """Repeat the last row. At a row of zeros, a family's loss or mean can be non-finite."""
    widths = [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(np.asarray(values, np.float64), widths, mode="edge")
