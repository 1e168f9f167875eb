"""The nonsmooth part of the problem, which is linear in each entry between its breakpoints.

An entry's breakpoints are its bounds, and 0 if it has an L1 penalty.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlr.core.arrays import get_epsilon
from jaxlr.core.bounds import Bounds
from jaxlr.core.problem import Problem

_NO_BOUNDS = Bounds(-jnp.inf, jnp.inf)
_L1_TOLERANCE_FACTOR = 100  # Times the minimum damping, and relative to the L1 weight.
_GRADIENT_ERROR_ULPS, _THETA_ERROR_ULPS = 30, 16


class Segments(NamedTuple):
    """For each entry, the interval on which the L1 penalty has one slope."""

    limits: Bounds
    slopes: Array

    def contains_strictly(self, theta: Array) -> Array:
        return (self.limits.lower < theta) & (theta < self.limits.upper)

    def find_crossings(self, theta: Array, step: Array) -> tuple[Array, Array]:
        """Return the end that `step` approaches, and the step length at which it gets there."""
        ends = jnp.where(step > 0, self.limits.upper, self.limits.lower)
        return ends, jnp.where(jnp.abs(step) > 0, (ends - theta) / step, jnp.inf)


class Breakpoints(NamedTuple):
    """The L1 weights and the bounds of the entries of theta.

    Attributes:
        tolerance: An entry leaves a breakpoint only if the slope exceeds this.
    """

    l1_weights: Array
    bounds: Bounds
    tolerance: Array

    def find_at_breakpoint(self, theta: Array) -> Array:
        is_at_bound = (theta <= self.bounds.lower) | (theta >= self.bounds.upper)
        return is_at_bound | ((theta == 0) & (self.l1_weights > 0))

    def compute_violations(self, theta: Array, gradient: Array) -> Array:
        """Return the KKT violation of each entry at a breakpoint, and 0 for any other.

        It is the rate at which the cost decreases in the better feasible direction.
        """
        increase_slope = gradient + jnp.where(theta < 0, -self.l1_weights, self.l1_weights)
        decrease_slope = jnp.where(theta > 0, -self.l1_weights, self.l1_weights) - gradient
        slope = jnp.minimum(
            jnp.where(theta < self.bounds.upper, increase_slope, jnp.inf),
            jnp.where(theta > self.bounds.lower, decrease_slope, jnp.inf),
        )
        return jnp.where(self.find_at_breakpoint(theta), -slope - self.tolerance, 0)

    def select_segments(self, theta: Array, gradient: Array) -> Segments:
        """Return each entry's segment. From 0, it is the one in which the cost would decrease."""
        signs = jnp.where(self.l1_weights > 0, jnp.sign(jnp.where(theta == 0, -gradient, theta)), 0)
        lower, upper = self.bounds
        limits = Bounds(
            jnp.where(signs > 0, jnp.maximum(lower, 0), lower).astype(theta.dtype),
            jnp.where(signs < 0, jnp.minimum(upper, 0), upper).astype(theta.dtype),
        )
        return Segments(limits, signs * self.l1_weights)


def get_min_damping(template: Array) -> float:
    """Return the minimum damping with which a singular Hessian of this dtype can be factorized."""
    return get_epsilon(template) ** 0.75


def build_breakpoints(problem: Problem, theta: Array, hessian_diagonal: Array) -> Breakpoints:
    """It requires an L1 penalty, which can be 0."""
    l1_weights, bounds = problem.l1_weights, problem.bounds
    assert l1_weights is not None
    tolerance = l1_weights * get_min_damping(theta) * _L1_TOLERANCE_FACTOR
    if bounds is None:
        return Breakpoints(l1_weights, _NO_BOUNDS, tolerance)
    # Beside a dependent column, the gradient at a bound is 0 apart from rounding error.
    diagonal, scale = jnp.abs(hessian_diagonal), problem.constants.predictor_scale
    error = _GRADIENT_ERROR_ULPS * scale * jnp.sqrt(diagonal * diagonal[0])
    error += _THETA_ERROR_ULPS * jnp.abs(theta) * diagonal
    return Breakpoints(l1_weights, bounds, tolerance + get_epsilon(theta) * error)
