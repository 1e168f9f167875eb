"""Ridge fits on wide data, in the row space of X, which contains the optimum.

With S = (X - mean) / sqrt(l2) and S S' = L L', a fit of L with unit penalties has the same cost and
the same linear predictors as the fit of X, but only as many columns as there are rows.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import qr, solve_triangular

from jaxlr.core.solution import Status
from jaxlr.core.solvers.convergence import decide_projected_status
from jaxlr.core.solvers.solver_selection import selects_projection
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import replace_features
from jaxlr.host.fitting.regularization_path import PathPoint, fit_warm_started_path
from jaxlr.host.fitting.solver_driver import SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.runtime.shape_buckets import round_up_to_fine_bucket
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.host.validation.features import FeatureMatrix

_CHUNK_ELEMENT_COUNT = 2**21


class RowSpaceBasis(NamedTuple):
    """The LQ factorization S = L Q', where Q has orthonormal columns.

    Attributes:
        expand: v -> v Q', from the coefficients of L to those of S.
        project: v -> v Q.
    """

    lower: FloatArray
    expand: Callable[[FloatArray], FloatArray]
    project: Callable[[FloatArray], FloatArray]


class ScaledMatrix:
    """S, whose columns are computed on demand."""

    def __init__(self, dataset: Dataset, spec: ModelSpec) -> None:
        self._dataset, self._spec = dataset, spec
        self._X, self._scale = dataset.X.values, 1 / np.sqrt(spec.l2)
        self._mean = self._X.mean(0, np.float64) if spec.intercept else 0 * self._scale

    def compute_columns(self, columns: slice | IndexArray) -> FloatArray:
        chunk = self._X[:, columns] - self._mean[columns]
        chunk *= self._scale[columns]
        return chunk

    def iterate_chunks(self) -> Iterator[tuple[slice, FloatArray]]:
        length = _CHUNK_ELEMENT_COUNT // len(self._X)
        slices = (slice(start, start + length) for start in range(0, len(self._mean), length))
        return ((columns, self.compute_columns(columns)) for columns in slices)

    def expand_theta(self, basis: RowSpaceBasis, theta: FloatArray) -> FloatArray:
        """Convert a theta for L to one for X."""
        intercept, coef = self._spec.layout.split_parameters(theta)
        coef = basis.expand(coef[..., : len(self._X)]) * self._scale
        return self._spec.layout.join_parameters(intercept - coef @ self._mean, coef)

    def project_problem(self, basis: RowSpaceBasis) -> tuple[Dataset, ModelSpec]:
        """Return the dataset and the spec of the fit of L."""
        spec, row_count, init = self._spec, len(self._X), None
        # Columns of zeros let similar row counts share a program, and fill whole cache lines.
        column_count = (round_up_to_fine_bucket(row_count) // 8 + 1) * 8
        if spec.init is not None:
            intercept, coef = spec.layout.split_parameters(spec.init)
            projected = np.zeros((*coef.shape[:-1], column_count))
            projected[..., :row_count] = basis.project(coef / self._scale)
            init = spec.layout.join_parameters(intercept + coef @ self._mean, projected)
        X = FeatureMatrix(np.pad(basis.lower, ((0, 0), (0, column_count - row_count))), None)
        return replace_features(self._dataset, X), spec._replace(
            l2=np.ones(column_count), init=init
        )


def fit_projected_path(
    dataset: Dataset,
    spec: ModelSpec,
    aliased: IndexArray,
    options: SolverOptions,
    penalty_multipliers: Sequence[float],
    progress: Any = None,
) -> Iterator[PathPoint]:
    """Yield the fits of `fit_warm_started_path`, using the row space where that is faster."""
    remaining, factorizations = penalty_multipliers, (_factorize_by_cholesky, _factorize_by_qr)
    for factorize in factorizations if should_project(dataset, spec, options) else ():
        try:
            with np.errstate(all="ignore"):
                basis = factorize(matrix := ScaledMatrix(dataset, spec))
        except np.linalg.LinAlgError:
            continue
        projected, projected_spec = matrix.project_problem(basis)
        fits = fit_warm_started_path(
            projected, projected_spec, aliased, options, remaining, progress
        )
        for fit in fits:
            # L has rounding errors that X does not. They are harmless if both give the same z.
            with np.errstate(all="ignore"):
                theta = matrix.expand_theta(basis, fit.theta)
                z = projected.X.apply_coefficients(fit.theta, spec.layout)
                errors = _compute_relative_errors(dataset, spec, theta, z)
            is_accurate = np.linalg.norm(errors) < options.tol / 8
            is_usable = fit.status in (Status.CONVERGED, Status.MAX_STEPS)
            if factorize is _factorize_by_cholesky and not (is_usable and is_accurate):
                break
            status = decide_projected_status(fit.status, errors.max(), options.tol)
            remaining = remaining[1:]
            yield fit._replace(theta=theta, status=status)
        else:
            return
    yield from fit_warm_started_path(dataset, spec, aliased, options, remaining, progress)


def should_project(dataset: Dataset, spec: ModelSpec, options: SolverOptions) -> bool:
    X = dataset.X
    is_applicable = isinstance(X.values, np.ndarray) and dataset.is_on_one_device and spec.l2.all()
    return bool(is_applicable) and selects_projection(
        X.row_count, X.column_count, spec.family, options.method, options.tol
    )


def _compute_relative_errors(
    dataset: Dataset, spec: ModelSpec, theta: FloatArray, expected_z: FloatArray
) -> FloatArray:
    """Compare the z of `theta` with `expected_z`, which omits the offset, in the units of `tol`."""
    errors = np.abs(dataset.X.apply_coefficients(theta, spec.layout) - expected_z)
    magnitudes = np.abs(expected_z)
    if (offset := dataset.offset) is not None:  # It can cancel a large z.
        magnitudes = np.fmin(magnitudes, np.abs(expected_z + spec.layout.expand_row_values(offset)))
    return errors / (spec.family.predictor_scale + magnitudes)


def _factorize_by_cholesky(S: ScaledMatrix) -> RowSpaceBasis:
    """This is the faster factorization, but it squares the condition number."""
    gram = _require_finite(sum(chunk @ chunk.T for _, chunk in S.iterate_chunks()))
    # Duplicate rows and centering both make S S' singular.
    gram[np.diag_indices_from(gram)] += 4 * np.finfo(float).eps * np.trace(gram)
    lower = _require_finite(np.linalg.cholesky(gram))
    solve = partial(solve_triangular, lower, lower=True, check_finite=False)

    def expand(coef: FloatArray) -> FloatArray:
        dual_coef = solve(coef.T, trans=1).T
        return np.concatenate([dual_coef @ chunk for _, chunk in S.iterate_chunks()], -1)

    def project(coef: FloatArray) -> FloatArray:
        return solve(sum(chunk @ coef[..., columns].T for columns, chunk in S.iterate_chunks())).T

    return RowSpaceBasis(lower, expand, project)


def _factorize_by_qr(S: ScaledMatrix) -> RowSpaceBasis:
    """This is the more accurate factorization, but it copies X."""
    # Sorting by decreasing magnitude preserves the relative accuracy of the small columns.
    magnitudes = np.concatenate([np.abs(chunk).max(axis=0) for _, chunk in S.iterate_chunks()])
    order = np.argsort(-_require_finite(magnitudes))
    Q, R = qr(S.compute_columns(order).T, overwrite_a=True, mode="economic", check_finite=False)
    inverse_order = np.argsort(order)
    return RowSpaceBasis(
        _require_finite(R.T),
        expand=lambda coef: (coef @ Q.T)[..., inverse_order],
        project=lambda coef: coef[..., order] @ Q,
    )


def _require_finite(values: Any) -> FloatArray:
    if not np.isfinite(values).all():
        raise np.linalg.LinAlgError
    return values
