"""Fits one dataset at a sequence of penalties, each fit starting from the previous one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlr.core.solution import Status
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.errors import SeparationError
from jaxlr.host.fitting.convergence_checks import run_until_final_status
from jaxlr.host.fitting.solver_driver import SolverDriver, SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray, IndexArray

_MIN_LOSS_DECREASE = 1e-9  # Summed over all rows. A fit of separated data stops below it.


class PathPoint(NamedTuple):
    penalty_multiplier: float
    theta: FloatArray
    status: Status
    costs: list[float]
    separation: SeparationError | None = None


def fit_warm_started_path(
    dataset: Dataset,
    spec: ModelSpec,
    aliased: IndexArray,
    options: SolverOptions,
    penalty_multipliers: Sequence[float],
    progress: Any = None,
) -> Iterator[PathPoint]:
    """Fit with the penalties times each positive multiplier. 64-bit types must be enabled."""
    driver = None
    for multiplier in penalty_multipliers:
        scaled_spec = spec.multiply_penalties(multiplier, dataset.max_penalty)
        if driver is None:
            driver = SolverDriver(dataset, scaled_spec, aliased, options)
        else:
            driver.update_penalties(scaled_spec.l2, scaled_spec.l1)
        separation = None
        try:
            status = run_until_final_status(driver, dataset, scaled_spec, aliased, progress)
        except SeparationError as error:
            if not options.allows_separation:
                raise
            driver.run_until_cost_converges(_MIN_LOSS_DECREASE / dataset.row_count, progress)
            status, separation = Status.DIVERGING, error
        yield PathPoint(multiplier, driver.theta, status, driver.costs, separation)
