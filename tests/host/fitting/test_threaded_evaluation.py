"""Passes over X that threads evaluate for the compiled loop."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.core.solvers import solver_selection
from jaxlr.host.fitting import threaded_evaluation
from tests import analytic_reference
from tests.data import make_well_conditioned_data


def fit_in_partitions(partition_count, X, y, **options):
    """Return the model, and the number of passes that the threads evaluated."""
    calls, evaluate = [], threaded_evaluation.evaluate_in_threads
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(solver_selection, "_choose_partition_count", lambda *_: partition_count)
        patch.setattr(
            threaded_evaluation,
            "evaluate_in_threads",
            lambda *args: calls.append(1) or evaluate(*args),
        )
        return jaxlr.fit(X, y, **options), len(calls)


@pytest.mark.extended
@settings(max_examples=8)
@given(st.integers(2, 40), st.integers(42_300, 63_000), st.sampled_from([0, 3, 30]))
def test_any_partition_count_reaches_the_optimum(partition_count, row_count, start):
    X, y = make_well_conditioned_data(partition_count, row_count, 7)
    init = np.full(8, start) if start else None  # A poor start makes the loop shorten its steps.
    model, pass_count = fit_in_partitions(partition_count, X, y, l2=300.0, init=init)
    theta = analytic_reference.compute_optimum(X, y, 300.0)
    assert pass_count >= model.steps
    assert_allclose(model.theta, theta, atol=1e-6)
    cost = analytic_reference.compute_cost(
        theta, analytic_reference.add_intercept_column(X), y, 300.0, np.ones(row_count)
    )
    assert model.cost == pytest.approx(cost, rel=1e-10)


@pytest.mark.extended
def test_sparse_matrix_with_empty_rows_matches_reference():
    X, y = make_well_conditioned_data(0, 20_000, 7)
    X[X < 1] = 0
    weights = np.arange(len(y)) % 3
    model, pass_count = fit_in_partitions(3, sp.csr_array(X), y, weights=weights)
    theta, A = (
        analytic_reference.compute_optimum(X, y, weights=weights),
        analytic_reference.add_intercept_column(X),
    )
    assert pass_count > 0
    assert_allclose(model.theta, theta, atol=1e-6)
    information = (A.T * weights / (2 + 2 * np.cosh(A @ theta))) @ A
    assert_allclose(model.inference(cov="model").cov, np.linalg.inv(information), rtol=1e-5)


def test_separation_and_nan_are_detected_in_any_partition():
    X, y = make_well_conditioned_data(0, 50_001, 7)
    X[:, 6] = (np.arange(50_001) > 49_900) & (y == 1)
    with pytest.raises(jaxlr.SeparationError, match="column 6"):
        fit_in_partitions(5, X, y)
    X[50_000, 2] = np.nan
    with pytest.raises(ValueError, match="row 50000, column 2"):
        fit_in_partitions(5, X, y, l2=1)
    X[:, 2] = np.nan  # The standardization, and so the start, is then NaN.
    with pytest.raises(ValueError, match="row 0, column 2"):
        fit_in_partitions(5, X, y, l2=1, init=np.ones(8))
