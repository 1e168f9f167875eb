"""`fit_path`: fitting a sequence of penalties, on all rows and on folds."""

from collections.abc import Iterator
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxlr.api.fit import fit_penalty_sequence, read_solver_options
from jaxlr.api.model import Model
from jaxlr.api.path import Path
from jaxlr.core.families.custom import Family
from jaxlr.core.solution import Status
from jaxlr.core.solvers.solver_selection import Method
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import read_in_memory, replace_row_values
from jaxlr.host.diagnostics.aliasing import find_aliased_columns
from jaxlr.host.errors import SeparationError, format_items
from jaxlr.host.fitting.cross_validation import DevianceSamples, score_fold, summarize_deviances
from jaxlr.host.fitting.screening import GradientEvaluator, fit_screened_path
from jaxlr.host.fitting.solver_driver import SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.progress import open_progress_bar
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.validation.arrays import FloatArray, IndexArray, read_vector
from jaxlr.host.validation.column_scales import compute_column_scales
from jaxlr.host.validation.column_values import check_not_negative, read_penalty
from jaxlr.host.validation.fit_arguments import ModelArguments
from jaxlr.host.validation.folds import read_folds
from jaxlr.host.validation.memory import check_memory

_NULL_MODEL_L1_PENALTY = 1e100  # Keeps any coefficient at 0.
_MIN_L1_RATIO = 1e-3  # No ridge penalty gives zeros, so its grid starts where glmnet's does.


class _UnitPenalty(NamedTuple):
    """The penalty at alpha = 1."""

    factors: FloatArray
    l1_ratio: float
    standardize: bool

    def apply(self, dataset: Dataset, spec: ModelSpec) -> tuple[ModelSpec, FloatArray]:
        """Return `spec` with this penalty, and each column's L1 penalty at `l1_ratio=1`."""
        scales = compute_column_scales(dataset) if self.standardize else 1.0
        l1_factors = self.factors * scales
        l2, l1 = (1 - self.l1_ratio) * l1_factors * scales, self.l1_ratio * l1_factors
        return spec.with_penalties(l2, l1, dataset.weight_scale), l1_factors


def fit_path(
    X: Any,
    y: Any,
    *,
    alphas: Any = 100,
    l1_ratio: float = 1.0,
    min_ratio: float | None = None,
    penalty_factors: Any = 1.0,
    standardize: bool = False,
    cv: Any = None,
    bounds: tuple[Any, Any] | None = None,
    family: str | Family | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    init: Any = None,
    method: Method = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool = False,
) -> Path:
    """Fit with l1 = alpha * l1_ratio and l2 = alpha * (1 - l1_ratio), for each alpha.

    Args:
        alphas: The penalties, in any order, or their count. A count gives a geometric sequence
            that starts at the smallest alpha with all penalized coefficients at 0.
        l1_ratio: 1 is the lasso, and 0 is ridge.
        min_ratio: The last alpha of that sequence divided by the first. By default it is
            1e-3, or 1e-2 with more columns than rows.
        penalty_factors: Multiplies alpha for each column. 0 leaves a column unpenalized. In a
            dict by column name, a missing column has a factor of 1.
        standardize: Whether to penalize each coefficient times its column's standard deviation.
            The coefficients are still reported in the columns' own units.
        cv: A number of folds, or a fold label for each row. It sets `Path.cv_deviance`,
            `best_model` and `one_se_model`.
        init: The start of the first fit, for a `Family` whose loss is not finite at z = 0.

    The other arguments, the errors and the warnings are those of `fit`.
    """
    if not (isinstance(l1_ratio, Real) and 0 <= float(l1_ratio) <= 1):
        raise ValueError(f"l1_ratio must be a number from 0 to 1, not {l1_ratio!r}.")
    if not isinstance(standardize, bool | np.bool_):
        raise TypeError(f"standardize must be True or False, not {standardize!r:.50}.")
    arguments = ModelArguments(family, intercept=intercept, init=init, bounds=bounds)
    dataset: Dataset
    read_factors = partial(read_penalty, "penalty_factors", penalty_factors, default=1.0)
    dataset, spec = read_in_memory(
        X, y, arguments, weights, offset, find_penalized=lambda columns: read_factors(columns) > 0
    )
    factors = read_factors(dataset.X)
    if not len(factors):
        raise ValueError("X has no columns, so there is no coefficient to penalize. Use jaxlr.fit.")
    if not factors.any():
        raise ValueError("penalty_factors is 0 for every column. Penalize one, or use jaxlr.fit.")
    folds = None if cv is None else read_folds(cv, dataset, spec.family)
    if folds is not None:  # With weights, even of 1, all rows share the folds' compiled program.
        dataset = replace_row_values(dataset, weights=dataset.row_weights)
    penalty = _UnitPenalty(factors, l1_ratio, standardize)
    spec, l1_factors = penalty.apply(dataset, spec)
    options = read_solver_options(dataset, spec, method, tol, max_steps)
    if isinstance(alphas, Integral):
        alpha_count = int(alphas)
        min_ratio = _read_min_ratio(min_ratio, alpha_count, dataset)
        max_l1_penalty, null_theta = _fit_null_model(dataset, spec, l1_factors)
        max_alpha = max_l1_penalty / max(l1_ratio, _MIN_L1_RATIO)
        grid = max_alpha * np.geomspace(1, min_ratio, alpha_count)
        spec = spec._replace(init=null_theta)
    elif min_ratio is not None:
        raise ValueError("min_ratio has no effect when alphas are listed. Pass one or the other.")
    else:
        grid = read_alphas(alphas)
    fit_count = len(grid) * (1 if folds is None else int(folds.max()) + 2)
    with open_progress_bar(progress, desc="jaxlr.fit_path", unit=" fits", total=fit_count) as bar:
        models = fit_alphas(dataset, spec, options, grid, bar)
        if folds is None:
            return Path(grid, models)
        samples = _iterate_fold_deviances(dataset, spec, options, penalty, grid, folds, bar)
        return Path(grid, models, *summarize_deviances(samples))


