"""Converting the `hypothesis` and `value` of a Wald test to a contrast matrix and a vector."""

from typing import Any, NamedTuple

import numpy as np

from jaxlr.host.errors import format_items
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray, is_pandas, read_vector


class ParameterIndex(NamedTuple):
    """The reported parameters, for lookup by name.

    Attributes:
        estimated_mask: False for each aliased parameter.
        columns: The column of X of each parameter, or -1.
        term_columns: The columns of X of each term.
    """

    names: list[str]
    estimated_mask: BoolArray
    columns: IndexArray
    term_columns: dict[str, IndexArray]

    def find_indices(self, names: Any) -> IndexArray:
        """Return the parameter indices of the named terms or parameters, in the order given."""
        indices: list[int] = []
        for name in np.ravel(names).tolist():
            if name in self.term_columns:
                indices += np.flatnonzero(np.isin(self.columns, self.term_columns[name])).tolist()
            elif name in self.names:
                indices.append(self.names.index(name))
            else:
                raise ValueError(
                    f"hypothesis contains {name!r}, which is not a term, nor among the "
                    f"{format_items('name', self.names)}."
                )
        return np.array(indices, np.intp)


def read_contrasts(
    hypothesis: Any, value: Any, parameters: ParameterIndex
) -> tuple[FloatArray, FloatArray]:
    """Return (matrix, target) for the hypothesis matrix @ estimate = target."""
    matrix = _build_contrast_matrix(hypothesis, parameters, skips_aliased=np.ndim(value) == 0)
    target, parameter_count = read_vector("value", value), len(parameters.names)
    if matrix.shape[1:] != (parameter_count,) or target.shape not in ((), (len(matrix),)):
        raise ValueError(
            f"hypothesis must have a column for each of the {parameter_count} names, and value "
            "must be a scalar or have an entry for each row of hypothesis, but their shapes are "
            f"{matrix.shape} and {target.shape}."
        )
    return matrix, target


def _build_contrast_matrix(
    hypothesis: Any, parameters: ParameterIndex, skips_aliased: bool
) -> FloatArray:
    parameter_count = len(parameters.names)
    if hasattr(hypothesis, "columns"):  # The columns of a data frame are parameter names.
        indices = parameters.find_indices(list(hypothesis.columns))
        matrix = np.zeros((len(hypothesis), parameter_count))
        matrix[:, indices] = read_vector("hypothesis", hypothesis).reshape(-1, len(indices))
        return matrix
    if all(isinstance(name, str) for name in np.ravel(hypothesis)):
        indices = parameters.find_indices(hypothesis)
        if skips_aliased:
            indices = indices[parameters.estimated_mask[indices]]
        return np.eye(parameter_count)[indices]
    if is_pandas(hypothesis) and isinstance(hypothesis.index[0], str):
        return _build_contrast_matrix(hypothesis.to_frame().T, parameters, skips_aliased)
    return np.atleast_2d(read_vector("hypothesis", hypothesis).reshape(np.shape(hypothesis)))
