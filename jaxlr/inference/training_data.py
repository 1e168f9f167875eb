"""`TrainingData`: what a `Model` retains from its fit for inference."""

import zlib
from typing import NamedTuple

import numpy as np

from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.formula.recipe import FormulaSource
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray, IndexArray


class TrainingData(NamedTuple):
    """An unpenalized fit that converged. It refers to the caller's arrays, and copies none.

    Attributes:
        cost: J at the solver's last iterate, one step before `theta`.
        total_weight: That of `dataset` at the time of the fit.
    """

    dataset: Dataset
    spec: ModelSpec
    theta: FloatArray
    aliased: IndexArray
    cost: float
    total_weight: float
    tol: float
    row_order_checksum: int
    source: FormulaSource | None = None

    @property
    def intercept_count(self) -> int:
        """The number of fitted intercepts or thresholds for each coefficient vector."""
        return self.spec.layout.intercept_count if self.spec.intercept else 0

    @property
    def rank(self) -> int:
        """The number of estimated parameters for each coefficient vector."""
        return self.intercept_count + self.spec.column_count - len(self.aliased)

    @property
    def unscaled_total_weight(self) -> float:
        """The sum of the weights in the caller's units."""
        return self.total_weight * self.dataset.weight_scale

    @property
    def column_names(self) -> list[str]:
        if (names := self.dataset.X.names) is None:
            return [f"x{index}" for index in range(self.spec.column_count)]
        return [*map(str, names)]

    @property
    def term_columns(self) -> dict[str, IndexArray]:
        """The column indices of each term. Without a formula, each column of the data is a term."""
        indices = {name: index for index, name in enumerate(self.column_names)}
        if (encoding := self.dataset.X.encoding) is not None:
            columns = {
                str(each.name): [*map(str, each.coefficient_names)] for each in encoding.columns
            }
        else:
            columns = {name: [name] for name in indices}
        columns = columns if self.source is None else self.source.design_spec.columns
        return {
            term: np.array([indices[name] for name in names], np.intp)
            for term, names in columns.items()
        }

    @property
    def reported_columns(self) -> IndexArray:
        """The column of X of each reported parameter, or -1 for an intercept or a threshold."""
        columns = np.arange(-self.intercept_count, self.spec.column_count).clip(min=-1)
        return np.tile(columns, self.spec.family.predictor_count)

    def convert_to_reported(self, values: FloatArray) -> FloatArray:
        """Map leading axes in the layout of theta to one axis of reported parameters.

        An intercept that is fixed at 0 is omitted, and classes become contrasts with the first.
        """
        start = self.spec.layout.intercept_count - self.intercept_count
        if not self.spec.family.score_count:
            return values[start:]
        return (values[1:, start:] - values[:1, start:]).reshape(-1, *values.shape[2:])

    def check_in_memory(self, operation: str) -> None:
        if self.dataset.is_partitioned:
            raise ValueError(
                f"{operation} requires all rows in the memory of one process, but the fit was "
                "streamed or distributed. Fit the rows with jaxlr.fit."
            )


def compute_row_order_checksum(dataset: Dataset) -> int:
    """Return a checksum of a sample of rows, since J is invariant to a permutation of the rows."""
    X, rows = dataset.X, slice(None, None, dataset.X.row_count // 64 + 1)
    sample = dataset.y[:4096] if is_sparse(X.values) else X.get_dense_block(rows)
    return zlib.crc32(sample.tobytes())
