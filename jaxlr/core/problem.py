"""A dataset and its cost in the solver's coordinates, in which theta is flat."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import make_static_field
from jaxlr.core.bounds import Bounds
from jaxlr.core.families.base import BaseFamily, compute_weighted_sum
from jaxlr.core.families.class_components import (
    ClassComponents,
    find_class_components,
)
from jaxlr.core.matrices.costs import StorageCosts
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.objective import RowBlock
from jaxlr.core.parameters import ParameterLayout
from jaxlr.core.standardization import (
    PILOT_ROW_COUNT,
    Standardization,
    estimate_standardization,
    make_identity_standardization,
)
from jaxlr.core.subsampling import draw_row_indices


class ProblemConstants(NamedTuple):
    """Values that are computed from the data once, before the first step.

    Attributes:
        l2, l1: The penalty of each column in the solver's coordinates, per unit of weight.
        bounds: Those of each column, in the user's units. They require an `l1`, which can be 0.
        free_mask: 1 for each entry of theta that is optimized, else 0.
        min_relative_weight: The smallest positive value of `estimate_curvature_weights`, divided
            by the largest. None if all rows have equal weights.
        cost_at_zero: J at theta = 0 in the solver's coordinates. A loss can be negative.
        cost_scale: The mean absolute loss there.
        predictor_scale: The size of a large change in z.
        subsample: Rows for curvature. Their X is standardized, and in float32 if it is dense.
        float32_rows: All rows, standardized, for Hessian-vector products.
        absent_classes: True for each class whose intercept is in effect -inf.
        class_components: None unless theta has a class axis.
    """

    standardization: Standardization
    l2: Array
    l1: Array | None
    bounds: Bounds | None
    free_mask: Array
    total_weight: Array
    min_relative_weight: Array | None
    cost_at_zero: Array
    cost_scale: Array
    predictor_scale: Array
    subsample: RowBlock | None
    float32_rows: RowBlock | None
    absent_classes: Array | None
    class_components: ClassComponents | None

    def with_penalties(self, l2: Array, l1: Array | None) -> ProblemConstants:
        """Set penalties that are given in the user's units."""
        l2, l1 = self.standardization.scale_penalties(l2, l1, self.total_weight)
        return self._replace(l2=l2, l1=l1)


class ObjectiveSums(NamedTuple):
    """The loss and its gradient summed over some rows, and the maxima of their `StepMetrics`."""

    loss: Array
    gradient: Array
    max_relative_change: Array
    recession_violation: Array


