"""`bounds`, against the KKT conditions of a hand-derived gradient, and against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from scipy.special import expit, softmax

import jaxlr
from tests import analytic_reference
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data()
FRAME = pd.DataFrame(X, columns=list("abcd"))


def assert_optimal(theta, X, y, bounds, l2=0.0, l1=0.0, weights=1.0, tolerance=1e-7):
    """Check feasibility, and the KKT conditions in units of each column's norm."""
    theta, X = np.asarray(theta, float), sp.csr_array(X)
    lower, upper = (
        (-np.inf if bounds[0] is None else bounds[0]),
        (np.inf if bounds[1] is None else bounds[1]),
    )
    coef = theta[..., 1:]
    assert np.all((lower <= coef) & (coef <= upper))
    z = X @ coef.T + theta[..., 0]
    residuals = expit(z) - y if z.ndim == 1 else softmax(z, 1) - np.eye(len(theta))[y]
    residuals = residuals.T * weights
    gradient = residuals @ X + l2 * coef
    increase = np.where(coef < upper, gradient + np.where(coef < 0, -l1, l1), 0)
    decrease = np.where(coef > lower, np.where(coef > 0, -l1, l1) - gradient, 0)
    scale = np.sqrt(len(y) * (X * X).sum(axis=0)) + 1e-300
    assert np.all(np.minimum(increase, decrease) > -tolerance * scale)
    assert np.abs(residuals.mean(axis=-1)).max() < tolerance


def draw_bounds(rng, scales):
    """Mix absent, sign, box and equality constraints, some of which exclude 0."""
    limits = np.sort(rng.normal(0, 0.7, (2, len(scales))), axis=0)
    limits = np.where(rng.random(limits.shape) < 0.3, [[-np.inf], [np.inf]], limits)
    lower, upper = np.sort(np.where(rng.random(limits.shape) < 0.3, 0, limits), axis=0)
    return lower / scales, upper / scales


@pytest.mark.filterwarnings("ignore::jaxlr.AliasingWarning")
@pytest.mark.parametrize("class_count", [2, 3])
@given(st.integers(0, 2**32), st.sampled_from([0, 0.5]), st.sampled_from([0, 4]), st.booleans())
def test_random_bounds_satisfy_kkt_conditions(class_count, seed, l2, l1, has_duplicate):
    rng = np.random.default_rng(seed)
    values, scales = (
        rng.standard_normal((300, 5)) @ rng.normal(0, 0.5, (5, 5)),
        10 ** rng.uniform(-3, 3, 5),
    )
    labels = np.argmax(
        values @ rng.normal(0, 0.5, (5, class_count)) + rng.gumbel(size=(300, class_count)), 1
    )
    values[:, 4] = values[:, 3] if has_duplicate else values[:, 4]
    lower, upper = draw_bounds(rng, scales)
    lower[3] = lower[3] if np.isfinite(lower[3]) else min(0, upper[3])  # No column is aliased.
    values = (values + 2) * scales
    model = jaxlr.fit(values, labels, l2=l2 * scales**2, l1=l1 * scales, bounds=(lower, upper))
    assert_optimal(model.theta, values, labels, (lower, upper), l2 * scales**2, l1 * scales)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("shape", "density", "l1"),
    [((60_000, 30), 1, 0), ((3000, 40), 1, 5), ((100, 900), 1, 2), ((3000, 5000), 0.01, 0)],
)
def test_every_solver_satisfies_kkt_conditions(shape, density, l1):
    rng = np.random.default_rng(0)
    values = sp.random_array(shape, density=density, rng=rng, data_sampler=rng.standard_normal)
    values = values.toarray() if density == 1 else values.tocsr()
    labels = (rng.logistic(size=shape[0]) < values @ rng.normal(0, 0.4, shape[1])).astype(float)
    lower = np.where(np.arange(shape[1]) == 7, 0.1, 0)
    model = jaxlr.fit(values, labels, l2=0.5, l1=l1, bounds=(lower, 0.3))
    assert_optimal(model.theta, values, labels, (lower, 0.3), 0.5, l1, tolerance=1e-6)


