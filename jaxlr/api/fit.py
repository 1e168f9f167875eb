"""`fit`: validate the arguments, run the solver in float64, and build the `Model`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlr.api.model import Model
from jaxlr.core.families.custom import Family
from jaxlr.core.solution import Status
from jaxlr.core.solvers.methods import check_method, check_stopping_criteria
from jaxlr.core.solvers.solver_selection import Method, select_max_steps, select_tolerance
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import read_in_memory
from jaxlr.host.diagnostics.aliasing import find_aliased_columns
from jaxlr.host.diagnostics.messages import (
    describe_aliasing,
    describe_bounded_dependence,
    describe_nonconvergence,
)
from jaxlr.host.errors import AliasingWarning, SeparationWarning, warn
from jaxlr.host.fitting.regularization_path import PathPoint
from jaxlr.host.fitting.row_space_projection import fit_projected_path
from jaxlr.host.fitting.screening import fit_screened_path
from jaxlr.host.fitting.solver_driver import SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.progress import open_progress_bar
from jaxlr.host.runtime.device_transfer import RowValues
from jaxlr.host.runtime.devices import enable_float64, read_devices
from jaxlr.host.validation.arrays import IndexArray
from jaxlr.host.validation.fit_arguments import ModelArguments
from jaxlr.host.validation.memory import check_memory
from jaxlr.inference.training_data import TrainingData, compute_row_order_checksum
lazy from jaxlr.host.datasets.distributed import read_distributed


def fit(
    X: Any,
    y: Any,
    *,
    family: str | Family | None = None,
    l2: Any = 0.0,
    l1: Any = 0.0,
    bounds: tuple[Any, Any] | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    firth: bool = False,
    init: Any = None,
    method: Method = "auto",
    tol: float | None = None,
    max_steps: int | None = None,
    devices: Sequence[Any] | None = None,
    distributed: bool = False,
    progress: bool = False,
) -> Model:
    """Fit a logistic or other generalized linear model, in float64 whatever JAX's settings are.

    By default every fitted probability is within 1e-6 of the exact optimum's, or an error or a
    warning gives the cause. For a mean that is not a probability, 1e-6 is relative.

    Args:
        X: (rows, columns), with no column of ones: an array, a list, a frame or scipy.sparse.
            A frame's columns are numeric or categorical.
        y: Labels of any type, or proportions in [0, 1]. "ordinal" takes numbers or an ordered
            categorical, "poisson" numbers of at least 0, and "gaussian" or a `Family` any numbers.
        family: "binomial", "probit", "cloglog", "multinomial", "ordinal", "poisson", "gaussian"
            or a `Family`. By default the class count selects "binomial" or "multinomial".
        l2: The ridge penalty, in the columns' own units: a number, one for each column, or a
            dict by column name, in which a missing column has no penalty.
        l1: The lasso penalty, likewise.
        bounds: (lower, upper) limits on the coefficients. Each is None, or is given as `l2` is.
        weights: A weight of k counts as k copies of the row.
        offset: Added to each row's linear predictor; (rows, classes) for "multinomial".
        intercept: Whether to fit an unpenalized intercept.
        firth: Whether to use Firth's method, which gives finite estimates on separated data.
        init: An initial `[intercept, *coef]`: `coef` alone when `intercept=False`, and
            `[*thresholds, *coef]` for "ordinal".
        method: "auto", "newton" (plain `jax.hessian`), "lbfgs" or an optax optimizer.
        tol: The estimated error in any fitted probability at which to stop.
        max_steps: The maximum number of steps on all rows. By default it is 100, or 1000 for
            Newton's method with a penalty on every column.
        devices: JAX devices to split the rows among. A row-sharded X stays on its own.
        distributed: Whether these are one process's rows, of all that `jax.distributed` joins.
        progress: Whether to show the steps and the cost on standard error.

    Raises:
        SeparationError: No finite optimum exists.

    Warns:
        AliasingWarning: Some unpenalized columns depend on earlier ones.
        ConvergenceWarning: The solver stopped before it reached the optimum.
    """
    arguments = ModelArguments(family, l2, l1, intercept, init, firth, bounds)
    dataset: Dataset
    if distributed:
        if bounds is not None:
            raise ValueError("distributed=True does not support bounds. Omit one of them.")
        if devices is not None:
            raise ValueError("distributed=True uses every process's devices. Omit devices.")
        solver_arguments = {"method": method, "tol": tol, "max_steps": max_steps}
        row_values = RowValues(y, weights, offset)
        dataset, spec = read_distributed(X, row_values, arguments, solver_arguments)
    else:
        sharding = None if devices is None else read_devices(devices)
        dataset, spec = read_in_memory(X, y, arguments, weights, offset, sharding=sharding)
    options = read_solver_options(dataset, spec, method, tol, max_steps)
    return fit_dataset(dataset, spec, options, progress)


def read_solver_options(
    dataset: Dataset, spec: ModelSpec, method: Method, tol: float | None, max_steps: int | None
) -> SolverOptions:
    check_method(method, spec.l1 is not None, spec.family.is_firth)
    check_stopping_criteria(tol, max_steps)
    if max_steps is None:
        max_steps = select_max_steps(method, is_fully_penalized=not spec.unpenalized_mask.any())
    if tol is None:
        is_small_fit = dataset.is_small and bool(spec.unpenalized_mask.all())
        tol = select_tolerance(spec.family, method, np.float64, is_small_fit=is_small_fit)
    return SolverOptions(method, tol, max_steps)


def fit_dataset(
    dataset: Dataset, spec: ModelSpec, options: SolverOptions, progress: bool = False
) -> Model:
    with open_progress_bar(progress, desc="jaxlr.fit", unit=" steps") as bar:
        (model,) = fit_penalty_sequence(dataset, spec, options, [1.0], step_bar=bar)
    return model


def fit_penalty_sequence(
    dataset: Dataset,
    spec: ModelSpec,
    options: SolverOptions,
    penalty_multipliers: Sequence[float],
    step_bar: Any = None,
    fit_bar: Any = None,
) -> list[Model]:
    """Fit with the penalties times each positive multiplier, and issue the warnings."""
    names = options.parameter_names
    check_memory(spec.unpenalized_mask, options.method, spec.family, names.positive_l2)
    aliased = find_aliased_columns(dataset, spec.unconstrained_mask, spec.intercept)
    if spec.init is not None:
        is_estimated = ~np.isin(np.arange(spec.column_count), aliased)
        spec = spec._replace(init=spec.init * spec.layout.expand_column_values(is_estimated, True))
    models, separation = [], None
    fit_points = fit_projected_path if spec.l1 is None else fit_screened_path
    with enable_float64():
        for point in fit_points(dataset, spec, aliased, options, penalty_multipliers, step_bar):
            models.append(build_model(point, dataset, spec, aliased, options.tol))
            separation = separation or point.separation
            if fit_bar is not None:
                fit_bar.update()

    if len(aliased):
        labels = dataset.X.get_column_labels(aliased)
        warn(AliasingWarning(describe_aliasing(labels, spec.intercept, names)))
    if len(dependent := _find_dependent_bounded_columns(dataset, spec, aliased)):
        warn(
            AliasingWarning(
                describe_bounded_dependence(dataset.X.get_column_labels(dependent), names)
            )
        )
    if separation:
        warn(SeparationWarning(f"{separation} The predictions are at their limit."))
    unfinished = [m for m in models if m.status not in (Status.CONVERGED, Status.DIVERGING)]
    if unfinished:
        count, status, step_count = len(unfinished), unfinished[0].status, unfinished[0].steps
        subject = "The fit" if len(models) == 1 else f"The first of {count} unfinished fits"
        reason = describe_nonconvergence(spec, status, step_count, options.method, names)
        warn(options.convergence_warning_type(f"{subject} {reason}"))
    return models


def _find_dependent_bounded_columns(
    dataset: Dataset, spec: ModelSpec, aliased: IndexArray
) -> IndexArray:
    """Return columns that are not aliased only because a bound applies to their dependence."""
    if spec.bounds is None:
        return aliased[:0]
    return np.setdiff1d(
        find_aliased_columns(dataset, spec.unpenalized_mask, spec.intercept), aliased
    )


def build_model(
    point: PathPoint, dataset: Dataset, spec: ModelSpec, aliased: IndexArray, tol: float
) -> Model:
    theta, is_penalized, training = point.theta, not spec.unconstrained_mask.all(), None
    if point.status == Status.CONVERGED and not is_penalized:
        training = TrainingData(
            dataset.with_matrix_cache(False),
            spec,
            theta,
            aliased,
            point.costs[-1],
            dataset.total_weight,
            tol,
            compute_row_order_checksum(dataset),
        )
    layout = spec.layout
    intercept, thresholds = layout.get_reported_intercept(theta), layout.get_thresholds(theta)
    return Model(
        coef=layout.get_coefficients(theta).copy(),
        intercept=intercept.copy() if intercept.ndim else float(intercept),
        thresholds=None if thresholds is None else thresholds.copy(),
        family=spec.family.argument,
        feature_names=dataset.X.names,
        classes=dataset.classes,
        aliased=dataset.X.get_column_labels(aliased),
        cost_history=np.array(point.costs),
        status=point.status,
        has_intercept=spec.intercept,
        penalised=is_penalized,
        firth=spec.family.is_firth,
        has_offset=dataset.has_offset,
        _encoding=dataset.X.encoding,
        _training=training,
    )
