"""Autodiff against the hand-derived gradient and Hessian, and errors that the check detects."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.core import derivatives, hessians
from jaxlr.core.families.registry import BINOMIAL
from jaxlr.core.matrices.dense import DenseMatrix
from jaxlr.core.matrices.device_dataset import DeviceDataset
from jaxlr.core.platform_config import CPU_CONFIG, GPU_CONFIG
from jaxlr.core.problem import build_problem
from jaxlr.core.solvers.hessian_systems import build_hessian_system
from tests import analytic_reference

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.full_optimization]


def make_case(row_count=30, column_count=4, scale=1.0, l2=0.7, weighted=False, logit=None, seed=0):
    """Return (theta, design, y, l2, weights). With `logit`, every row's z is plus or minus that."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    theta = scale * rng.standard_normal(column_count + 1)
    y = rng.integers(0, 2, row_count).astype(float)
    if logit is not None:
        X[:, 0], theta = np.resize([1.0, -1.0], row_count), np.eye(column_count + 1)[1] * logit
    weights = rng.uniform(0.1, 5, row_count) if weighted else np.ones(row_count)
    return theta, analytic_reference.add_intercept_column(X), y, l2, weights


CASES = {
    "random": make_case(),
    "theta = 0": make_case(scale=0),
    "logits of 40": make_case(logit=40, l2=0.0),
    "logits of 600": make_case(logit=600, l2=0.0),
    "weights": make_case(weighted=True),
    "a penalty per column": make_case(l2=np.array([0, 1, 10, 0.1])),
    "one column": make_case(column_count=1),
    "rows = columns": make_case(row_count=5, column_count=5),
    "rows = columns + 1": make_case(row_count=5, column_count=4),
}
for_each_case = pytest.mark.parametrize("args", CASES.values(), ids=CASES)


def compute_cost(theta, design, y, l2, weights):
    return jaxlr.cost(theta, design[:, 1:], y, l2=l2, weights=weights)


compute_gradient, compute_hessian = jax.grad(compute_cost), jax.hessian(compute_cost)


def assert_relatively_close(actual, expected, tolerance=1e-12):
    """Compare relative to the largest expected entry, so that tiny derivatives are tested too."""
    assert np.shape(actual) == np.shape(expected), "shapes differ"
    error = np.max(np.abs(actual - expected))
    assert error <= tolerance * np.max(np.abs(expected)), "values differ"


def build_dense_problem(design, y, l2, weights, config=CPU_CONFIG):
    X = DenseMatrix(jnp.array(design[:, 1:]))
    data = DeviceDataset(X, jnp.array(y), jnp.array(weights), None, jnp.array(len(y)), None, config)
    l2, free_mask = jnp.zeros(X.column_count) + l2, jnp.ones(X.column_count + 1, bool)
    return build_problem(data, BINOMIAL, l2, None, free_mask, standardize=False)


def compute_central_differences(function, theta, step_size=1e-5):
    steps = step_size * np.eye(len(theta))
    return np.array([function(theta + s) - function(theta - s) for s in steps]) / (2 * step_size)


@for_each_case
def test_cost_matches_reference(args):
    assert_relatively_close(compute_cost(*args), analytic_reference.compute_cost(*args))


@for_each_case
@pytest.mark.parametrize(
    "reference", [analytic_reference.compute_gradient, analytic_reference.compute_gradient_by_loop]
)
def test_gradient_matches_reference(args, reference):
    assert_relatively_close(compute_gradient(*args), reference(*args))


@pytest.mark.default_stride(3)
@for_each_case
@pytest.mark.parametrize(
    "reference", [analytic_reference.compute_hessian, analytic_reference.compute_hessian_by_loop]
)
def test_hessian_matches_reference(args, reference):
    assert_relatively_close(compute_hessian(*args), reference(*args))


@pytest.mark.default_stride(3)
@for_each_case
@pytest.mark.parametrize(
    "config",
    [CPU_CONFIG, replace(CPU_CONFIG, block_bytes=130), GPU_CONFIG],
    ids=["one block", "many blocks", "gpu"],
)
def test_blockwise_derivatives_match_reference(args, config):
    theta, H = jnp.array(args[0]), analytic_reference.compute_hessian(*args)

    @jax.jit
    def compute_derivatives(problem):
        iterate = derivatives.evaluate_iterate(problem, 0.0, theta, 0 * theta)
        matrices = (
            hessians.compute_hessian(problem, theta),
            hessians.compute_autodiff_hessian(problem, theta),
        )
        vectors = (
            build_hessian_system(problem, theta).diagonal,
            derivatives.make_hessian_matvec(problem, theta)(theta + 1),
        )
        return iterate.cost, iterate.gradient, *matrices, *vectors

    expected = (
        analytic_reference.compute_cost(*args),
        analytic_reference.compute_gradient(*args),
        H,
        H,
        np.diag(H),
        H @ (args[0] + 1),
    )
    results = compute_derivatives(build_dense_problem(*args[1:], config))
    for actual_value, expected_value in zip(results, expected, strict=True):
        assert_relatively_close(actual_value, expected_value)