@pytest.mark.extended
def test_gaussian_fit_matches_bounded_least_squares():
    response, lower = X @ [1, -2, 0.5, 3] + y, np.array([1.5, 0, 0, 0])
    expected = lsq_linear(X, response, (lower, np.full(4, 2)), "bvls", tol=1e-14).x
    model = jaxlr.fit(X, response, family="gaussian", intercept=False, bounds=(lower, 2))
    assert_allclose(model.coef, expected, atol=1e-10)


def test_bound_removes_separation_only_in_its_own_direction():
    values = np.c_[X[:, :3], (y == 1) & (np.arange(len(y)) < 40)]
    for bounds in [(None, {3: 2.5}), (-3, 3)]:
        assert jaxlr.fit(values, y, bounds=bounds).coef[3] == (2.5 if bounds[0] is None else 3)
    with pytest.raises(jaxlr.SeparationError) as error:
        jaxlr.fit(values, y, bounds=({3: 0}, None))
    assert error.value.columns == [3]


def test_distant_bounds_neither_cause_a_warning_nor_hide_separation():
    is_separated = (y == 1) & (np.arange(len(y)) < 40)
    values, kept = np.c_[X[:, :3], is_separated], ~is_separated
    model = jaxlr.fit(values, y, bounds=(-1e6, 1e6))
    assert_allclose(
        model.theta[:4], analytic_reference.compute_optimum(X[kept, :3], y[kept]), atol=1e-6
    )
    probabilities = jaxlr.fit(X, X[:, 0] > 0, bounds=(-1e6, 1e6)).predict_proba(X)[:, 1]
    assert_allclose(probabilities, X[:, 0] > 0, atol=1e-6)
    with pytest.raises(jaxlr.SeparationError):
        jaxlr.fit(values, y, bounds=({3: 100}, None))


def test_dependent_bounded_columns_are_reported():
    with pytest.warns(jaxlr.AliasingWarning, match="column 3: each is a linear combination"):
        jaxlr.fit(np.c_[X[:, :3], X[:, 0] + 1e-14 * X[:, 3]], y, bounds=({0: 0}, None))
    for difference in (1e-5, 1e-6):
        values = np.c_[X[:, :3], X[:, 0] + difference * X[:, 3]].astype(np.float32)
        assert jaxlr.solve(values, y, bounds=(-1e9, 1e9)).status == jaxlr.Status.SINGULAR


@pytest.mark.extended
def test_multinomial_solve_without_a_penalty_is_optimal(x64):
    labels = y.astype(int) + (X[:, 0] > X[:, 1]) * (np.arange(len(y)) % 2)
    solution = jaxlr.solve(X, labels, family="multinomial", class_count=3, bounds=(-0.2, 0.3))
    assert solution.converged
    assert_optimal(solution.theta, X, labels, (-0.2, 0.3))


def test_separating_combination_with_a_blocked_sign_has_an_optimum():
    labels = (X[:, 0] > X[:, 1]).astype(float)
    assert_optimal(jaxlr.fit(X, labels, bounds=(0, None)).theta, X, labels, (0, None))
    with pytest.raises(jaxlr.SeparationError):
        jaxlr.fit(X, labels, bounds=({0: 0}, {1: 0}))


@pytest.mark.extended
def test_solve_differentiates_through_active_bounds(x64):
    upper = analytic_reference.compute_optimum(X, y, 1.0)[1:] + np.array([-0.3, 1, 1, -0.2])

    @jax.jit
    def solve(values):
        solution = jaxlr.solve(X, y, l2=values[4], bounds=(None, values[:4]), tol=1e-10)
        return jnp.append(solution.theta, solution.cost)

    values = np.append(upper, 1.0)
    assert_optimal(solve(values)[:-1], X, y, (None, upper), 1.0)
    expected = [(solve(values + step) - solve(values - step)) / 2e-5 for step in 1e-5 * np.eye(5)]
    assert_allclose(jax.jacrev(solve)(values).T, expected, atol=1e-7)
    assert np.isnan(solve(np.append([np.nan, 1, 1, 1], 1.0))[-1])


