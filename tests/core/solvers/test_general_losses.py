"""The solvers on losses that are negative, unbounded, not convex, or not finite everywhere."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr import Status
from tests.analytic_reference import add_intercept_column
from tests.family_reference import Regression

pytestmark = pytest.mark.usefixtures("x64")

COEF = np.array([0.5, -0.3, 0.2, 0.0])
ZEROS = np.zeros(5)  # An `init` that shares one program with the other starts.
CAUCHY = jaxlr.Family(loss=lambda z, y: jnp.log1p((z - y) ** 2), mean=lambda z: z)


def draw_features(row_count=300):
    rng = np.random.default_rng(0)
    return rng, rng.standard_normal((row_count, 4))


def assert_matches_reference(solution, family, X, y):
    assert solution.status == Status.CONVERGED
    assert solution.steps < 30
    assert Regression(family, X, y).compute_error(np.asarray(solution.theta)) < 1e-6


@pytest.mark.parametrize(("log_mean", "unit"), [(20.7, 1), (0, 1e-6)])
@pytest.mark.parametrize("start", [0, 1, -100, 800, 1e300, np.nan])
def test_poisson_of_extreme_scale_converges_from_any_start(log_mean, unit, start):
    rng, X = draw_features()
    y = unit * rng.poisson(np.exp(log_mean + X @ COEF)).astype(float)
    solution = jaxlr.solve(X, y, family="poisson", init=np.array([start, 0, 0, 0, start], float))
    assert_matches_reference(solution, "poisson", X, y)


def test_start_at_an_optimum_with_negative_cost_is_kept():
    rng, X = draw_features()
    y = rng.poisson(np.exp(5 + X @ COEF)).astype(float)
    family = jaxlr.Family(loss=lambda z, y: jnp.exp(z) - y * z, mean=jnp.exp)
    optimum = jaxlr.solve(X, y, family=family, init=ZEROS)
    assert optimum.cost < 0 < optimum.steps - 2
    assert jaxlr.solve(X, y, family=family, init=np.asarray(optimum.theta)).steps == 1


@pytest.mark.parametrize("name", ["X", "y"])
def test_nan_in_data_is_nonfinite_after_a_warm_start(name):
    rng, X = draw_features()
    data = {"X": X, "y": rng.poisson(np.exp(X @ COEF)).astype(float)}
    data[name][7] = np.nan
    assert jaxlr.solve(**data, family="poisson", init=ZEROS + 1).status == Status.NONFINITE


def test_crossed_thresholds_restart_from_zero():
    rng, X = draw_features()
    y = np.digitize(X @ COEF + rng.logistic(size=300), [-1, 0, 1])
    solution = jaxlr.solve(X, y, family="ordinal", init=np.array([1.0, 0, -1, 0, 0, 0, 0]))
    assert_matches_reference(solution, "ordinal", X, y)


def test_start_is_kept_if_loss_is_not_finite_at_zero():
    # Gamma regression with the inverse link, whose score equations are A' (y - 1 / z) = 0.
    family = jaxlr.Family(loss=lambda z, y: y * z - jnp.log(z), mean=lambda z: 1 / z)
    rng, X = draw_features()
    y = rng.exponential(1 / (5 + X @ COEF))
    solution = jaxlr.solve(X, y, family=family, init=np.array([1e3, 0, 0, 0, 0]))
    assert solution.converged
    A = add_intercept_column(X)
    assert_allclose((y - 1 / (A @ np.asarray(solution.theta))) @ A, 0, atol=1e-10)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("l1", [0.0, 0.3])
@pytest.mark.parametrize(("center", "scale"), [(0, 1), (100, 1), (0, 10), (5, 100)])
def test_cauchy_loss_reaches_a_local_minimum(center, scale, l1):
    rng, X = draw_features()
    y = center + X @ COEF + scale * rng.standard_cauchy(300)
    solution = jaxlr.solve(X, y, family=CAUCHY, l1=l1)
    assert solution.converged
    theta, A = np.asarray(solution.theta), add_intercept_column(X)
    residuals, is_active = A @ theta - y, theta != 0
    gradient = (2 * residuals / (1 + residuals**2)) @ A + l1 * np.sign(np.append(0, theta[1:]))
    A = A[:, is_active]
    hessian = A.T * (2 * (1 - residuals**2) / (1 + residuals**2) ** 2) @ A
    assert np.linalg.eigvalsh(hessian)[0] > 0
    assert np.abs(A @ np.linalg.solve(hessian, gradient[is_active])).max() < 1e-9
    assert np.all(np.abs(gradient[~is_active]) <= l1)


def test_cauchy_loss_at_a_local_maximum_is_not_converged():
    _, X = draw_features()
    X[1::2] = X[::2]
    y = np.tile([3.0, -3.0], 150)  # By symmetry, the gradient is 0 at theta = 0.
    solution = jaxlr.solve(X, y, family=CAUCHY, l1=0.0)
    assert not solution.converged or solution.cost < np.log(10) - 1e-3


@pytest.mark.extended
@pytest.mark.parametrize("outlier", [30, 1e6])
def test_poisson_outlier_outside_the_subsample_matches_reference(outlier):
    rng, X = draw_features(50_000)
    y = rng.poisson(np.exp(X @ COEF)).astype(float)
    X[7, 0] = outlier
    assert_matches_reference(jaxlr.solve(X, y, family="poisson"), "poisson", X, y)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("rare_class", [0, 1, 2])
def test_ordinal_class_of_3_rows_in_50_000_matches_reference(rare_class):
    rng, X = draw_features(50_000)
    y = np.digitize(X @ COEF + rng.logistic(size=50_000), [-1, 1])
    y[y >= rare_class] += 1
    y[rng.choice(50_000, 3)] = rare_class
    assert_matches_reference(jaxlr.solve(X, y, family="ordinal"), "ordinal", X, y)
