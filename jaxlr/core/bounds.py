"""`Bounds`: the box that constrains the coefficients."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import broadcast_columns, get_epsilon

_SNAP_ULPS = 8


class Bounds(NamedTuple):
    """A lower and an upper limit for each column or parameter. An absent limit is infinite."""

    lower: Any
    upper: Any

    @property
    def is_bounded(self) -> Any:
        return (self.lower > -jnp.inf) | (self.upper < jnp.inf)

    def project(self, values: Array) -> Array:
        """Clip the last axis. A value within rounding error of a limit becomes that limit."""
        tolerance = _SNAP_ULPS * get_epsilon(values) * jnp.abs(values)
        lower, upper = (broadcast_columns(limit, values) for limit in self)
        values = jnp.where(values - tolerance <= lower, lower, values)
        return jnp.where(values + tolerance >= upper, upper, values)
