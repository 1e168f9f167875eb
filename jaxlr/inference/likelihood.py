"""`Likelihood`: J on the training data, at the optimum and under restrictions on theta."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core import profile_likelihood
from jaxlr.core.families.base import compute_weighted_sum
from jaxlr.core.hessians import compute_row_curvature
from jaxlr.core.matrices.block_reduction import reduce_blocks
from jaxlr.core.objective import RowBlock, compute_linear_predictor
from jaxlr.core.problem import Problem
from jaxlr.core.profile_likelihood import CostSummary, RestrictedFit
from jaxlr.core.solution import Status
from jaxlr.host.errors import format_items
from jaxlr.host.fitting.device_evaluator import DeviceEvaluator
from jaxlr.host.validation.arrays import FloatArray, IndexArray
from jaxlr.inference.training_data import TrainingData, compute_row_order_checksum

NO_COLUMNS = np.empty(0, np.intp)


class Likelihood:
    """The training data on the device. Construction verifies that they are those of the fit.

    Attributes:
        cost: J at the optimum.
        loss: The mean loss there, which excludes Firth's term.
        initial_cost: The mean loss at the family's initial intercept, with no columns.
        covariance_factor: A factor of the inverse Hessian of the summed loss, with leading axes in
            the layout of theta. It exists only if `with_covariance` is set.
    """

    def __init__(self, training: TrainingData, with_covariance: bool = False) -> None:
        self.training = training
        self._evaluator = DeviceEvaluator(training.dataset, training.spec)
        if with_covariance:
            costs, factor = self._evaluate_at_optimum(
                profile_likelihood.compute_costs_and_covariance_factor
            )
            self.covariance_factor = self._evaluator.padding.trim(factor.mT).mT
        else:
            costs = self._evaluate_at_optimum(profile_likelihood.compute_costs)
        self.cost, self.loss = float(costs.cost), float(costs.loss)
        self.initial_cost = float(costs.cost_at_zero)
        if not (
            abs(costs.total_weight / training.total_weight - 1) < 1e-10
            and compute_row_order_checksum(training.dataset) == training.row_order_checksum
            and self._matches_fitted_cost(costs)
        ):
            raise ValueError(
                "The training arrays have changed since the fit, so inference would describe "
                "different data. Fit again, and pass a copy of any array that you will modify."
            )

    def minimize_restricted(
        self,
        start: FloatArray | None,
        *,
        contrast: FloatArray | None = None,
        fixed_columns: IndexArray = NO_COLUMNS,
        aliased: IndexArray | None = None,
    ) -> RestrictedFit:
        """Minimize J, with sum(contrast * theta) and `fixed_columns` at their values in `start`.

        Args:
            start: None for zero coefficients and the family's initial intercept.
            aliased: Replaces the aliased columns of the fit.
        """
        training, padding = self.training, self._evaluator.padding
        fit: RestrictedFit = self._evaluator.evaluate(
            training.spec._replace(init=training.theta if start is None else start),
            training.aliased if aliased is None else aliased,
            _minimize_restricted_cost,
            np.bool_(start is None),
            padding.pad(np.isin(np.arange(training.spec.column_count), fixed_columns)),
            padding.pad(np.zeros_like(training.theta) if contrast is None else contrast),
        )
        theta: Any = padding.trim(fit.theta)
        return fit._replace(theta=theta)

    def minimize_without(self, columns: IndexArray, aliased: IndexArray | None = None) -> float:
        """Return the minimum of J with the coefficients of `columns` fixed at 0."""
        starts: list[FloatArray | None] = [None]
        if not self.training.spec.family.is_convex:
            starts += self._build_feasible_starts(columns)
        cost = find_min_cost(
            self.minimize_restricted(start, fixed_columns=columns, aliased=aliased)
            for start in starts
        )
        if cost is None:
            labels = format_items("column", self.training.dataset.X.get_column_labels(columns))
            raise ValueError(
                f"The fit without {labels} did not converge. Fit that model to see the cause."
            )
        return cost

    def _build_feasible_starts(self, columns: IndexArray) -> list[FloatArray]:
        """Return starts near the optimum, for a loss that has local minima or is NaN at z = 0.

        The first has no coefficients and the second keeps all but `columns`. Both preserve the
        mean linear predictor if there is an intercept.
        """
        dataset, spec, theta = self.training.dataset, self.training.spec, self.training.theta
        intercept, coef = spec.layout.split_parameters(theta)
        is_omitted, starts = np.isin(np.arange(spec.column_count), columns), []
        for start_coef in (np.zeros_like(coef), np.where(is_omitted, 0, coef)):
            shift = np.average(dataset.X.matvec((coef - start_coef).T), 0, dataset.weights)
            starts.append(
                spec.layout.join_parameters(intercept + shift * spec.intercept, start_coef)
            )
        return starts

    def _evaluate_at_optimum(self, function: Callable[..., Any]) -> Any:
        training = self.training
        spec = training.spec._replace(init=training.theta)
        return self._evaluator.evaluate(spec, training.aliased, function)

    def _matches_fitted_cost(self, costs: CostSummary) -> bool:
        training, family = self.training, self.training.spec.family
        # The fit evaluated J one step before theta, and that step is at most about `tol`.
        relative_tolerance = 1e3 * training.tol**2 + 1e-10
        # These terms bound the rounding error of residuals that are much smaller than y.
        initial_scale = float(costs.cost_scale)

        def is_within_tolerance(scale: float) -> bool:
            rounding_error = 1e-13 * scale**0.5 * initial_scale**0.5 + 1e-26 * initial_scale
            tolerance = relative_tolerance * scale + rounding_error
            return abs(self.cost - training.cost) <= tolerance < np.inf

        if is_within_tolerance(max(abs(self.cost), abs(self.loss))):
            return True
        if family.has_calibrated_loss:
            return False
        # A user's loss can be negative, so J can be much smaller than its terms.
        return is_within_tolerance(float(self._evaluate_at_optimum(_compute_loss_scale)))


def find_min_cost(fits: Iterable[RestrictedFit]) -> float | None:
    """Return the minimum cost of the fits that converged, or None if none did."""
    return min((float(fit.cost) for fit in fits if fit.status == Status.CONVERGED), default=None)


def _minimize_restricted_cost(
    problem: Problem, theta: Array, is_cold_start: Array, fixed_mask: Array, contrast: Array
) -> RestrictedFit:
    # In the solver's coordinates, theta = 0 is the family's initial intercept.
    start = jnp.where(is_cold_start, 0, theta)
    return profile_likelihood.minimize_restricted_cost(problem, start, fixed_mask, contrast)


def _compute_loss_scale(problem: Problem, theta: Array) -> Array:
    """Return the mean magnitude of the loss, and of its second-order term for a large step."""
    family, predictor_scale = problem.family, problem.constants.predictor_scale

    def accumulate(scale: Array, rows: RowBlock) -> Array:
        z = compute_linear_predictor(theta, rows, family.layout)
        curvature = jnp.sum(jnp.abs(compute_row_curvature(family, z, rows)))
        magnitude = compute_weighted_sum(jnp.abs(family.compute_loss(z, rows.y)), rows.weights)
        return scale + magnitude + curvature * predictor_scale**2

    return reduce_blocks(problem, accumulate, jnp.zeros((), theta.dtype))
