"""Dense quadratic models of J, for the active-set search under an L1 penalty."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot, get_epsilon
from jaxlr.core.linalg.cholesky import (
    factorize_hessian,
    get_dependence_threshold,
    get_hessian_relative_error,
    refine_factorization,
)
from jaxlr.core.solvers.active_set import QuadraticModel
from jaxlr.core.solvers.breakpoints import get_min_damping

_WELL_CONDITIONED_PIVOT = 0.05
_THRESHOLD_TO_DAMPING_RATIO = 300  # Keeps the QR model's damping below the dependence threshold.
_NOISE_SAFETY_FACTOR = 20
_MIN_SECANT_RATIO = 0.01  # Of the measured curvature to the model's, and its reciprocal.


def make_cholesky_model(hessian: Array, gradient_noise: Array | float) -> QuadraticModel:
    """Return the fast model, whose damping hides directions of very low curvature.

    A solve counts as accurate only if the gradient that it leaves along such directions is within
    `gradient_noise`, the rounding error of the gradient after scaling H to a unit diagonal.
    """
    identity = jnp.eye(len(hessian), dtype=bool)
    diagonal = jnp.sum(jnp.where(identity, hessian, 0), axis=0)
    scale = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 1)

    def solve(active_mask: Array, rhs: Array, damping: Array | float) -> tuple[Array, Array]:
        is_active = active_mask[:, None] & active_mask[None]
        equilibrated = jnp.where(is_active, hessian * scale[:, None] * scale[None], 0)
        equilibrated = jnp.where(identity, 1 + damping, equilibrated)
        lower = lax.linalg.cholesky(equilibrated.T, symmetrize_input=False)
        x = _solve_triangular(lower, _solve_triangular(lower, scale * rhs, False), True)

        def test_residual() -> Array:
            # The residual is damping * x. A second solve removes the part that later steps will.
            unresolved = _solve_triangular(lower, _solve_triangular(lower, x, False), True)
            limit = gradient_noise + 4 * get_epsilon(x) * jnp.max(jnp.abs(x))
            return damping * damping * jnp.max(jnp.abs(unresolved)) <= limit

        is_well_conditioned = jnp.min(jnp.diagonal(lower)) > _WELL_CONDITIONED_PIVOT
        return scale * x, lax.cond(is_well_conditioned, lambda: is_well_conditioned, test_residual)

    return QuadraticModel(lambda vector: dot(hessian, vector), solve, get_min_damping(hessian))


def make_qr_model(
    hessian: Array,
    compute_hessian: Callable[[Array], Array],
    free_mask: Array,
    gradient_noise: Array,
) -> tuple[QuadraticModel, Callable[[Array], Array]]:
    """Return the accurate model, and a function that tests whether some columns are independent.

    It holds a triangular R with H = R' R, which has twice the digits of H along directions of
    low curvature. `compute_hessian(basis)` is basis' H basis.
    """
    dependence_threshold = get_dependence_threshold(hessian)
    min_damping = dependence_threshold / _THRESHOLD_TO_DAMPING_RATIO
    identity, diagonal = jnp.eye(len(hessian), dtype=hessian.dtype), jnp.diagonal(hessian)
    diagonal = jnp.where(diagonal > 0, diagonal, 1)
    scale = lax.rsqrt(diagonal)

    def compute_damped_hessian(basis: Array) -> Array:
        return compute_hessian(basis) + dot(basis.T * (min_damping * diagonal)[None], basis)

    initial = factorize_hessian(
        hessian + jnp.diag(min_damping * diagonal), free_mask, get_hessian_relative_error(free_mask)
    )
    factorization = refine_factorization(initial, compute_damped_hessian, free_mask)
    inverse = factorization.inverse_factor / scale[:, None] + jnp.diag(1 - free_mask)
    R = (
        lax.linalg.triangular_solve(inverse, identity, lower=False, left_side=False)
        * free_mask[None]
    )

    def factorize_columns(mask: Array, damping: Array | float) -> tuple[Array, Array]:
        """Return the lower factor of H on `mask`, and which columns depend on earlier ones."""
        damping_rows = jnp.diag(jnp.where(mask, damping**0.5, 1).astype(R.dtype))
        upper = jnp.linalg.qr(jnp.vstack([jnp.where(mask[None], R, 0), damping_rows]), mode="r")
        return upper.T, jnp.square(jnp.diagonal(upper)) < dependence_threshold

    def solve(active_mask: Array, rhs: Array, damping: Array | float) -> tuple[Array, Array]:
        lower, is_dependent = factorize_columns(active_mask, damping)
        whitened = _solve_triangular(lower, scale * rhs, False)
        # Along an exact dependence, a gradient within rounding error would give a huge step.
        noise = gradient_noise + get_epsilon(rhs) * jnp.max(jnp.abs(scale * rhs))
        noise *= _NOISE_SAFETY_FACTOR
        is_noise = is_dependent & (jnp.abs(whitened * jnp.diagonal(lower)) <= noise)
        x = _solve_triangular(lower, jnp.where(is_noise, 0, whitened), True)
        return scale * x, factorization.is_positive_definite

    def multiply(vector: Array) -> Array:
        return dot(dot(R, vector / scale), R) / scale

    def are_independent(mask: Array) -> Array:
        return ~jnp.any(factorize_columns(mask, 0.0)[1])

    return QuadraticModel(multiply, solve, min_damping, gradient_noise / scale), are_independent


def apply_hessian_bfgs_update(hessian: Array, step: Array, gradient_change: Array) -> Array:
    """Apply the BFGS update to H itself, and not to its inverse."""
    expected_change = dot(hessian, step)
    measured, expected = dot(step, gradient_change), dot(step, expected_change)
    update = gradient_change[:, None] * (gradient_change / measured)[None]
    update -= expected_change[:, None] * (expected_change / expected)[None]
    # A step along which the cost is flat measures only rounding error.
    is_reliable = measured > _MIN_SECANT_RATIO * expected
    is_reliable &= measured < expected / _MIN_SECANT_RATIO
    return hessian + jnp.where(is_reliable, update, 0)


def _solve_triangular(lower: Array, rhs: Array, is_transposed: bool) -> Array:
    return lax.linalg.triangular_solve(
        lower, rhs[:, None], lower=True, left_side=True, transpose_a=is_transposed
    )[:, 0]
