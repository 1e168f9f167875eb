"""Fits against the extended-precision solver. `tests/differential.py` runs thousands more."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import minimize

import jaxlr
from tests.differential import Case, check_case, generate_case
from tests.penalized_reference import Regression, compute_optimal_means

pytestmark = pytest.mark.full_optimization


@pytest.mark.default_stride(5)
@pytest.mark.parametrize(
    ("family", "penalty", "entry_point"),
    [
        ("binomial", "none", "fit"),
        ("binomial", "l1", "fit_path"),
        ("binomial", "l1", "fit_batches"),
        ("binomial", "l2", "fit sparse"),
        ("multinomial", "l1", "fit"),
        ("gaussian", "l1 and l2", "solve"),
    ],
)
def test_converged_fits_are_within_1e_6(family, penalty, entry_point):
    for seed in range(25):
        case = generate_case(seed, 250, family, penalty, entry_point)
        status, error = check_case(case)
        if status == "CONVERGED":
            assert error < 1e-6, seed
        else:
            assert status == "STALLED", seed
            assert case.column_kind in ("timestamps", "nearly dependent", "light outlier"), seed


def make_timestamp_problem(seed, mean_duration, units_per_second):
    """Return Unix start and end times over a year, with labels that depend on the duration."""
    rng = np.random.default_rng(seed)
    start = np.round((1.7e9 + rng.uniform(0, 3e7, 250)) * units_per_second)
    duration = np.round(rng.exponential(mean_duration, 250))
    y = (rng.logistic(size=250) < 2 * (duration / duration.mean() - 1)).astype(int)
    X = np.column_stack([start, start + duration, rng.standard_normal((250, 2))])
    return Regression("binomial", X, y, l1=1.0, weights=np.ones(250))


@pytest.mark.default_stride(6)
@pytest.mark.parametrize("entry_point", ["fit", "fit_path", "fit_batches"])
@pytest.mark.parametrize(("mean_duration", "units_per_second"), [(5, 1), (2000, 1000)])
def test_lasso_on_start_and_end_times_converges(entry_point, mean_duration, units_per_second):
    for seed in range(4):
        problem = make_timestamp_problem(seed, mean_duration, units_per_second)
        status, error = check_case(Case(problem, entry_point, "timestamps"))
        assert status == "CONVERGED"
        assert error < 1e-6


def test_lasso_beyond_float64_precision_is_stalled():
    problem = make_timestamp_problem(1, mean_duration=20, units_per_second=1000)
    assert check_case(Case(problem, "fit", "timestamps"))[0] == "STALLED"


@pytest.mark.parametrize("seed", [4007, 8957])
def test_row_of_tiny_weight_beside_nearly_dependent_columns_is_not_wrong(seed):
    status, error = check_case(generate_case(seed, 250, "binomial", "none", "fit"))
    assert status == "STALLED" or error < 1e-6


def assert_reaches_optimum(problem, X=None):
    model = jaxlr.fit(problem.X if X is None else X, problem.y, l2=problem.l2)
    expected = compute_optimal_means(problem, model.theta)
    assert np.abs(problem.compute_means(model.theta) - expected).max() < 1e-6


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("seed", [24, 32])
def test_multinomial_ridge_converges_on_heavy_tailed_columns(seed):
    rng = np.random.default_rng(seed)
    X = np.exp(rng.uniform(1, 5, 20) * rng.normal(size=(400, 20)))
    y = (np.tanh(X) @ rng.normal(size=(20, 8)) + rng.gumbel(size=(400, 8))).argmax(1)
    assert_reaches_optimum(Regression("multinomial", X, y, l2=1e-3))


@pytest.mark.extended
def test_weak_ridge_on_wide_unscaled_data_takes_over_100_steps():
    rng = np.random.default_rng(0)
    X = rng.standard_cauchy((300, 600)) * 10.0 ** rng.uniform(-2, 6, 600)
    assert_reaches_optimum(Regression("binomial", X, rng.integers(2, size=300), l2=1.0))


def make_sparse_timestamp_problem(column_count):
    rng = np.random.default_rng(3)
    X = rng.standard_normal((300, column_count)) * (rng.random((300, column_count)) < 0.01)
    X[:, 0] = np.round((1.7e9 + rng.uniform(0, 3e7, 300)) * 1000)
    X[:, 1] = X[:, 0] + np.round(1000 * (3 + (signal := rng.standard_normal(300))))
    return Regression("binomial", X, (rng.logistic(size=300) < signal).astype(int), l2=1.0)


@pytest.mark.extended
def test_conjugate_gradients_do_not_claim_an_ill_conditioned_optimum():
    problem = make_sparse_timestamp_problem(4200)
    with pytest.warns(jaxlr.ConvergenceWarning, match="STALLED"):
        jaxlr.fit(scipy.sparse.csr_array(problem.X), problem.y, l2=1)


@pytest.mark.extended
def test_solve_by_conjugate_gradients_reports_singular():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((9000, 2100), density=0.02, rng=rng, format="csc")
    y = rng.uniform(0.2, 0.8, 9000)
    X = X[:, np.where(np.arange(2100) == 5, 3, np.arange(2100))]
    with jax.enable_x64(True):
        statuses = [jaxlr.solve(X, y, l2=l2 * (np.arange(2100) == 5)).status for l2 in (0.0, 1.0)]
    assert statuses == [jaxlr.Status.SINGULAR, jaxlr.Status.CONVERGED]


def compute_firth_cost(theta, X, y):
    design = np.column_stack([np.ones(len(X)), X])
    z = design @ theta
    curvature = np.exp(-np.logaddexp(0, z) - np.logaddexp(0, -z))
    log_determinant = np.linalg.slogdet(design.T * curvature @ design)[1]
    return np.sum(np.logaddexp(0, z) - y * z) - log_determinant / 2


@pytest.mark.parametrize(
    ("seed", "row_count"), [(149, 60), (50, 20), (98, 20), (435, 20), *((s, 60) for s in range(9))]
)
def test_firth_is_no_worse_than_the_minimum_from_the_ordinary_fit(seed, row_count):
    rng = np.random.default_rng(seed)
    X = np.exp((1 if row_count == 60 else 1.5) * rng.normal(size=(row_count, 3)))
    z = 2 * (X[:, 0] - X[:, 1]) if row_count == 60 else np.log(X[:, 0])
    y = rng.logistic(size=row_count) < z
    cost = compute_firth_cost(jaxlr.fit(X, y, firth=True).theta, X, y)
    with np.errstate(all="ignore"):
        start = jaxlr.fit(X, y).theta
        assert cost <= minimize(compute_firth_cost, start, (X, y), "BFGS").fun + 1e-9
