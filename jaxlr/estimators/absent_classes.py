"""Training rows in which some classes have no weight, as in a bootstrap sample or a fold.

With an intercept the optimum is a limit, in which such a class has intercept -inf. A theta matrix
has one row [intercept, *coef] for each row of an estimator's `coef_`.
"""

import numpy as np
from numpy.typing import NDArray

from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import InMemoryDataset, replace_row_values
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray
from jaxlr.host.validation.fit_arguments import ModelArguments, read_model_spec

_UNDERFLOW_MARGIN = 1000.0  # exp(-1000) is exactly 0 in float64.
_ROUNDING_MARGIN = -np.log(np.finfo(float).eps)  # 1 + exp(-36) is 1 to rounding error.


def find_weighted_classes(dataset: Dataset, weights: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the classes that have a row of positive weight."""
    codes = dataset.y[weights > 0].astype(np.intp)
    return np.bincount(codes, minlength=len(np.asarray(dataset.classes))) > 0


def apply_weights(
    dataset: InMemoryDataset, spec: ModelSpec, weights: FloatArray | None
) -> tuple[Dataset, ModelSpec]:
    """Set `weights`, before any penalty. With an intercept, drop the classes of no weight."""
    if weights is None:
        return dataset, spec
    if not (spec.intercept or find_weighted_classes(dataset, weights).all()):
        return replace_row_values(dataset, weights=weights), spec
    dataset = dataset.with_weights(weights)
    # A multinomial model stays multinomial with two classes, as `coef_` has a row for each.
    arguments = ModelArguments(spec.family.argument, intercept=spec.intercept)
    weighted_spec = read_model_spec(arguments, dataset.X, dataset.classes)._replace(
        bounds=spec.bounds
    )
    return dataset, weighted_spec.with_penalties(weighted_spec.l2, None)


def solve_single_class(
    dataset: Dataset, spec: ModelSpec, weights: FloatArray | None
) -> FloatArray | None:
    """Return the limiting theta matrix if only one class has weight, else None."""
    if weights is None or not spec.intercept:
        return None
    has_weight = find_weighted_classes(dataset, weights)
    if np.count_nonzero(has_weight) != 1:
        return None
    dataset.X.check_finite()  # The solver, which would detect a NaN, does not run.
    if spec.family.score_count:
        intercept = np.where(has_weight, 0, -np.inf)
    else:
        intercept = np.array([np.inf if has_weight[1] else -np.inf])
    coef = np.zeros((len(intercept), spec.column_count))
    return spec.layout.join_parameters(intercept, coef.clip(*spec.bounds or (None, None)))


def clip_infinite_scores(z: FloatArray, intercept: FloatArray) -> FloatArray:
    """Replace the scores of infinite intercepts by finite ones with the same probabilities."""
    is_infinite = np.isinf(intercept)
    if not is_infinite.any():
        return z
    if z.ndim == 1:
        return np.clip(z, -_UNDERFLOW_MARGIN, _UNDERFLOW_MARGIN)
    return np.where(is_infinite, np.minimum(z.max(axis=1, keepdims=True), 0) - _UNDERFLOW_MARGIN, z)


def average_theta_matrices(matrices: FloatArray) -> FloatArray:
    """Average over the folds. An intercept stays infinite only if it is so in every fold."""
    finite = np.nan_to_num(matrices, nan=np.nan, posinf=_ROUNDING_MARGIN, neginf=-_ROUNDING_MARGIN)
    return np.where((matrices == matrices[0]).all(axis=0), matrices[0], finite.mean(axis=0))
