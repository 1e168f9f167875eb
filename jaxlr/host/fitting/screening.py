"""L1 fits on wide data: fit a working set of columns, and check the KKT conditions of the rest."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core import derivatives
from jaxlr.core.bounds import Bounds
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.matrices.sparse_packing import is_sparse
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.solver_selection import select_working_set_size
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import replace_features
from jaxlr.host.fitting.device_evaluator import DeviceEvaluator
from jaxlr.host.fitting.regularization_path import PathPoint, fit_warm_started_path
from jaxlr.host.fitting.solver_driver import SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import BoolArray, FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix

_MAX_BATCH_SIZE = 4  # The number of fits whose KKT conditions are checked in one pass over X.
_MIN_SIZE_FACTOR = 1.15  # The working set's size, relative to the number of required columns.
_MAX_RETRIES_AT_SAME_SIZE = 2


def _compute_absolute_gradients(
    problem: Problem, _: Array, thetas: Array, is_cold_start: Array
) -> Array:
    def compute_one(theta: Array) -> Array:
        theta = jnp.where(is_cold_start, 0, problem.to_solver(theta))
        iterate = derivatives.evaluate_iterate(problem, jnp.zeros(()), theta, jnp.zeros_like(theta))
        gradients = jnp.abs(iterate.gradient)
        if (bounds := problem.bounds) is not None:  # A bound at 0 blocks one direction.
            is_blocked = jnp.where(iterate.gradient > 0, bounds.lower, bounds.upper) == 0
            gradients = jnp.where(is_blocked, 0, gradients)
        gradients = gradients.reshape(problem.family.predictor_count, -1)
        return problem.layout.get_coefficients(gradients).max(axis=0)

    constants = problem.constants
    to_user_units = constants.total_weight / constants.standardization.inverse_scale
    return jax.vmap(compute_one)(thetas) * to_user_units[None]


class GradientEvaluator:
    """Computes the gradient of the summed loss for all columns, at up to `batch_size` thetas."""

    def __init__(self, dataset: Dataset, spec: ModelSpec, batch_size: int) -> None:
        self._X, self._spec = dataset.X, spec._replace(l2=np.zeros_like(spec.l2))
        self._evaluator, self.batch_size = DeviceEvaluator(dataset, spec), batch_size

    def compute_absolute_gradients(self, thetas: Sequence[FloatArray]) -> FloatArray:
        """Return, at each theta, the smallest L1 penalty that keeps each zero coefficient at 0."""
        return self._evaluate_batch(thetas, is_cold_start=False)

    def compute_initial_gradients(self) -> FloatArray:
        """Return the absolute gradients at `init`, or else at the solver's initial intercept."""
        return self._evaluate_batch([self._spec.build_initial_theta()], self._spec.init is None)[0]

    def _evaluate_batch(self, thetas: Sequence[FloatArray], is_cold_start: bool) -> FloatArray:
        padded = np.stack([*thetas, *[thetas[-1]] * (self.batch_size - len(thetas))])
        padding = self._evaluator.padding
        arguments = (_compute_absolute_gradients, padding.pad(padded), np.bool_(is_cold_start))
        gradients = self._evaluator.evaluate(self._spec, np.empty(0, np.intp), *arguments)
        if not np.isfinite(gradients).all():
            self._X.check_finite()
        return padding.trim(gradients[: len(thetas)])


def fit_screened_path(
    dataset: Dataset,
    spec: ModelSpec,
    aliased: IndexArray,
    options: SolverOptions,
    penalty_multipliers: Sequence[float],
    progress: Any = None,
) -> Iterator[PathPoint]:
    """Yield the fits of `fit_warm_started_path`, using a working set where that is faster."""
    assert spec.l1 is not None
    l1, remaining, costs = spec.l1, penalty_multipliers, _describe_storage(dataset.X)
    size = select_working_set_size(costs, spec.family, options.method, 0)
    if size is None or not dataset.is_on_one_device:
        yield from fit_warm_started_path(dataset, spec, aliased, options, remaining, progress)
        return
    evaluator = GradientEvaluator(dataset, spec, min(_MAX_BATCH_SIZE, len(remaining)))
    gradients, min_size, retry_count = evaluator.compute_initial_gradients(), 0, 0
    while len(remaining):
        is_required = (l1 == 0) | _find_nonzero_columns(spec) | spec.excludes_zero
        # Repeated retries of one fit enlarge the working set, so this loop terminates.
        size += retry_count > _MAX_RETRIES_AT_SAME_SIZE
        size = max(size, min_size, int(_MIN_SIZE_FACTOR * is_required.sum()))
        if (size := select_working_set_size(costs, spec.family, options.method, size)) is None:
            yield from fit_warm_started_path(dataset, spec, aliased, options, remaining, progress)
            return
        kkt_ratios = np.where(is_required, np.inf, gradients / np.where(is_required, 1, l1))
        columns = np.sort(np.argsort(-kkt_ratios, kind="stable")[:size])
        fixed_columns = np.flatnonzero(np.isin(columns, aliased))
        fits = fit_warm_started_path(
            *_select_columns(dataset, spec, columns), fixed_columns, options, remaining, progress
        )
        is_excluded = ~np.isin(np.arange(len(l1)), columns)
        for fit, gradients in _expand_fits(fits, columns, spec, evaluator):
            spec = spec._replace(init=fit.theta)
            violates_kkt = is_excluded & (gradients > fit.penalty_multiplier * l1)
            if violation_count := int(violates_kkt.sum()):
                min_size = int(_find_nonzero_columns(spec).sum()) + min(violation_count, size // 8)
                retry_count += 1
                break
            remaining, retry_count = remaining[1:], 0
            yield fit


def _expand_fits(
    fits: Iterator[PathPoint], columns: IndexArray, spec: ModelSpec, evaluator: GradientEvaluator
) -> Iterator[tuple[PathPoint, FloatArray]]:
    """Yield each fit of `columns` with a theta for all columns, and its absolute gradients."""
    while batch := list(islice(fits, evaluator.batch_size)):
        thetas = np.zeros((len(batch), *spec.theta_shape))
        thetas[..., spec.get_parameter_indices(columns)] = [fit.theta for fit in batch]
        gradients = evaluator.compute_absolute_gradients(list(thetas))
        for fit, theta, gradient in zip(batch, thetas, gradients, strict=True):
            yield fit._replace(theta=theta), gradient


def _find_nonzero_columns(spec: ModelSpec) -> BoolArray:
    """Return whether each column has a non-zero initial coefficient, for any class."""
    return spec.layout.get_coefficients(np.atleast_2d(spec.build_initial_theta())).any(axis=0)


def _describe_storage(X: FeatureMatrix) -> StorageCosts:
    if is_sparse(X.values):
        return StorageCosts(X.row_count, X.column_count, X.values.nnz, is_sparse=True)
    return StorageCosts(X.row_count, X.column_count, X.row_count * X.column_count)


def _select_columns(
    dataset: Dataset, spec: ModelSpec, columns: IndexArray
) -> tuple[Dataset, ModelSpec]:
    assert spec.l1 is not None
    values = dataset.X.get_dense_block(slice(None), columns)
    subset = replace_features(dataset, FeatureMatrix(values, dataset.X.get_column_labels(columns)))
    init = None if spec.init is None else spec.init[..., spec.get_parameter_indices(columns)]
    bounds = spec.bounds and Bounds(spec.bounds.lower[columns], spec.bounds.upper[columns])
    return subset, spec._replace(l2=spec.l2[columns], l1=spec.l1[columns], init=init, bounds=bounds)