def _iterate_fold_deviances(
    dataset: Dataset,
    spec: ModelSpec,
    options: SolverOptions,
    penalty: _UnitPenalty,
    alphas: FloatArray,
    folds: IndexArray,
    progress_bar: Any,
) -> Iterator[DevianceSamples]:
    """Fit the path without each fold, with the same penalty per unit of weight as all rows."""
    fold_count = int(folds.max()) + 1
    for fold in range(fold_count):
        training = replace_row_values(dataset, weights=dataset.row_weights * (folds != fold))
        fold_spec = penalty.apply(training, spec)[0]
        fold_alphas = alphas * (training.total_weight / dataset.total_weight)
        test_rows = np.flatnonzero(folds == fold)
        try:
            models = fit_alphas(training, fold_spec, options, fold_alphas, progress_bar)
        except SeparationError as error:
            error.add_note(
                f"This is the fit without the fold of cv that holds row {test_rows[0]}. Give "
                "every column a positive alpha and penalty factor, or use more folds."
            )
            raise
        thetas = (model.theta for model in models)
        yield score_fold(dataset, spec, thetas, test_rows, fold_count)


def read_alphas(alphas: Any) -> FloatArray:
    grid = np.array(read_vector("alphas", alphas))
    if grid.ndim != 1 or len(grid) == 0:
        raise ValueError(f"alphas must be a count or a list of penalties, not {alphas!r}.")
    check_not_negative("alphas", grid)
    return grid


def fit_alphas(
    dataset: Dataset,
    spec: ModelSpec,
    options: SolverOptions,
    alphas: FloatArray,
    progress_bar: Any = None,
) -> list[Model]:
    """Return a model for each alpha, which multiplies the penalties. Fit the largest first."""
    order = np.argsort(-alphas, kind="stable")
    positive_alphas, models = alphas[order][alphas[order] > 0].tolist(), []
    if positive_alphas:
        models += fit_penalty_sequence(
            dataset, spec, options, positive_alphas, fit_bar=progress_bar
        )
    if zero_count := len(alphas) - len(positive_alphas):  # Aliasing and separation differ at 0.
        spec, ones = spec.multiply_penalties(0, None), [1.0] * zero_count
        models += fit_penalty_sequence(dataset, spec, options, ones, fit_bar=progress_bar)
    return [models[index] for index in np.argsort(order)]


def _read_min_ratio(min_ratio: float | None, alpha_count: int, dataset: Dataset) -> float:
    if alpha_count < 1:
        raise ValueError(f"alphas must be a count of at least 1, or a list, not {alpha_count}.")
    if min_ratio is None:
        return 1e-3 if dataset.row_count > dataset.X.column_count else 1e-2
    if not (isinstance(min_ratio, Real) and 0 < float(min_ratio) < 1):
        raise ValueError(f"min_ratio must be a number between 0 and 1, not {min_ratio!r}.")
    return min_ratio


def _fit_null_model(
    dataset: Dataset, spec: ModelSpec, factors: FloatArray
) -> tuple[float, FloatArray]:
    """Return the smallest L1 penalty that keeps all penalized coefficients at 0, and its theta."""
    is_penalized = factors > 0
    if len(columns := np.flatnonzero(is_penalized & spec.excludes_zero)):
        raise ValueError(
            "alphas is a count, so the sequence starts with every penalized coefficient at 0, but "
            f"bounds excludes 0 for {format_items('column', dataset.X.get_column_labels(columns))}"
            ". Pass a list of alphas."
        )
    l1 = np.where(is_penalized, _NULL_MODEL_L1_PENALTY, 0.0)
    spec = spec.with_penalties(np.zeros_like(factors), l1)
    check_memory(spec.unpenalized_mask, "auto", spec.family)
    aliased = find_aliased_columns(dataset, spec.unconstrained_mask, spec.intercept)
    options = SolverOptions("auto", tol=1e-8, max_steps=1000)
    with enable_float64():
        (point,) = fit_screened_path(dataset, spec, aliased, options, [1.0])
        if point.status in (Status.MAX_STEPS, Status.NONFINITE):
            raise ValueError(
                f"alphas is a count, so the sequence starts from the fit with every penalized "
                f"coefficient at 0, but that fit ended as {point.status.name}. Pass an init with "
                "a closer intercept, or a list of alphas."
            )
        (gradients,) = GradientEvaluator(dataset, spec, 1).compute_absolute_gradients([point.theta])
    penalty = float(np.max(gradients[is_penalized] / factors[is_penalized])) * dataset.weight_scale
    # The margin covers the error of this fit. If the gradient is 0, every grid gives zeros.
    return penalty * (1 + 1e-8) or 1.0, point.theta