@for_each_case
def test_derivatives_match_finite_differences(args):
    theta, design, y, l2, weights = args
    gradient = compute_central_differences(
        lambda t: analytic_reference.compute_cost(t, *args[1:]), theta
    )
    assert_relatively_close(compute_gradient(*args), gradient, 1e-7)
    # At a large |z|, the change in a row's gradient is representable only if y matches its sign.
    y = (design @ theta > 0).astype(float)
    differences = compute_central_differences(
        lambda t: analytic_reference.compute_gradient(t, design, y, l2, weights), theta
    )
    assert_relatively_close(compute_hessian(*args), differences, 1e-7)


@pytest.mark.parametrize("z", [-600.0, -40.0, 0.0, 40.0, 600.0])
@pytest.mark.parametrize("y", [0.0, 0.25, 1.0])
def test_single_row_derivatives_match_reference_in_both_tails(z, y):
    args = np.array([0, z]), np.ones((1, 2)), np.array([y]), 0.0, np.ones(1)
    assert_relatively_close(compute_gradient(*args), analytic_reference.compute_gradient(*args))
    assert_relatively_close(compute_hessian(*args), analytic_reference.compute_hessian(*args))


@given(st.integers(0, 2**32), st.floats(0, 50), st.floats(0, 100))
def test_derivatives_match_reference_at_random_theta(seed, scale, l2):
    args = make_case(scale=scale, l2=l2, weighted=True, seed=seed)
    with jax.enable_x64(True):
        assert_relatively_close(compute_gradient(*args), analytic_reference.compute_gradient(*args))
        assert_relatively_close(
            compute_hessian(*args), analytic_reference.compute_hessian(*args), 1e-11
        )


def compute_scalar_hessian(theta, design, y, l2, weights):
    """Return an incorrect Hessian, with the inner product x'x in place of the outer product."""
    return analytic_reference.compute_hessian_by_loop(
        theta, design, y, l2, weights, product=np.inner
    )


@for_each_case
def test_broadcast_scalar_hessian_is_rejected_by_value(args):
    incorrect, actual = compute_scalar_hessian(*args), compute_hessian(*args)
    assert incorrect.shape == actual.shape  # The scalar has broadcast onto the penalty matrix.
    with pytest.raises(AssertionError, match="values differ"):
        assert_relatively_close(actual, incorrect)


def test_scalar_hessian_is_rejected_by_shape():
    args = make_case(l2=0.0)
    with pytest.raises(AssertionError, match="shapes differ"):
        assert_relatively_close(compute_hessian(*args), compute_scalar_hessian(*args)[0, 0])


def test_scalar_hessian_reproduces_the_suboptimal_costs_of_exercise_5(shared_data):
    X = jaxlr.polynomial_features(np.loadtxt(shared_data / "ex5/ex5Logx.dat", delimiter=","), 6)
    y = np.loadtxt(shared_data / "ex5/ex5Logy.dat")
    runs = json.loads((shared_data / "ex5/expected.json").read_text())["scalar_hessian_bug"]["runs"]
    design, weights = analytic_reference.add_intercept_column(X), np.ones(len(y))
    for run in runs:
        rest, theta = (design, y, float(run["lambda"]), weights), np.zeros(28)
        for expected in run["trace"][:2]:
            inverse = np.linalg.pinv(compute_scalar_hessian(theta, *rest), rtol=1e-13)
            theta = theta - inverse @ analytic_reference.compute_gradient(theta, *rest)
            assert_allclose(compute_cost(theta, *rest), expected["cost"], rtol=1e-6)
        assert compute_cost(theta, *rest) > jaxlr.fit(X, y, l2=run["lambda"]).cost + 0.4


def test_column_vector_y_is_rejected():
    theta, design, y, l2, weights = args = make_case()
    residuals = analytic_reference.compute_residual(design @ theta, y[:, None])
    assert residuals.shape == (len(y), len(y))
    penalty_gradient = analytic_reference.make_l2_matrix(design, l2) @ theta
    incorrect = (design.T @ residuals.mean(axis=0) + penalty_gradient) / len(y)
    with pytest.raises(AssertionError, match="values differ"):
        assert_relatively_close(compute_gradient(*args), incorrect)
    with pytest.raises(ValueError, match=r"y must have shape \(30,\).*\(30, 1\)"):
        compute_cost(theta, design, y[:, None], l2, weights)


@pytest.mark.parametrize(
    ("derivative", "reference"),
    [
        (jax.grad, analytic_reference.compute_gradient),
        (jax.hessian, analytic_reference.compute_hessian),
    ],
)
def test_loss_with_extra_factor_is_rejected(derivative, reference):
    def compute_halved_cost(theta, design, y, l2, weights):
        return compute_cost(theta, design, y, 2 * l2, weights) / 2  # The penalty is unchanged.

    args = make_case()
    with pytest.raises(AssertionError, match="values differ"):
        assert_relatively_close(derivative(compute_halved_cost)(*args), reference(*args))
