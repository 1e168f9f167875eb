"""Firth's method: its estimating equation, and inference from the penalized likelihood."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import chi2

import jaxlr
from tests import analytic_reference
from tests.data import make_well_conditioned_data

X, _ = make_well_conditioned_data(0, 30, 3)
y = (X[:, 0] > 0) * 1.0  # Separated.


def compute_modified_score(theta, X, y):
    """Firth's estimating equation, with the leverages h."""
    A = analytic_reference.add_intercept_column(X)
    p = expit(A @ theta)
    h = np.square(np.linalg.qr(A * np.sqrt(p * (1 - p))[:, None])[0]).sum(axis=1)
    return A.T @ (y - p + h * (0.5 - p))


def compute_penalized_deviance(theta):
    arguments = theta, analytic_reference.add_intercept_column(X), y, 0, np.ones(30)
    return (
        60 * analytic_reference.compute_cost(*arguments)
        - np.linalg.slogdet(30 * analytic_reference.compute_hessian(*arguments))[1]
    )


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_small_fit_solves_the_estimating_equation(seed, noise):
    X, z = make_well_conditioned_data(seed, 30, 3)
    y = (X[:, 0] + 3 * noise * (z - 0.5) > np.median(X[:, 0])) * 1.0
    X[:, 2] = np.arange(30) <= seed % 3  # A leverage of up to 1.
    assert_allclose(compute_modified_score(jaxlr.fit(X, y, firth=True).theta, X, y), 0, atol=1e-7)


@pytest.mark.extended
def test_large_fit_with_a_single_row_indicator_solves_the_estimating_equation():
    X, y = make_well_conditioned_data(1, 70_001, 12)
    X[:, 0] = np.arange(len(y)) == 7
    assert_allclose(compute_modified_score(jaxlr.fit(X, y, firth=True).theta, X, y), 0, atol=1e-5)


def test_profiles_and_tests_use_the_penalized_likelihood():
    model = jaxlr.fit(X, y, firth=True)
    inference, min_deviance = model.inference(), compute_penalized_deviance(model.theta)
    assert_allclose(60 * model.cost, min_deviance)

    def compute_deviance_increase(value):
        starts = np.random.default_rng(0).normal(0, 3, (8, 3))  # There are local minima.
        restricted_fits = [
            minimize(lambda others: compute_penalized_deviance(np.insert(others, 1, value)), start)
            for start in starts
        ]
        return min(result.fun for result in restricted_fits) - min_deviance

    bounds = inference.conf_int(method="profile")[1]
    assert_allclose([*map(compute_deviance_increase, bounds)], chi2.isf(0.05, 1), 1e-6)
    assert_allclose(inference.lr_test("x0").statistic, compute_deviance_increase(0), 1e-6)


@pytest.mark.extended
def test_solve_derivative_matches_finite_differences(x64):
    def compute_solution(t):
        solution = jaxlr.solve(X + t * X**2, y, weights=1 + t * X[:, 1], firth=True)
        return solution.theta, solution.cost

    compute_jvp = jax.jit(lambda t: jax.jvp(compute_solution, (t,), (1.0,)))
    (theta, cost), tangents = compute_jvp(0.0)
    assert_allclose(compute_modified_score(np.asarray(theta), X, y), 0, atol=1e-8)
    costs = [cost, jaxlr.cost(theta, X, y, firth=True)]
    assert_allclose(costs, compute_penalized_deviance(theta) / 60)
    upper_values, lower_values = compute_jvp(1e-5)[0], compute_jvp(-1e-5)[0]
    for tangent, upper, lower in zip(tangents, upper_values, lower_values, strict=True):
        assert_allclose(tangent, (upper - lower) / 2e-5, rtol=1e-5)


@pytest.mark.extended
def test_fit_many_matches_fit_and_reports_a_singular_design():
    designs = np.stack([X, X[:, [0, 1, 1]]])
    models = jaxlr.fit_many(designs, y, firth=True)
    expected = jaxlr.fit(X, y, firth=True).inference()
    assert models.status.tolist() == [jaxlr.Status.CONVERGED, jaxlr.Status.SINGULAR]
    assert_allclose(models.pvalues[0], expected.pvalues)


@pytest.mark.parametrize(
    "options", [{"l2": 1}, {"l1": 1}, {"family": "gaussian"}, {"method": "lbfgs"}], ids=str
)
@pytest.mark.parametrize(
    "entry_point",
    [jaxlr.fit, jaxlr.solve, lambda X, y, **options: jaxlr.fit_many(X[None], y, **options)],
)
def test_unsupported_combinations_raise(entry_point, options):
    with pytest.raises(ValueError, match="firth=True"):
        entry_point(X, y, firth=True, **options)


def test_profile_odds_ratio_has_the_penalized_likelihood_ratio_pvalue():
    def compute_deviance(exposed_logit, unexposed_logit):
        # In a 2 x 2 table, the Jeffreys prior adds 0.5 to each cell.
        logits = np.array([exposed_logit, -exposed_logit, unexposed_logit, -unexposed_logit])
        return -2 * np.array([6.5, 0.5, 45.5, 55.5]) @ np.log(expit(logits))

    null_logit = np.log(52 / 56)
    full_deviance = compute_deviance(np.log(6.5 / 0.5), np.log(45.5 / 55.5))
    expected = chi2.sf(compute_deviance(null_logit, null_logit) - full_deviance, 1)
    exposed = np.tile((np.arange(106) < 6)[:, None], 3)  # Three columns reuse a compiled program.
    with pytest.warns(jaxlr.AliasingWarning):
        model = jaxlr.fit(exposed, np.arange(106) < 51, firth=True)
    table = model.inference().odds_ratios(method="profile")
    assert_allclose(table.columns["p"][1:], [expected, np.nan, np.nan], rtol=1e-6)