@pytest.mark.extended
def test_float32_solve_reports_status_under_vmap():
    def solve(lower):
        return jaxlr.solve(X.astype("f4"), y, bounds=(lower, 0.5))

    solutions = jax.vmap(solve)(jnp.array([0, 0.25, 1]))
    assert_array_equal(solutions.status, [jaxlr.Status.CONVERGED] * 2 + [jaxlr.Status.NONFINITE])
    assert_optimal(solutions.theta[1], X, y, (0.25, 0.5), tolerance=1e-4)


def test_path_starts_at_the_largest_feasible_gradient():
    gradients = X.T @ (y - y.mean())
    signs = np.where(np.abs(gradients) == np.abs(gradients).max(), -1, 1) * np.sign(gradients)
    bounds = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    path = jaxlr.fit_path(X, y, alphas=4, bounds=bounds)
    assert_allclose(path.alphas[0], np.sort(np.abs(gradients))[-2], rtol=1e-6)
    for alpha, model in zip(path.alphas, path.models, strict=True):
        assert_optimal(model.theta, X, y, bounds, l1=alpha)
    with pytest.raises(ValueError, match="bounds excludes 0 for column 'b'"):
        jaxlr.fit_path(FRAME, y, bounds=({"b": 0.1}, None))


def test_formula_and_estimators_apply_bounds_by_name():
    bounds, arrays = (
        ({"a": 0.7}, {"c": -0.9}),
        ([0.7, *[-np.inf] * 3], [np.inf, np.inf, -0.9, np.inf]),
    )
    weights = 1.0 + np.arange(len(y)) % 2
    model = jaxlr.fit_formula("y ~ .", FRAME.assign(y=y), l2=1, bounds=bounds, weights=weights)
    assert_optimal(model.theta, X, y, arrays, 1.0, weights=weights)
    for estimator in (jaxlr.LogisticRegression(), jaxlr.LogisticRegressionCV(alphas=[1], cv=2)):
        estimator.set_params(bounds=bounds).fit(FRAME, y, weights)
        theta = np.append(estimator.intercept_, estimator.coef_)
        assert_optimal(theta, X, y, arrays, 1.0, weights=weights)


def test_bounded_model_has_no_inference_unless_all_limits_are_infinite():
    with pytest.raises(ValueError, match="Fit without l2, l1 and bounds"):
        jaxlr.fit(X, y, bounds=(0, None)).inference()
    assert jaxlr.fit(X, y, bounds=(None, np.inf)).inference().stderr.shape == (5,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": 0}, r"tuple \(lower, upper\)"),
        ({"bounds": [(0, 1), (0, 1)]}, r"tuple \(lower, upper\)"),
        ({"bounds": (1, {"b": 0})}, r"bounds is \(1, 0\) for column 'b'"),
        ({"bounds": (np.inf, None)}, "no coefficient satisfies"),
        ({"bounds": ([0, None, 0, 0], 1)}, r"bounds\[0\] has a missing value"),
        ({"bounds": (0, [1, 1])}, r"bounds\[1\] has shape \(2,\)"),
        ({"bounds": ({"e": 0}, None)}, "key 'e'"),
        ({"bounds": (0, 1), "firth": True}, "or with bounds"),
        ({"bounds": (0, 1), "method": "lbfgs"}, "so does bounds"),
        ({"bounds": (0, 1), "distributed": True}, "does not support bounds"),
    ],
)
def test_invalid_bounds_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxlr.fit(FRAME, y, **options)
