"""Runs a fit to its final status, with the checks that a compiled program cannot make."""

from typing import Any, NamedTuple

import numpy as np

from jaxlr.core.size_limits import MAX_HESSIAN_SIZE
from jaxlr.core.solution import Status
from jaxlr.core.solvers.convergence import decide_final_status
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.diagnostics.in_memory_separation import SMALL_PARAMETER_COUNT_THRESHOLD
from jaxlr.host.diagnostics.initial_loss import check_initial_loss
from jaxlr.host.diagnostics.messages import build_separation_error
from jaxlr.host.diagnostics.separation import can_be_separated
from jaxlr.host.fitting.column_separation import find_column_separation
from jaxlr.host.fitting.saturation import is_optimal_on_unsaturated_rows, is_within_rounding_noise
from jaxlr.host.fitting.solver_driver import SolverDriver
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import IndexArray

_MAX_CHECKED_PARAMETER_COUNT = 200  # For the checks of a fit that has not converged or diverged.


class _SeparationStage(NamedTuple):
    recession_tolerance: float
    max_parameter_count: int  # Of the linear program that confirms a recession direction.


# The solver first stops at an approximate recession direction, which a small linear program can
# confirm. It then continues to an exact one, which justifies any program, and then to the end.
_SEPARATION_STAGES = (
    _SeparationStage(0.05, SMALL_PARAMETER_COUNT_THRESHOLD),
    _SeparationStage(1e-3, SMALL_PARAMETER_COUNT_THRESHOLD),
    _SeparationStage(1e-10, MAX_HESSIAN_SIZE),
    _SeparationStage(0.0, 0),
)


def run_until_final_status(
    driver: SolverDriver, dataset: Dataset, spec: ModelSpec, aliased: IndexArray, progress: Any
) -> Status:
    """Return the final status of the fit, or raise SeparationError if it has no optimum."""
    unpenalized_mask = spec.unpenalized_mask
    unpenalized_mask[aliased] = False
    unpenalized_count = int(unpenalized_mask.sum())
    if spec.bounds is not None:
        unpenalized_mask &= np.isinf(spec.bounds.lower) | np.isinf(spec.bounds.upper)
    columns = np.flatnonzero(unpenalized_mask)
    is_separable = can_be_separated(spec, columns)
    # A distant bound can put the separated rows where their gradient is below rounding error.
    may_start_saturated = spec.excludes_zero[columns].any()
    for recession_tolerance, max_parameter_count in _SEPARATION_STAGES:
        status = driver.run_until_stopped(recession_tolerance if is_separable else 0.0, progress)
        if status == Status.NONFINITE:
            dataset.X.check_finite()
            check_initial_loss(dataset, spec)
        elif is_separable and (status != Status.CONVERGED or may_start_saturated):
            is_diverging = status == Status.DIVERGING
            max_count = max_parameter_count if is_diverging else _MAX_CHECKED_PARAMETER_COUNT
            theta, step = driver.theta, driver.next_step
            if report := find_column_separation(dataset, spec, columns, theta, step, max_count):
                raise build_separation_error(dataset, spec, report, driver.options.parameter_names)
        if status != Status.DIVERGING:
            break
    measurements = _StoppedFit(driver, dataset, spec, unpenalized_count)
    return decide_final_status(status, spec.family, measurements)


class _StoppedFit(NamedTuple):
    """The `FitMeasurements` of a driver."""

    driver: SolverDriver
    dataset: Dataset
    spec: ModelSpec
    unpenalized_column_count: int

    def is_within_rounding_noise(self) -> bool:
        return is_within_rounding_noise(self.dataset, self.spec, self.driver)

    def is_optimal_on_unsaturated_rows(self) -> bool:
        family = self.spec.family
        coefficient_count = self.unpenalized_column_count * family.predictor_count
        can_refit = 0 < coefficient_count <= _MAX_CHECKED_PARAMETER_COUNT
        if not can_refit or family.is_firth or self.dataset.is_partitioned:
            return False
        return is_optimal_on_unsaturated_rows(self.dataset, self.spec, self.driver.theta)

    def exceeds_precision(self) -> bool:
        return self.driver.exceeds_precision()
