"""Measurements of a classifier that has stopped early only in rows with probabilities of 0 or 1.

If every row of some level is far on its own class's side, Newton's method changes their z by about
1 in each step, long after any probability has changed. Omitting those rows decreases the cost by
less than its rounding error, so an optimum of the other rows is an optimum of all.
"""

import numpy as np

from jaxlr.core.families.base import BaseFamily
from jaxlr.core.solution import Status
from jaxlr.core.solvers import convergence
from jaxlr.host.datasets.base import Dataset
from jaxlr.host.datasets.in_memory import replace_row_values
from jaxlr.host.diagnostics.aliasing import find_aliased_columns
from jaxlr.host.fitting.solver_driver import SolverDriver, SolverOptions
from jaxlr.host.model_spec import ModelSpec
from jaxlr.host.validation.arrays import FloatArray

_REFIT_OPTIONS = SolverOptions("auto", tol=1e-7, max_steps=5)


def is_within_rounding_noise(dataset: Dataset, spec: ModelSpec, driver: SolverDriver) -> bool:
    """Return whether the next Newton step of a stalled fit changes no probability."""
    is_resolved, latest_change = driver.is_next_step_resolved, driver.max_relative_change
    if not convergence.is_next_step_measurable(is_resolved, latest_change):
        return False
    compute_probabilities = spec.family.compute_probabilities

    def compute_max_change(partition: Dataset) -> float:
        z = partition.compute_linear_predictor(driver.theta, spec.layout)
        step = partition.X.apply_coefficients(driver.next_step, spec.layout)
        change = np.abs(compute_probabilities(z + step) - compute_probabilities(z))
        return float(change[partition.row_weights > 0].max(initial=0))

    max_change = max(dataset.map_partitions(compute_max_change))
    return convergence.is_probability_change_negligible(max_change)


def is_optimal_on_unsaturated_rows(dataset: Dataset, spec: ModelSpec, theta: FloatArray) -> bool:
    """Return whether theta gives the optimum's probabilities. The data must not be separated."""
    weights, z = dataset.row_weights, dataset.compute_linear_predictor(theta, spec.layout)
    error_probabilities = _compute_error_probabilities(spec.family, z, dataset.y)
    is_kept = (weights > 0) & ~convergence.find_saturated_rows(error_probabilities, weights)
    if not is_kept.any():  # The optimum has a lower cost, so its rows are all saturated too.
        return spec.bounds is not None
    if np.count_nonzero(is_kept) == np.count_nonzero(weights):
        return False
    unsaturated = replace_row_values(dataset, weights=weights * is_kept)
    aliased = find_aliased_columns(unsaturated, spec.unconstrained_mask, spec.intercept)
    driver = SolverDriver(unsaturated, spec._replace(init=theta), aliased, _REFIT_OPTIONS)
    if driver.run_until_stopped() != Status.CONVERGED:
        return False
    change = np.abs(dataset.X.apply_coefficients(driver.theta - theta, spec.layout))
    return convergence.is_refit_change_negligible(float(change[is_kept].max()), spec.family)


def _compute_error_probabilities(family: BaseFamily, z: FloatArray, y: FloatArray) -> FloatArray:
    """Return the probability of any class but a row's own, which is 1 if y is a fraction."""
    with np.errstate(all="ignore"):  # A row of weight 0 can hold any value.
        probabilities = family.compute_probabilities(z)
    is_other = y != 1 if y.ndim == 2 else y[:, None] != np.arange(probabilities.shape[1])
    return np.sum(probabilities, axis=1, where=is_other)
