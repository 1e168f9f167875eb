"""Preconditioned conjugate gradients."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot, get_epsilon
from jaxlr.core.subsampling import draw_uniform

MAX_ITERATIONS = 2000
_MAX_PROBE_SOLVES = 2
MAX_FORCING_TERM = 0.03  # Far from the optimum, a direction with this relative residual suffices.


class LinearSystem(NamedTuple):
    """The Hessian H at some theta, and an approximate inverse.

    Attributes:
        matvec: The map from v to H v.
        diagonal: The diagonal of H.
        precondition: The map from v to an approximation of H^-1 v.
        scale: The diagonal of the preconditioner, or None if that is not known.
        fast_matvec: `matvec` in reduced precision, if there is one.
        is_fast_accurate: Whether X is well enough conditioned for `fast_matvec`.
    """

    matvec: Callable[[Array], Array]
    diagonal: Array
    precondition: Callable[[Array], Array]
    scale: Array | None = None
    fast_matvec: Callable[[Array], Array] | None = None
    is_fast_accurate: Array | bool = False


class _IterationState(NamedTuple):
    iteration_count: Array
    x: Array
    residual: Array
    direction: Array
    squared_residual_norm: Array  # In the preconditioner's metric.


def get_accurate_tolerance(template: Array) -> float:
    """Return the relative residual of an accurate solve. Its square is near the rounding error."""
    return get_epsilon(template) ** 0.4


def compute_residual_limit(
    initial: Array, relative_tolerance: Array | float, absolute_tolerance: Array | float
) -> Array:
    """Return the squared residual norm at which to stop, given its `initial` value."""
    lower, upper = relative_tolerance**2 * initial, MAX_FORCING_TERM**2 * initial
    return jnp.clip(absolute_tolerance * absolute_tolerance, lower, upper)


def solve_linear_system(
    system: LinearSystem,
    active_mask: Array,
    rhs: Array,
    relative_tolerance: Array | float,
    absolute_tolerance: Array | float = 0.0,
    damping: Array | float = 0.0,
    max_iterations: int = MAX_ITERATIONS,
    negative_curvature_step_norm: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Solve (H + damping * diag(H)) x = rhs on `active_mask`, and return (x, converged).

    Stop when the preconditioned residual norm reaches `relative_tolerance` times its initial
    value, or `absolute_tolerance` if it has also decreased by MAX_FORCING_TERM. At a direction of
    negative curvature, stop after a step of `negative_curvature_step_norm` along it.
    """

    def precondition(residual: Array) -> Array:
        return jnp.where(active_mask, system.precondition(residual), 0)

    rhs = jnp.where(active_mask, rhs, 0)
    first_direction = precondition(rhs)
    initial = dot(rhs, first_direction)
    limit = compute_residual_limit(initial, relative_tolerance, absolute_tolerance)

    def run_iteration(state: _IterationState) -> _IterationState:
        direction, squared_norm = state.direction, state.squared_residual_norm
        product = system.matvec(direction) + damping * system.diagonal * direction
        curvature = dot(direction, product)
        fallback_length = jnp.maximum(negative_curvature_step_norm * lax.rsqrt(squared_norm), 1)
        length = jnp.where(curvature > 0, squared_norm / curvature, fallback_length)
        residual = jnp.where(active_mask, state.residual - length * product, 0)
        preconditioned_residual = precondition(residual)
        new_squared_norm = dot(residual, preconditioned_residual)
        return _IterationState(
            iteration_count=jnp.where(curvature > 0, state.iteration_count + 1, max_iterations),
            x=state.x + length * direction,
            residual=residual,
            direction=preconditioned_residual + new_squared_norm / squared_norm * direction,
            squared_residual_norm=new_squared_norm,
        )

    def should_continue(state: _IterationState) -> Array:
        return (state.squared_residual_norm > limit) & (state.iteration_count < max_iterations)

    state = _IterationState(jnp.int32(0), jnp.zeros_like(rhs), rhs, first_direction, initial)
    state = lax.while_loop(should_continue, run_iteration, state)
    return state.x, state.squared_residual_norm <= limit


def estimate_min_eigenvalue(system: LinearSystem, active_mask: Array, max_iterations: int) -> Array:
    """Estimate the smallest eigenvalue of H on `active_mask`, after scaling to a unit diagonal.

    Solving H x = H v for a random v recovers all of v but its components of negligible curvature.
    The estimate is the Rayleigh quotient of that remainder.
    """
    diagonal = system.diagonal
    probe = (2 * draw_uniform(diagonal.shape, diagonal.dtype) - 1) * lax.rsqrt(diagonal)
    tolerance = get_accurate_tolerance(diagonal) ** 2
    eps = get_epsilon(diagonal)
    solve = partial(solve_linear_system, system, active_mask, max_iterations=max_iterations)

    def reduce_remainder(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, estimate = carry
        product = system.matvec(vector)
        quotient = dot(vector, product) / dot(vector, diagonal * vector)
        # A small quotient can still be that of the last solve's residual, which another removes.
        is_ambiguous = (quotient > eps**1.5) & (quotient < eps**0.5) & (index < _MAX_PROBE_SOLVES)
        rhs = jnp.where((index == 0) | is_ambiguous, product, 0)
        x, _ = solve(rhs, tolerance)
        return vector - x, jnp.fmin(estimate, quotient)

    start = (jnp.where(active_mask, probe, 0), jnp.ones((), diagonal.dtype))
    return lax.fori_loop(0, _MAX_PROBE_SOLVES + 1, reduce_remainder, start)[1]
