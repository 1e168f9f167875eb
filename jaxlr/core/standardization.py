"""The centered and scaled coordinates in which the solver works."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import broadcast_columns, dot
from jaxlr.core.families.base import BaseFamily
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.parameters import ParameterLayout

PILOT_ROW_COUNT = 15


class Standardization(NamedTuple):
    """The solver reads (X - center) * inverse_scale and offset - offset_center. J is unchanged."""

    center: Array
    inverse_scale: Array
    offset_center: Array

    def to_solver(self, theta: Array, layout: ParameterLayout) -> Array:
        intercept, coef = layout.split_parameters(theta)
        intercept = intercept + dot(coef, self.center) + self.offset_center
        return layout.join_parameters(intercept, coef / broadcast_columns(self.inverse_scale, coef))

    def to_user(self, theta: Array, layout: ParameterLayout) -> Array:
        intercept, coef = layout.split_parameters(theta)
        shifted = layout.join_parameters(intercept - self.offset_center, coef)
        return self.step_to_user(shifted, layout)

    def step_to_user(self, step: Array, layout: ParameterLayout) -> Array:
        intercept, coef = layout.split_parameters(step)
        coef = coef * broadcast_columns(self.inverse_scale, coef)
        return layout.join_parameters(intercept - dot(coef, self.center), coef)

    def scale_penalties(
        self, l2: Array, l1: Array | None, total_weight: Array
    ) -> tuple[Array, Array | None]:
        """Convert the user's penalties to these coordinates, per unit of weight."""
        l1 = None if l1 is None else l1 / total_weight * self.inverse_scale
        return l2 / total_weight * self.inverse_scale * self.inverse_scale, l1


def make_identity_standardization(template: Array, family: BaseFamily) -> Standardization:
    """Return the user's own coordinates. `template` has an entry for each column."""
    offset_center = jnp.zeros(family.predictor_shape, template.dtype)
    return Standardization(jnp.zeros_like(template), jnp.ones_like(template), offset_center)


def estimate_standardization(
    data: DeviceDataset, family: BaseFamily, pilot_rows: Array, l2: Array, has_intercept: Array
) -> Standardization:
    """Center on the median of `pilot_rows`, and scale by their geometric mean distance from it.

    Any rough choice preserves the digits of a column with a large mean or unusual units. A mean
    or a standard deviation would not: one outlier moves it far from all other rows.
    """
    if statistics := data.X.get_column_statistics():
        center, scale = statistics
    else:
        pilot = data.X.take_rows(pilot_rows).astype(l2.dtype)
        center = jnp.where(has_intercept, _compute_median(pilot), 0)
        distances = jnp.abs(pilot - center[None])
        nonzero_count = jnp.sum(distances > 0, axis=0, dtype=pilot.dtype)
        log_scale = jnp.sum(jnp.log(jnp.where(distances > 0, distances, 1)), axis=0)
        scale = jnp.exp(log_scale / jnp.maximum(nonzero_count, 1))
    offset_center = jnp.where(has_intercept, _estimate_offset_center(data, family, pilot_rows), 0)
    return Standardization(center, 1 / jnp.maximum(scale, jnp.sqrt(l2)), offset_center)


def _estimate_offset_center(data: DeviceDataset, family: BaseFamily, pilot_rows: Array) -> Array:
    """Return the value with which theta = 0 in the solver is the family's initial intercept."""
    offset, median = data.offset, jnp.zeros((), data.y.dtype)
    if offset is not None and offset.ndim == 1:
        median = _compute_median(offset[pilot_rows])
        offset = offset - median
    return median - family.estimate_intercept(data.y, offset, data.get_row_weights())


def _compute_median(values: Array) -> Array:
    """Return the median along a short first axis, by counting: a sort is slow to compile."""
    ranks = jnp.sum(values[None] <= values[:, None], axis=1)
    return jnp.min(jnp.where(2 * ranks > len(values), values, jnp.inf), axis=0)
