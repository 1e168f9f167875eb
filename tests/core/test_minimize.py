import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr import Status
from jaxlr.core.solvers.solver_state import init_solver_state, restart_solver
from tests import analytic_reference, ill_conditioned_problems
from tests.data import make_well_conditioned_data

pytestmark = pytest.mark.usefixtures("x64")


def compute_rosenbrock(t, a):
    return (a - t[0]) ** 2 + 100 * (t[1] - t[0] ** 2) ** 2


@pytest.mark.parametrize("start", [[-1.2, 1.0], [0.0, 5.0], [2.0, 4.0]])
def test_rosenbrock_function_converges(start):
    solution = jaxlr.newton(compute_rosenbrock, jnp.array(start), 2.0)
    assert solution.converged
    assert_allclose(solution.theta, [2, 4], rtol=1e-10)


def test_logistic_cost_matches_reference():
    X, y = make_well_conditioned_data()
    solution = jaxlr.newton(jaxlr.cost, np.zeros(5), X, y)
    assert solution.converged
    assert_allclose(solution.theta, analytic_reference.compute_optimum(X, y), atol=1e-12)


@pytest.mark.parametrize(
    ("fun", "start", "optimum"),
    [
        (lambda t: jnp.sqrt(1 + (t - 3) ** 2), 30.0, 3),  # Full steps diverge.
        (lambda t: t - jnp.log(t), 10.0, 1),  # The full step leaves the domain.
        (lambda t: jnp.cosh(1e12 * t - 5), 0.0, 5e-12),  # Every step is tiny.
        (lambda t: 1e-30 * jnp.cosh(t - 5), 0.0, 5),  # Every decrease is tiny.
        (lambda t: (t**2 - 1) ** 2, 0.01, 1),  # The curvature starts negative.
    ],
)
def test_ill_behaved_scalar_function_converges(fun, start, optimum):
    solution = jaxlr.newton(fun, start)
    assert solution.converged
    assert_allclose(solution.theta, optimum, rtol=1e-9)


def test_theta_keeps_its_shape_and_dtype():
    target = jnp.arange(6, dtype=jnp.float32).reshape(2, 3)
    solution = jaxlr.newton(
        lambda t, a: jnp.sum((t - a["target"]) ** 2), 0 * target, {"target": target}
    )
    assert solution.theta.dtype == jnp.float32
    assert_allclose(solution.theta, target, atol=1e-6)


def test_pytree_with_aux_is_differentiable():
    def compute_cost(parameters, scale):
        residuals = parameters["w"] - scale * jnp.arange(3.0), parameters["b"][0] - scale**2
        return jnp.sum(residuals[0] ** 2) + jnp.cosh(residuals[1]), parameters["w"].sum()

    def solve(scale):
        start = {"w": jnp.zeros(3), "b": (jnp.zeros(()), None)}
        solution = jaxlr.newton(compute_cost, start, scale, has_aux=True)
        return solution.theta, solution.aux

    (theta, aux), (theta_tangent, aux_tangent) = jax.jvp(solve, (2.0,), (1.0,))
    assert_allclose([*theta["w"], theta["b"][0], aux], [0, 2, 4, 4, 6], atol=1e-12)
    assert_allclose(
        [*theta_tangent["w"], theta_tangent["b"][0], aux_tangent], [0, 1, 2, 4, 3], atol=1e-9
    )
    with pytest.raises(ValueError, match="has_aux=False"):
        jaxlr.newton(compute_cost, theta, 2.0)


def test_each_failure_has_its_status():
    case = ill_conditioned_problems.make_complete_separation_case(0)
    assert jaxlr.newton(jaxlr.cost, np.zeros(4), case.X, case.y).status == Status.DIVERGING
    assert jaxlr.newton(lambda t: t[0] ** 2 - t[1] ** 2, jnp.zeros(2)).status == Status.SINGULAR
    assert jaxlr.newton(lambda t: (t.sum() - 1) ** 2, jnp.zeros(2)).status == Status.SINGULAR
    assert jaxlr.newton(jnp.log, -1.0).status == Status.NONFINITE
    assert (
        jaxlr.newton(compute_rosenbrock, jnp.zeros(2), 2.0, max_steps=2).status == Status.MAX_STEPS
    )


def test_fun_must_return_a_scalar():
    with pytest.raises(ValueError, match="must return a scalar"):
        jaxlr.newton(jnp.square, jnp.ones(2))


def test_restart_resets_stalled_step_count():
    stalled = init_solver_state(jnp.ones(2), None)._replace(stalled_step_count=jnp.int32(4))
    assert restart_solver(jnp.array(True), stalled).stalled_step_count == 0