class PrecomputedEvaluation(NamedTuple):
    """The sums over all rows at theta + step, which the host's threads have computed."""

    theta: Array
    step: Array
    sums: ObjectiveSums
    is_valid: Array  # False for a placeholder.

    def matches(self, theta: Array, step: Array) -> Array:
        actual, expected = jnp.stack([self.theta, self.step]), jnp.stack([theta, step])
        return self.is_valid & jnp.array_equal(actual, expected, equal_nan=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    data: DeviceDataset
    constants: ProblemConstants
    family: BaseFamily = make_static_field()
    precomputed_evaluation: PrecomputedEvaluation | None = None

    @property
    def layout(self) -> ParameterLayout:
        return self.family.layout

    @property
    def parameter_count(self) -> int:
        return self.family.count_parameters(self.data.X.column_count)

    @property
    def subsample_row_count(self) -> int:
        return 0 if self.constants.subsample is None else self.constants.subsample.weights.size

    @property
    def costs(self) -> StorageCosts:
        return self.data.estimate_costs(self.family.predictor_size)

    @property
    def penalized_mask(self) -> Array:
        l2, l1 = self.constants.l2, self.constants.l1
        return self.expand_column_values(l2 > 0 if l1 is None else (l2 > 0) | (l1 > 0))

    @property
    def constrained_mask(self) -> Array:
        """Whether each entry has a penalty or a bound."""
        bounds = self.bounds
        return self.penalized_mask if bounds is None else self.penalized_mask | bounds.is_bounded

    @property
    def rank_test_mask(self) -> Array:
        """The free entries with no penalty, which the data alone must identify."""
        mask = (self.constants.free_mask > 0) & ~self.penalized_mask
        if self.constants.bounds is None or (components := self.constants.class_components) is None:
            return mask
        # With bounds every class is free, although a constant across them changes no probability.
        is_redundant = components.find_unidentified(self.unflatten_parameters(self.penalized_mask))
        return mask & ~is_redundant.ravel()

    @property
    def bounds(self) -> Bounds | None:
        """The limits of each entry of theta. A fixed entry has none."""
        if self.constants.bounds is None:
            return None
        lower, upper = map(self.convert_limits, self.constants.bounds)
        is_free = (self.constants.free_mask > 0) & self.coefficient_mask
        return Bounds(jnp.where(is_free, lower, -jnp.inf), jnp.where(is_free, upper, jnp.inf))

    def convert_limits(self, limits: Array) -> Array:
        """Map one limit for each column, in the user's units, to the entries of theta."""
        return self.expand_column_values(limits / self.constants.standardization.inverse_scale)

    def project(self, theta: Array) -> Array:
        """Return the nearest theta that satisfies the bounds."""
        return theta if (bounds := self.bounds) is None else bounds.project(theta)

    def find_at_breakpoint(self, theta: Array) -> Array:
        """Mark the entries that are at a bound, or at 0 with an L1 penalty."""
        assert self.l1_weights is not None
        is_at_zero = (theta == 0) & (self.l1_weights > 0)
        if (bounds := self.bounds) is None:
            return is_at_zero
        theta = bounds.project(theta)
        return is_at_zero | (theta == bounds.lower) | (theta == bounds.upper)

    @property
    def coefficient_mask(self) -> Array:
        """Whether each entry of theta is a coefficient, and not an intercept or a threshold."""
        return self.expand_column_values(jnp.ones(self.data.X.column_count, bool))

    @property
    def l1_weights(self) -> Array | None:
        """The L1 penalty of each entry of theta."""
        return None if self.constants.l1 is None else self.expand_column_values(self.constants.l1)

    def count_free_parameters(self) -> Array:
        """Unlike `parameter_count`, this excludes any columns of padding."""
        return jnp.sum(self.constants.free_mask)

    def expand_column_values(self, values: Array) -> Array:
        """Return one value per entry of a flat theta, which is 0 for an intercept."""
        return jnp.tile(self.layout.expand_column_values(values), self.family.predictor_count)

    def unflatten_parameters(self, theta: Array) -> Array:
        """Give a flat theta the shape that `compute_block_loss` takes."""
        return theta.reshape(self.family.predictor_count, -1) if self.family.score_count else theta

    def with_free_mask(self, free_mask: Array) -> Problem:
        free_mask = free_mask.astype(self.constants.free_mask.dtype)
        return replace(self, constants=self.constants._replace(free_mask=free_mask))

    def restrict_to_active_set(self, theta: Array) -> Problem:
        """Fix the entries of theta that a small change in the data leaves at a breakpoint."""
        if self.constants.l1 is None:
            return self
        is_active = (self.constants.free_mask > 0) & ~self.find_at_breakpoint(theta)
        if (components := self.constants.class_components) is not None:
            has_l2 = self.layout.expand_column_values(self.constants.l2 > 0)
            is_active = components.drop_redundant(self.unflatten_parameters(is_active), has_l2)
        return self.with_free_mask(is_active.ravel())

    def to_solver(self, theta: Array) -> Array:
        reduced = self.family.reduce_scores(theta.T).T
        return self.constants.standardization.to_solver(reduced, self.layout).ravel()

    def to_user(self, theta: Array) -> Array:
        standardization, theta = self.constants.standardization, self.unflatten_parameters(theta)
        theta = self._center_classes(standardization.to_user(theta, self.layout))
        if (bounds := self.constants.bounds) is None:
            return theta
        # Only the rounding error of the conversion is removed, so the derivatives are unchanged.
        intercepts, coef = self.layout.split_parameters(theta)
        coef += lax.stop_gradient(bounds.project(coef) - coef)
        return self.layout.join_parameters(intercepts, coef)

    def step_to_user(self, step: Array) -> Array:
        standardization, step = self.constants.standardization, self.unflatten_parameters(step)
        return self._center_classes(standardization.step_to_user(step, self.layout))

    def _center_classes(self, theta: Array) -> Array:
        """Return a row for each class. Each column sums to 0, unless L1 or a bound acts on it."""
        if theta.ndim == 1:
            return theta
        theta = self.family.expand_scores(theta.T).T
        absent, l1 = self.constants.absent_classes, self.constants.l1
        mean = jnp.mean(theta, axis=0, where=None if absent is None else ~absent[:, None])
        if l1 is not None:
            bounds = self.constants.bounds
            is_determined = l1 > 0 if bounds is None else (l1 > 0) | bounds.is_bounded
            mean = jnp.where(self.layout.expand_column_values(is_determined), 0, mean)
        return theta - mean[None]


def build_problem(
    data: DeviceDataset,
    family: BaseFamily,
    l2: Array,
    l1: Array | None,
    free_mask: Array,
    *,
    standardize: bool,
    bounds: Bounds | None = None,
    absent_classes: Array | None = None,
) -> Problem:
    """Compute the constants. `free_mask` is laid out as the last axis of theta."""
    dtype, weights = data.y.dtype, data.get_row_weights()
    total_weight = data.row_count.astype(dtype) if data.weights is None else jnp.sum(weights)
    normalized_weights = weights / total_weight
    total_weight = data.get_total_weight(total_weight)
    curvature_data = data._replace(weights=family.estimate_curvature_weights(data.y, data.weights))
    if standardize:
        # Rows that dominate the Hessian must be near the center, or their rounding error hides
        # the gradient of the others.
        pilot_rows = draw_row_indices(curvature_data, PILOT_ROW_COUNT)
        standardization = estimate_standardization(
            data, family, pilot_rows, l2 / total_weight, has_intercept=free_mask[0]
        )
    else:
        standardization = make_identity_standardization(l2, family)._replace(
            offset_center=-family.get_reference_predictor(dtype)
        )

    targets, z = family.encode_targets(
        data.y, data.offset, standardization.offset_center, absent_classes
    )
    losses = family.compute_loss(z, targets)
    cost_at_zero = cost_scale = compute_weighted_sum(losses, normalized_weights)
    if not family.has_calibrated_loss:
        cost_scale = compute_weighted_sum(jnp.abs(losses), normalized_weights)
    min_relative_weight = None
    if curvature_data.weights is not None:
        curvature_weights = curvature_data.get_row_weights()
        min_weight = jnp.min(curvature_weights, where=curvature_weights > 0, initial=jnp.inf)
        min_relative_weight = jnp.fmin(min_weight / jnp.max(curvature_weights), 1)
        if data.stream is not None:
            min_relative_weight = data.stream.min_relative_weight
    components = None
    if family.score_count:
        offset_targets = None if data.offset is None else targets
        components = find_class_components(
            family.score_count, offset_targets, weights, absent_classes
        )
    constants = ProblemConstants(
        standardization=standardization,
        l2=l2,
        l1=l1,
        bounds=bounds,
        free_mask=jnp.tile(free_mask, family.predictor_count).astype(dtype),
        total_weight=total_weight,
        min_relative_weight=min_relative_weight,
        cost_at_zero=cost_at_zero,
        cost_scale=cost_scale,
        predictor_scale=family.estimate_predictor_scale(data.y, data.offset, normalized_weights),
        subsample=None,
        float32_rows=None,
        absent_classes=absent_classes,
        class_components=components,
    )
    problem = Problem(data, constants.with_penalties(l2, l1), family)
    if components is None:
        return problem
    is_fixed = components.find_unidentified(problem.unflatten_parameters(problem.constrained_mask))
    return problem.with_free_mask((constants.free_mask > 0) & ~is_fixed.ravel())
