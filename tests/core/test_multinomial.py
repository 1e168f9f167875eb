"""Autodiff against the hand-derived derivatives of the multinomial family."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.core import hessians
from jaxlr.core.families.multinomial import Multinomial
from jaxlr.core.matrices.dense import DenseMatrix
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.problem import build_problem
from tests import analytic_reference
from tests.core.test_derivatives import assert_relatively_close
from tests.data import make_multiclass_data

pytestmark = pytest.mark.usefixtures("x64")

X, LABELS = make_multiclass_data(row_count=40, column_count=3, class_count=4)
DESIGN, Y, WEIGHTS = (
    analytic_reference.add_intercept_column(X),
    np.eye(4)[LABELS],
    np.linspace(0.5, 3, 40),
)
THETAS = {"zero": np.zeros((4, 4)), "random": np.random.default_rng(0).standard_normal((4, 4))}
THETAS |= {f"a margin of {z}": np.outer([0, z, 0, 0], [1.0, 0, 0, 0]) for z in (40, 600)}


@jax.jit
def compute_derivatives(theta, l2):
    def compute_cost(theta):
        return jaxlr.cost(theta, X, Y, family="multinomial", l2=l2, weights=WEIGHTS)

    matrix = DenseMatrix(jnp.array(X))
    data = DeviceDataset(matrix, jnp.array(Y), jnp.array(WEIGHTS), None, jnp.array(len(X)))
    free_mask = jnp.ones(4, bool)
    problem = build_problem(
        data, Multinomial(4, True), jnp.full(3, l2), None, free_mask, standardize=False
    )
    blockwise_hessian = hessians.compute_hessian(problem, theta.ravel())
    return (
        jax.grad(compute_cost)(theta),
        jax.hessian(compute_cost)(theta).reshape(16, 16),
        blockwise_hessian,
    )


@pytest.mark.parametrize("l2", [0.0, 0.7])
@pytest.mark.parametrize("theta", THETAS.values(), ids=THETAS)
def test_derivatives_match_reference(theta, l2):
    gradient, *matrices = compute_derivatives(theta, l2)
    assert_relatively_close(
        gradient, analytic_reference.compute_softmax_gradient(theta, DESIGN, Y, l2, WEIGHTS)
    )
    for hessian in matrices:
        assert_relatively_close(
            hessian, analytic_reference.compute_softmax_hessian(theta, DESIGN, Y, l2, WEIGHTS)
        )


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(("family", "l1"), [("multinomial", 0.0), ("binomial", 5.0)])
def test_derivative_of_optimum_matches_finite_differences(family, l1):
    y = Y if family == "multinomial" else Y[:, 0]

    def compute_optimum(t):
        options = {"l2": 1 + t, "weights": WEIGHTS + t * X[:, 0], "l1": l1 * (1 + t) if l1 else 0.0}
        return jaxlr.solve(X * (1 + t), y, family=family, tol=1e-12, **options).theta

    compute_with_tangent = jax.jit(lambda t: jax.jvp(compute_optimum, (t,), (1.0,)))
    theta, tangent = compute_with_tangent(0.0)
    assert (
        analytic_reference.compute_kkt_residual(np.asarray(theta), X, y, 1.0, l1, WEIGHTS) < 1e-12
    )
    assert_allclose(
        tangent, (compute_with_tangent(1e-5)[0] - compute_with_tangent(-1e-5)[0]) / 2e-5, atol=1e-8
    )
    assert (np.any(theta == 0), np.all(tangent[theta == 0] == 0)) == (l1 > 0, True)


def test_class_indices_without_class_count_raise():
    with pytest.raises(ValueError, match="one-hot"):
        jaxlr.solve(X, LABELS, family="multinomial")
