"""`SeparationReport`: the content of a `SeparationError`."""

from typing import NamedTuple

import numpy as np

from jaxlr.host.diagnostics.margin_constraints import MarginConstraints
from jaxlr.host.validation.arrays import BoolArray, IndexArray


class SeparationReport(NamedTuple):
    """A row is separated if it has a positive margin.

    Attributes:
        columns: The columns of the recession directions.
        rows: The indices of the separated rows. For partitioned data they can be truncated.
        separated_row_count: The number of separated rows.
        predicted_row_count: The number of those in which every active margin is positive.
    """

    columns: IndexArray
    rows: IndexArray
    separated_row_count: int
    predicted_row_count: int


def build_separation_report(
    columns: IndexArray, constraints: MarginConstraints, has_positive_margin: BoolArray
) -> SeparationReport:
    rows = np.flatnonzero(has_positive_margin.any(axis=1))
    is_predicted = (has_positive_margin[rows] == constraints.is_active[rows]).all(axis=1)
    return SeparationReport(columns, rows, len(rows), int(is_predicted.sum()))
