"""Baseline solvers in plain JAX: a Newton loop, and optax's L-BFGS."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

_STEP_TOLERANCE = 1e-6
_MAX_NEWTON_STEPS = 50


@jax.jit
def solve_newton(X: Array, y: Array, l2: float) -> Array:
    """Run undamped Newton steps from zero, with X' D X as one product."""
    design = jnp.pad(X, ((0, 0), (1, 0)), constant_values=1)
    penalty = jnp.full(design.shape[1], l2).at[0].set(0)

    def take_step(carry: tuple) -> tuple:
        count, theta, _ = carry
        probability = jax.nn.sigmoid(design @ theta)
        gradient = (probability - y) @ design + penalty * theta
        hessian = (design.T * (probability * (1 - probability))) @ design + jnp.diag(penalty)
        step = jax.scipy.linalg.solve(hessian, gradient, assume_a="pos")
        return count + 1, theta - step, jnp.abs(step).max()

    def is_running(carry: tuple) -> Array:
        return (carry[2] > _STEP_TOLERANCE) & (carry[0] < _MAX_NEWTON_STEPS)

    return lax.while_loop(is_running, take_step, (0, jnp.zeros_like(penalty), jnp.inf))[1]


solve_newton_batch = jax.jit(jax.vmap(solve_newton, (0, 0, None)))


@jax.jit
def predict_proba(X: Array, theta: Array) -> Array:
    z = X @ theta[1:] + theta[0]
    return jax.nn.sigmoid(jnp.stack([-z, z], axis=1))


@partial(jax.jit, static_argnames="family")
def compute_cost(theta: Array, X: Array, y: Array, l2: float, family: str) -> Array:
    z = X @ theta[..., 1:].T + theta[..., 0]
    if family == "binomial":
        losses = optax.sigmoid_binary_cross_entropy(z, y)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(z, y)
    return jnp.mean(losses) + l2 * jnp.sum(theta[..., 1:] ** 2) / (2 * len(y))


@partial(jax.jit, static_argnames=("family", "shape", "max_steps"))
def solve_lbfgs(
    X: Array, y: Array, l2: float, target: float, family: str, shape: tuple, max_steps: int
) -> Array:
    """Run L-BFGS in the dtype of X until the cost reaches `target`."""
    cost, optimizer = partial(compute_cost, X=X, y=y, l2=l2, family=family), optax.lbfgs()
    value_and_grad = optax.value_and_grad_from_state(cost)

    def take_step(carry: tuple) -> tuple:
        theta, state = carry
        value, grad = value_and_grad(theta, state=state)
        change, state = optimizer.update(grad, state, theta, value=value, grad=grad, value_fn=cost)
        return theta + change, state

    def is_running(carry: tuple) -> Array:
        count, value = (optax.tree.get(carry[1], name) for name in ("count", "value"))
        return (value > target) & (count < max_steps)

    theta = jnp.zeros(shape, X.dtype)
    return lax.while_loop(is_running, take_step, (theta, optimizer.init(theta)))[0]
