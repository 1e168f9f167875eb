"""The penalty terms of J. Each penalty is per column, and is divided by the total weight."""

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import broadcast_columns
from jaxlr.core.parameters import ParameterLayout


def compute_l2_penalty(theta: Array, l2: Array, layout: ParameterLayout) -> Array:
    coef = layout.get_coefficients(theta)
    return jnp.sum(broadcast_columns(l2, coef) * coef * coef) / 2


def compute_l1_penalty(theta: Array, l1: Array, layout: ParameterLayout) -> Array:
    coef = layout.get_coefficients(theta)
    # Unlike abs(coef), this product has derivative 0 at 0.
    return jnp.sum(broadcast_columns(l1, coef) * jnp.sign(coef) * coef)


def compute_l1_change(l1_weights: Array, theta: Array, step: Array) -> Array:
    """Return the change in the L1 penalty over a step from a flat theta, without cancellation."""
    keeps_sign = theta * (theta + step) > 0
    change = jnp.where(keeps_sign, jnp.sign(theta) * step, jnp.abs(theta + step) - jnp.abs(theta))
    return jnp.sum(l1_weights * change)


def compute_jeffreys_penalty(
    log_determinant: Array,
    inverse_scale: Array,
    free_mask: Array,
    total_weight: Array,
    layout: ParameterLayout,
) -> Array:
    """Return Firth's term, from the log determinant of J's Hessian on `free_mask`.

    That Hessian is in standardized units. The term refers to the summed loss in the user's units.
    """
    log_scales = jnp.log(total_weight) - 2 * layout.expand_column_values(jnp.log(inverse_scale))
    correction = jnp.sum(free_mask * broadcast_columns(log_scales, free_mask))
    return -(log_determinant + correction) / (2 * total_weight)


def compute_log_determinant(hessian: Array, free_mask: Array) -> Array:
    identity = jnp.eye(len(free_mask), dtype=hessian.dtype)
    return jnp.linalg.slogdet(jnp.where(jnp.outer(free_mask, free_mask) > 0, hessian, identity))[1]
