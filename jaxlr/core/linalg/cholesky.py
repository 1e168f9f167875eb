"""The inverse of an ill-conditioned Hessian, stored as a factor W with H^-1 = W W'."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot, get_epsilon

_MAX_REFINEMENT_ROUNDS = 6
_REFINEMENT_SAFETY_FACTOR = 30  # The ratio of the bound on the rounding error to its estimate.
_HESSIAN_ERROR_ULPS = 5000
# For a Hessian whose error only slows the steps. The bound is 100 times larger.
TYPICAL_FLOAT32_HESSIAN_ERROR = _HESSIAN_ERROR_ULPS * 2.0**-23 / 100


class HessianFactorization(NamedTuple):
    """The result of `factorize_hessian`.

    Attributes:
        inverse_factor: W. The rows of fixed parameters are zero.
        is_positive_definite: Whether H is positive definite by more than its rounding error.
        diagonal: The absolute diagonal of H.
    """

    inverse_factor: Array
    is_positive_definite: Array
    diagonal: Array

    @property
    def max_variance_inflation(self) -> Array:
        """The largest H_jj * (H^-1)_jj: 1 for orthogonal columns, unbounded for dependent ones."""
        return jnp.max(self.diagonal * jnp.sum(self.inverse_factor * self.inverse_factor, axis=1))


def factorize_hessian(
    hessian: Array, free_mask: Array, relative_error: Array | float, damping: Array | float = 0
) -> HessianFactorization:
    """Invert H + damping * diag(H) on `free_mask`. `relative_error` is that of H's entries.

    If Cholesky fails, the result inverts only the diagonal, which still gives a descent direction.
    """
    identity = jnp.eye(len(hessian), dtype=bool)
    diagonal = jnp.abs(jnp.sum(jnp.where(identity, hessian, 0), axis=0))
    is_usable = (free_mask > 0) & (diagonal > 0) & (diagonal < jnp.inf)
    scale = jnp.where(is_usable, lax.rsqrt(diagonal), 0)
    equilibrated = hessian * scale[:, None] * scale[None]
    equilibrated = jnp.where(is_usable[:, None] & is_usable[None], equilibrated, 0)
    equilibrated += jnp.where(identity, jnp.where(is_usable, damping, 1), 0).astype(hessian.dtype)

    # LAPACK is column-major: transposing the symmetric arguments saves it two copies.
    lower = lax.linalg.cholesky(equilibrated.T, symmetrize_input=False)
    inverse_factor = lax.linalg.triangular_solve(
        lower, identity.astype(hessian.dtype).T, lower=True, left_side=True
    ).T
    # Cholesky gives NaN for some singular matrices, and huge finite factors for others.
    variances = jnp.sum(inverse_factor * inverse_factor, axis=1)
    is_degenerate = jnp.isnan(variances) | (free_mask > 0) & ~is_usable
    max_variance = jnp.max(jnp.where(is_degenerate, jnp.inf, variances))
    has_succeeded = jnp.all(variances < get_epsilon(hessian) ** -1)
    inverse_factor = jnp.where(has_succeeded, inverse_factor, identity.astype(hessian.dtype))
    return HessianFactorization(
        inverse_factor=jnp.where(is_usable, scale, free_mask)[:, None] * inverse_factor,
        is_positive_definite=max_variance * relative_error < 1,
        diagonal=diagonal,
    )


def refine_factorization(
    initial: HessianFactorization, compute_hessian: Callable[[Array], Array], free_mask: Array
) -> HessianFactorization:
    """Unless `initial` is positive definite, factorize `compute_hessian(W)`, which is W' H W.

    Forming X' D X squares the condition number. In the basis W the columns are closer to
    orthogonal, so each round gains up to half the dtype's digits. This is shifted Cholesky QR: it
    is as accurate as Householder QR, and requires only sums over rows.
    """
    min_error = get_hessian_relative_error(free_mask) / _REFINEMENT_SAFETY_FACTOR

    def should_continue(carry: tuple[Array, HessianFactorization]) -> Array:
        round_count, factorization = carry
        return ~factorization.is_positive_definite & (round_count < _MAX_REFINEMENT_ROUNDS)

    def refine(carry: tuple[Array, HessianFactorization]) -> tuple[Array, HessianFactorization]:
        round_count, previous = carry
        hessian = compute_hessian(previous.inverse_factor)
        error = jnp.fmax(min_error, _estimate_relative_error(hessian))
        correction = factorize_hessian(hessian, free_mask, _REFINEMENT_SAFETY_FACTOR * error, error)
        return round_count + 1, previous._replace(
            inverse_factor=dot(previous.inverse_factor, correction.inverse_factor),
            is_positive_definite=correction.is_positive_definite,
        )

    # Without the cond, XLA hoists the loop's copies of X out of it, and makes them every time.
    return lax.cond(
        initial.is_positive_definite,
        lambda: initial,
        lambda: lax.while_loop(should_continue, refine, (jnp.int32(0), initial))[1],
    )


def _estimate_relative_error(hessian: Array) -> Array:
    """Return the norm of the asymmetry of H with a unit diagonal, which is rounding error.

    It grows with the size of the basis where H is assembled from Hessian-vector products.
    """
    # A gather, which jnp.diagonal is, would not fuse.
    diagonal = jnp.sum(jnp.where(jnp.eye(len(hessian), dtype=bool), hessian, 0), axis=0)
    scale = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    asymmetry = (hessian - hessian.T) * scale[:, None] * scale[None]
    return 2 * jnp.sqrt(jnp.max(jnp.sum(asymmetry * asymmetry, axis=0)))


def get_hessian_relative_error(template: Array) -> float:
    """Return a bound on the relative error of a Hessian's entries, in the dtype of `template`."""
    return _HESSIAN_ERROR_ULPS * get_epsilon(template)


def get_dependence_threshold(template: Array) -> float:
    """Return the eigenvalue of H with a unit diagonal below which columns count as dependent."""
    return get_epsilon(template) ** 1.4


def apply_inverse_hessian(inverse_factor: Array, vector: Array) -> Array:
    """Return W W' vector."""
    return jnp.sum(inverse_factor * _whiten(inverse_factor, vector)[None], axis=1)


def compute_newton_direction(inverse_factor: Array, gradient: Array) -> Array:
    return -apply_inverse_hessian(inverse_factor, gradient)


def apply_bfgs_update(
    inverse_factor: Array, step: Array, gradient: Array, gradient_change: Array
) -> Array:
    """Update W after a `step` along `compute_newton_direction(inverse_factor, gradient)`."""
    curvature, whitened = dot(step, gradient_change), _whiten(inverse_factor, gradient)
    row = -whitened * lax.rsqrt(curvature * dot(whitened, whitened))
    row -= _whiten(inverse_factor, gradient_change) / curvature
    row = jnp.where((curvature > 0) & jnp.isfinite(row), row, 0)
    return inverse_factor + step[:, None] * row[None]


def _whiten(inverse_factor: Array, vector: Array) -> Array:
    """Return W' vector. XLA fuses this reduction, but would not fuse a `dot`."""
    return jnp.sum(vector[:, None] * inverse_factor, axis=0)
