"""Values of a user's `Family` at fixed points, which identify it where its code cannot be stored.

Two families that agree at all these points are indistinguishable here.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlr.core.families.custom import Family
from jaxlr.host.runtime.compilation import CompiledFunction
from jaxlr.host.runtime.devices import enable_float64
from jaxlr.host.validation.arrays import FloatArray

# Saved files hold the results at these points, so the points must never change.
_PREDICTORS = (-41.3, -6.7, -0.9, 0.0, 0.4, 2.3, 17.9)
_RESPONSES = (-3.1, 0.0, 0.35, 1.0, 6.0, 1300.0)


def _evaluate_family(family: Family, z: Array, y: Array) -> Array:
    z_grid, y_grid = (values.ravel() for values in jnp.meshgrid(z, y))
    targets, _ = family.encode_targets(y_grid, None, jnp.zeros((), z.dtype))
    return jnp.concatenate([family.compute_mean(z), family.compute_loss(z_grid, targets)])


_evaluate_family_program = CompiledFunction(_evaluate_family, static_argnums=(0,))


def compute_family_probe(family: Any) -> FloatArray | None:
    """Return means and losses, which can be NaN, or None unless `family` is a user's `Family`."""
    if not isinstance(family, Family):
        return None
    with enable_float64():
        z, y = np.array(_PREDICTORS), np.array(_RESPONSES)
        return np.asarray(_evaluate_family_program(family.freeze(np.float64), z, y))


def are_probes_equal(first: FloatArray | None, second: FloatArray | None) -> bool:
    """Compare two probes, up to the rounding differences between devices and JAX versions."""
    if first is None or second is None:
        return first is second
    is_same_shape = first.shape == second.shape
    return is_same_shape and np.allclose(first, second, rtol=1e-7, atol=1e-10, equal_nan=True)
