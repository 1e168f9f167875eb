"""`newton`: Newton's method on `jax.hessian`, for any smooth function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxlr.core.arrays import convert_to_common_float, dot, get_epsilon
from jaxlr.core.linalg.cholesky import (
    HessianFactorization,
    apply_inverse_hessian,
    compute_newton_direction,
    factorize_hessian,
)
from jaxlr.core.solution import Solution, Status
from jaxlr.core.solvers import newton_loop
from jaxlr.core.solvers.implicit_differentiation import (
    InverseHessianMap,
    attach_implicit_derivatives,
)
from jaxlr.core.solvers.line_search import Iterate, StepObjective
from jaxlr.core.solvers.solver_state import (
    SearchDirection,
    SolverState,
    StoppingCriteria,
    init_solver_state,
)

# The step of a function with an infimum but no minimum is long, but short relative to theta.
_MIN_RECESSION_CHANGE = 1e-2
_MAX_RECESSION_STEP_RATIO = 0.2
_HESSIAN_ERROR_ULPS = 20
_DAMPING_FACTOR, _MAX_DAMPING = 10, 1e4


def newton(
    fun: Callable[..., Any],
    theta0: Any,
    *args: Any,
    has_aux: bool = False,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 100,
) -> Solution:
    """Minimize `fun(theta, *args)` by damped Newton steps on `jax.grad` and `jax.hessian`.

    Args:
        fun: A twice differentiable function that returns a scalar. It need not be convex.
        theta0: The starting array, or any pytree of arrays. The result has its structure and
            shapes, and the widest dtype of its leaves, at least float32. A list or tuple that
            holds only Python numbers is read as one array.
        args: Pytrees of arrays for `fun`.
        has_aux: Whether `fun` returns a pair (cost, aux). `Solution.aux` is aux at the optimum.
        tol: The estimated error in theta, relative to 1 + |theta|, at which to stop.
        max_steps: The maximum number of steps.

    The solution can be differentiated with respect to `args` and to values that `fun` closes
    over. Its `coef` is `theta`, and its `intercept` is 0.
    """
    leaves, structure = jax.tree.flatten(theta0, is_leaf=_is_number_sequence)
    if not leaves:
        raise ValueError(f"theta0={theta0!r} holds no arrays, so there is nothing to optimize.")
    leaves = convert_to_common_float(tuple(leaves), ())
    tol = get_epsilon(leaves[0]) ** 0.5 if tol is None else tol
    return _newton(fun, has_aux, jax.tree.unflatten(structure, leaves), args, tol, max_steps)


def _is_number_sequence(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return False
    return all(_is_python_number(item) or _is_number_sequence(item) for item in node)


def _is_python_number(item: Any) -> bool:
    """Under jit, a Python number becomes a weakly typed scalar."""
    is_traced_scalar = isinstance(item, jax.core.Tracer) and jax.typeof(item).shape == ()
    return isinstance(item, int | float) or (is_traced_scalar and jax.typeof(item).weak_type)


@partial(jax.jit, static_argnames=("fun", "has_aux"))
def _newton(
    fun: Callable[..., Any],
    has_aux: bool,
    theta0: Any,
    args: tuple[Any, ...],
    tol: Array,
    max_steps: Array,
) -> Solution:
    start, unflatten = ravel_pytree(theta0)

    def evaluate_fun(theta: Array) -> tuple[Array, Any]:
        result = fun(unflatten(theta), *args)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if is_pair != has_aux:
            raise ValueError(
                f"has_aux={has_aux}, but fun returned {jax.tree.structure(result)}. Return the "
                "cost alone, or a pair (cost, aux) with has_aux=True."
            )
        value, aux = result if has_aux else (result, None)
        if jnp.shape(value) != ():
            raise ValueError(
                f"fun must return a scalar, but returned shape {jnp.shape(value)}. Sum or average "
                "it."
            )
        return jnp.asarray(value, theta.dtype), aux

    def compute_cost(theta: Array) -> Array:
        return evaluate_fun(theta)[0]

    # Values that `fun` closes over are inputs too, and the solver must see none of their tangents.
    start = lax.stop_gradient(start)
    converted, closed_over = jax.closure_convert(compute_cost, start)
    closed_over = lax.stop_gradient(closed_over)

    def compute_detached_cost(theta: Array) -> Array:
        return converted(theta, *closed_over)

    def invert_hessian(theta: Array) -> InverseHessianMap:
        factorization = _factorize_with_damping(jax.hessian(compute_detached_cost)(theta))
        return partial(apply_inverse_hessian, factorization.inverse_factor)

    tol = lax.stop_gradient(jnp.asarray(tol, start.dtype))
    state = _minimize(compute_detached_cost, start, tol, max_steps)
    theta, value = attach_implicit_derivatives(compute_cost, state, invert_hessian)
    aux = evaluate_fun(theta)[1] if has_aux else None
    optimum, zero = unflatten(theta), jnp.zeros((), theta.dtype)
    converged = state.status == int(Status.CONVERGED)
    return Solution(optimum, optimum, zero, value, state.steps, state.status, converged, aux)


def _minimize(
    compute_cost: Callable[[Array], Array], start: Array, tol: Array, max_steps: Array
) -> SolverState:
    eps = get_epsilon(start)
    max_steps, recession_tolerance = (
        jnp.asarray(max_steps, jnp.int32),
        jnp.asarray(eps, start.dtype),
    )
    criteria = StoppingCriteria(tol, max_steps, recession_tolerance)
    cost_scale = jnp.minimum(jnp.abs(compute_cost(start)), 1)

    def evaluate(theta: Array, step: Array) -> Iterate:
        cost, gradient = jax.value_and_grad(compute_cost)(theta + step)
        derivative = dot(gradient, step)
        change = jnp.max(jnp.abs(step) / (1 + jnp.abs(theta)))
        # A long outward step with a vanishing decrease: the cost has an infimum, but no minimum.
        is_recession = (derivative < 0) & (-derivative < recession_tolerance * cost_scale)
        is_recession &= (change > _MIN_RECESSION_CHANGE) & (dot(theta, step) > 0)
        is_recession &= jnp.linalg.norm(step) < _MAX_RECESSION_STEP_RATIO * jnp.linalg.norm(theta)
        # The step of a parameter in tiny units is negligible in theta, but not in the cost.
        change = jnp.fmax(change, jnp.sqrt(jnp.abs(derivative) / (cost_scale + jnp.abs(cost))))
        return Iterate(theta + step, cost, gradient, change, is_recession)

    def compute_direction(_: SolverState, iterate: Iterate) -> tuple[SearchDirection, None]:
        factorization = _factorize_with_damping(jax.hessian(compute_cost)(iterate.theta))
        vector = compute_newton_direction(factorization.inverse_factor, iterate.gradient)
        decrement = jnp.abs(dot(iterate.gradient, vector))
        is_stationary = decrement <= eps * (cost_scale + jnp.abs(iterate.cost))
        is_exact = factorization.is_positive_definite
        # Any other stationary point is a saddle, or a minimum that is not unique.
        return SearchDirection(vector, is_exact, is_exact, is_stationary & ~is_exact), None

    objective = StepObjective(evaluate)
    take_step = partial(newton_loop.take_newton_step, objective, compute_direction, criteria)
    return newton_loop.run_loop(take_step, init_solver_state(start, None)).state


def _factorize_with_damping(hessian: Array) -> HessianFactorization:
    """Increase the diagonal until Cholesky succeeds. `is_positive_definite` refers to `hessian`."""
    relative_error = _HESSIAN_ERROR_ULPS * get_epsilon(hessian)
    factorize = partial(factorize_hessian, hessian, jnp.ones_like(hessian[0]), relative_error)
    undamped = factorize()

    def should_continue(carry: tuple[Array, HessianFactorization]) -> Array:
        damping, factorization = carry
        return ~factorization.is_positive_definite & (damping < _MAX_DAMPING)

    def increase_damping(
        carry: tuple[Array, HessianFactorization],
    ) -> tuple[Array, HessianFactorization]:
        damping, _ = carry
        return _DAMPING_FACTOR * damping, factorize(damping)

    initial_damping = jnp.asarray(3 * relative_error**0.5, hessian.dtype)
    _, damped = lax.while_loop(should_continue, increase_damping, (initial_damping, undamped))
    return damped._replace(is_positive_definite=undamped.is_positive_definite)
