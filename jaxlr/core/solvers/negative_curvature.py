"""The Hessian of a loss that is not convex in z.

The curvature floor clips negative row curvature. That gives a descent direction everywhere, but
converges only linearly, and cannot distinguish a saddle from a minimum. After a short step the
unclipped Hessian is therefore computed too, and is used if it is positive definite.

In both functions, `compute_hessian(basis, floor=None)` gives the unclipped basis' H basis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.arrays import dot
from jaxlr.core.linalg.cholesky import factorize_hessian, get_hessian_relative_error
from jaxlr.core.problem import Problem
from jaxlr.core.solvers.breakpoints import build_breakpoints, get_min_damping
from jaxlr.core.solvers.line_search import Iterate
from jaxlr.core.solvers.solver_state import SearchDirection

_MAX_UNCLIPPED_CHANGE = 1  # After a larger step, the clipped Hessian gives the safer direction.


class UnclippedMatrix(NamedTuple):
    """A Hessian or its inverse factor, which is still clipped unless `is_exact`."""

    matrix: Array
    is_exact: Array | bool = True
    is_indefinite: Array | bool = False

    def qualify_direction(self, direction: SearchDirection) -> SearchDirection:
        return direction._replace(
            is_exact=direction.is_exact & self.is_exact,
            is_resolved=direction.is_resolved & ~jnp.asarray(self.is_indefinite),
        )


def unclip_inverse_factor(
    problem: Problem,
    iterate: Iterate,
    inverse_factor: Array,
    compute_hessian: Callable[..., Array],
    free_mask: Array,
) -> UnclippedMatrix:
    """`inverse_factor` is that of the clipped Hessian, and serves as a well-conditioned basis."""

    def compute_factor() -> tuple[Array, Array]:
        hessian = compute_hessian(inverse_factor, floor=None)
        correction = factorize_hessian(hessian, free_mask, get_hessian_relative_error(free_mask))
        return dot(inverse_factor, correction.inverse_factor), correction.is_positive_definite

    return _select_matrix(problem, iterate, inverse_factor, compute_factor)


def unclip_l1_hessian(
    problem: Problem, iterate: Iterate, hessian: Array, compute_hessian: Callable[..., Array]
) -> UnclippedMatrix:
    """Only the coefficients that are non-zero or about to be must have positive curvature."""

    def compute_unclipped() -> tuple[Array, Array]:
        unclipped = compute_hessian(None, floor=None)
        breakpoints = build_breakpoints(problem, iterate.theta, jnp.diagonal(hessian))
        is_active = breakpoints.compute_violations(iterate.theta, iterate.gradient) >= 0
        active_mask = jnp.where(is_active, problem.constants.free_mask, 0)
        factorization = factorize_hessian(unclipped, active_mask, 0.0, get_min_damping(hessian))
        return unclipped, factorization.is_positive_definite

    return _select_matrix(problem, iterate, hessian, compute_unclipped)


def _select_matrix(
    problem: Problem,
    iterate: Iterate,
    clipped: Array,
    compute_unclipped: Callable[[], tuple[Array, Array]],
) -> UnclippedMatrix:
    if problem.family.is_convex:
        return UnclippedMatrix(clipped)
    is_near = iterate.max_relative_change < _MAX_UNCLIPPED_CHANGE
    matrix, is_exact = lax.cond(is_near, compute_unclipped, lambda: (clipped, jnp.zeros((), bool)))
    return UnclippedMatrix(jnp.where(is_exact, matrix, clipped), is_exact, is_near & ~is_exact)
