"""Ridge fits on wide data, in the row space of X."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlr
from jaxlr.host.fitting import row_space_projection
from tests import analytic_reference
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.host.fitting.loss_gradients import compute_loss_gradients


@pytest.fixture
def column_counts(monkeypatch):
    """The column count of each X that the solver fits."""
    counts, fit_path = [], row_space_projection.fit_warm_started_path

    def record_column_count(dataset, spec, aliased, options, penalty_multipliers, progress):
        if len(penalty_multipliers):
            counts.append(dataset.X.column_count)
        return fit_path(dataset, spec, aliased, options, penalty_multipliers, progress)

    monkeypatch.setattr(row_space_projection, "fit_warm_started_path", record_column_count)
    return counts


@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([np.float32, np.float64]))
def test_wide_ridge_matches_reference(seed, intercept, has_duplicates, dtype):
    rng = np.random.default_rng(seed)
    X, y = make_well_conditioned_data(seed, 40, 150)
    X = (X * 10 ** rng.uniform(-1, 0.5, 150) + intercept * 30).astype(dtype)
    X[:5] = X[5:10] if has_duplicates else X[:5]
    options = {"l2": rng.uniform(0.5, 5, 150), "weights": np.arange(40) % 3, "intercept": intercept}
    offset = rng.standard_normal(40) / 2
    model = jaxlr.fit(X, y, offset=offset, **options)
    center = intercept * 30
    theta = analytic_reference.compute_optimum(
        X.astype(float) - center, y, offset=offset, **options
    )
    assert_allclose(model.coef, theta[-150:], atol=1e-7)
    expected = (X.astype(float) - center) @ theta[-150:] + intercept * theta[0]
    assert_allclose(model.decision_function(X, offset=0), expected, atol=1e-6)


def test_path_and_warm_start_are_projected_and_match_reference(column_counts):
    X, y = make_well_conditioned_data(0, 40, 150)
    path = jaxlr.fit_path(X, y, alphas=[10, 1, 0.1], l1_ratio=0)
    for alpha, model in zip(path.alphas, path, strict=True):
        assert_allclose(model.theta, analytic_reference.compute_optimum(X, y, alpha), atol=1e-7)
    warm_model = jaxlr.fit(X, y, l2=0.1, init=model.theta)
    assert warm_model.cost_history[0] == pytest.approx(model.cost, rel=1e-9)
    assert max(column_counts) < 60


def test_multinomial_fit_is_projected_and_optimal(column_counts):
    X, y = make_multiclass_data(0, 40, 150)
    assert analytic_reference.compute_kkt_residual(jaxlr.fit(X, y, l2=0.5).theta, X, y, 0.5) < 1e-8
    assert max(column_counts) < 60


def test_ordinal_fit_and_warm_start_are_projected_and_optimal(column_counts):
    X, y = make_multiclass_data(0, 40, 150)
    X, offset = X + 5, np.linspace(-1, 1, 40)
    model = jaxlr.fit(X, y, family="ordinal", l2=0.5, offset=offset)
    intercept_gradient, coef_gradient = compute_loss_gradients(model, X, y, offset)
    assert_allclose(intercept_gradient, 0, atol=1e-7)
    assert_allclose(coef_gradient, -0.5 * model.coef, atol=1e-6)
    warm_model = jaxlr.fit(X, y, family="ordinal", l2=0.5, offset=offset, init=model.theta)
    assert warm_model.cost_history[0] == pytest.approx(model.cost, rel=1e-9)
    assert max(column_counts) < 60


@pytest.mark.parametrize("init", [None, np.zeros(151)])
def test_one_large_scale_column_is_projected_and_matches_reference(column_counts, init):
    X, y = make_well_conditioned_data(0, 40, 150)
    scales = np.append(np.ones(149), 1e12)
    model = jaxlr.fit(X * scales, y, l2=1, init=init)
    expected = expit(
        analytic_reference.add_intercept_column(X)
        @ analytic_reference.compute_optimum(X, y, 1 / scales**2)
    )
    assert_allclose(model.predict_proba(X * scales)[:, 1], expected, atol=1e-6)
    assert max(column_counts) < 60


def test_nan_raises_with_its_row_and_column():
    X, y = make_well_conditioned_data(0, 40, 150)
    X[3, 140] = np.nan
    with pytest.raises(ValueError, match="row 3, column 140"):
        jaxlr.fit(X, y, l2=1)


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("column_count", [110, 2100])  # 110 is too few for the projection.
def test_dominant_low_rank_component_matches_reference(seed, column_count):
    rng = np.random.default_rng(seed)
    X = 1e5 * rng.normal(size=(40, 10)) @ rng.normal(size=(10, column_count))
    X, y = X + 1e-3 * rng.normal(size=X.shape), np.arange(40) % 2
    # U with penalties l2 / singular_values ** 2 is the same problem, and is well conditioned.
    U, singular_values, _ = np.linalg.svd(X, full_matrices=False)
    expected = expit(
        analytic_reference.add_intercept_column(U)
        @ analytic_reference.compute_optimum(U, y, 0.01 / singular_values**2)
    )
    assert_allclose(jaxlr.fit(X, y, l2=0.01).predict_proba(X)[:, 1], expected, atol=1e-6, rtol=0)
