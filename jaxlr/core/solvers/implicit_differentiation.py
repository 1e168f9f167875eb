"""Derivatives of an optimum, from the implicit function theorem.

The gradient of the cost stays zero as the inputs change, so d theta = -H^-1 d gradient. The
solver's steps are never differentiated.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlr.core.solution import Status
from jaxlr.core.solvers.solver_state import SolverState, extract_solution

type InverseHessianMap = Callable[[Array], Array]  # From v to an approximation of H^-1 v.


def attach_implicit_derivatives(
    compute_cost: Callable[[Array], Array],
    state: SolverState,
    invert_hessian: Callable[[Array], InverseHessianMap],
) -> tuple[Array, Array]:
    """Return the state's theta and cost, with derivatives in what `compute_cost` closes over.

    `state` and `invert_hessian`, whose argument is theta, must carry no derivatives. Neither
    function runs unless a derivative is taken. Without convergence, the derivatives are NaN.
    """
    theta, cost = extract_solution(state), state.iterate.cost
    one_or_nan = jnp.where(state.status == int(Status.CONVERGED), jnp.ones_like(cost), jnp.nan)

    def compute_residuals(root: tuple[Array, Array]) -> tuple[Array, Array]:
        root_theta, root_cost = root
        value, gradient = jax.value_and_grad(compute_cost)(root_theta)
        return gradient, root_cost - value

    def solve_tangent(linearized: Callable, rhs: tuple[Array, Array]) -> tuple[Array, Array]:
        gradient_rhs, cost_rhs = rhs
        apply_inverse, zero = invert_hessian(theta), jnp.zeros_like(cost)

        def solve_with_refinement(matvec: Callable[[Array], Array], vector: Array) -> Array:
            estimate = apply_inverse(vector)
            return estimate + apply_inverse(vector - matvec(estimate))

        # Higher derivatives flow through the product with H, not through its factor.
        theta_tangent = lax.custom_linear_solve(
            lambda v: linearized((v, zero))[0], gradient_rhs, solve_with_refinement, symmetric=True
        )
        cost_tangent = cost_rhs - linearized((theta_tangent, zero))[1]
        return theta_tangent * one_or_nan, cost_tangent * one_or_nan

    return lax.custom_root(compute_residuals, (theta, cost), lambda _, root: root, solve_tangent)
