"""Fits in which only rows of negligible weight determine some combination of the coefficients.

With a canonical link and an indicator for each group, the residuals of each group sum to 0 at the
optimum, whatever the group's weight.
"""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

import jaxlr
from tests.data import make_well_conditioned_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxlr.ConvergenceWarning")


def make_grouped_data(row_count, light_stride=3):
    rng, indices = np.random.default_rng(3), np.arange(row_count)
    is_light = indices % light_stride == 0
    indicators = [~is_light & (indices % 2 == parity) for parity in (0, 1)]
    X = np.column_stack([rng.standard_normal((row_count, 2)), *indicators])
    return X, (rng.logistic(size=row_count) < X[:, 0] - 0.5).astype(float), is_light


def compute_group_residual(theta, X, y, mask):
    theta = np.asarray(theta, float)
    return abs(np.mean((expit(X @ theta[1:] + theta[0]) - y)[mask]))


def test_float32_solve_is_accurate_or_reported():
    X, y, is_light = make_grouped_data(300)
    for ratio in 10.0 ** np.arange(2, 11):
        weights = np.where(is_light, 1, ratio).astype(np.float32)
        solution = jaxlr.solve(X.astype(np.float32), y, weights=weights)
        assert solution.converged or ratio > 1e3
        assert (
            not solution.converged or compute_group_residual(solution.theta, X, y, is_light) < 1e-3
        )


def test_decaying_weights_converge_if_heavy_rows_determine_theta():
    X, y = make_well_conditioned_data()
    weights = np.exp(-np.linspace(0, 25, len(y)))
    assert jaxlr.solve(X.astype(np.float32), y, weights=weights.astype(np.float32)).converged
    assert jaxlr.fit(X, y, weights=weights).converged


@pytest.mark.extended
def test_fit_without_a_hessian_is_accurate_or_reported():
    X, y, is_light = make_grouped_data(12_000)
    X = sp.hstack([X, sp.random(len(y), 2100, density=0.01, rng=1)]).tocsr()
    for ratio in (1e6, 1e13):
        model = jaxlr.fit(X, y, weights=np.where(is_light, 1, ratio))
        assert model.converged or ratio > 1e9
        assert not model.converged or compute_group_residual(model.theta, X, y, is_light) < 1e-6
    assert jaxlr.fit(X, y, weights=np.exp(-np.linspace(0, 30, len(y))), l2=0.01).converged


@pytest.mark.extended
def test_streamed_light_rows_outside_the_sample_are_accurate_or_reported():
    X, y, is_light = make_grouped_data(600_000, light_stride=2999)
    for ratio in (1e3, 1e9, 1e10, 1e11, 1e12):
        columns = (X, y, np.where(is_light, 1, ratio))
        batches = list(zip(*(np.split(each, 6) for each in columns), strict=True))
        model = jaxlr.fit_batches(batches.copy)
        assert model.converged or ratio > 1e3
        assert not model.converged or compute_group_residual(model.theta, X, y, is_light) < 1e-6
