"""Separation in the binomial family."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxlr
from jaxlr import AliasingWarning, SeparationError
from tests import extended_precision_reference, ill_conditioned_problems
from tests.data import make_well_conditioned_data

pytestmark = pytest.mark.full_optimization


def catch_separation_error(X, y, **options):
    with pytest.raises(SeparationError) as caught:
        jaxlr.fit(X, y, **options)
    return caught.value


@pytest.mark.default_stride(8)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("method", ["auto", "newton", "lbfgs"])
def test_complete_and_quasi_separation_raise_with_columns_and_rows(seed, method):
    case = ill_conditioned_problems.make_complete_separation_case(seed)
    error = catch_separation_error(case.X, case.y, method=method)
    assert (error.columns, len(error.rows)) == ([0, 1, 2], 200)
    case = ill_conditioned_problems.make_quasi_separation_case(seed)
    error = catch_separation_error(case.X, case.y, method=method)
    assert error.columns == [3]
    assert_array_equal(error.rows, np.flatnonzero(case.X[:, 3]))


def test_pickled_error_names_column_row_count_and_remedy():
    case = ill_conditioned_problems.make_quasi_separation_case(0)
    error = catch_separation_error(pd.DataFrame(case.X, columns=["a", "b", "c", "rare"]), case.y)
    error = pickle.loads(pickle.dumps(error))
    assert error.columns == ["rare"]
    for phrase in ("Quasi-complete", "column 'rare'", "8 of 1000 rows", "l2 > 0"):
        assert phrase in str(error)


@pytest.mark.parametrize("row_count", [300, 60_000])
def test_column_that_encodes_y_is_the_only_one_reported(row_count):
    X, y = make_well_conditioned_data(0, row_count, 8)
    X[:, 5] = 1e6 + 3 * y + np.random.default_rng(0).random(row_count)
    assert catch_separation_error(X, y).columns == [5]


@pytest.mark.parametrize("row_count", [300, 60_000])
def test_reference_level_without_events_reports_all_indicator_columns(row_count):
    X, y = make_well_conditioned_data(0, row_count, 8)
    level = np.maximum(np.arange(row_count) % 4, np.arange(row_count) > 20)
    X[:, :3], y[level == 0] = np.eye(4)[level, 1:], 0
    error = catch_separation_error(X, y)
    assert error.columns == [0, 1, 2]
    assert_array_equal(error.rows, np.flatnonzero(level == 0))


def test_separating_column_raises_only_if_unpenalized():
    case = ill_conditioned_problems.make_quasi_separation_case(0)
    assert catch_separation_error(case.X, case.y, l2=[1, 1, 1, 0]).columns == [3]
    assert jaxlr.fit(case.X, case.y, l2=[0, 0, 0, 1]).converged


def test_proportion_prevents_separation_unless_its_weight_is_zero():
    case = ill_conditioned_problems.make_quasi_separation_case(0)
    row, y = np.argmax(case.X[:, 3]), case.y.copy()
    y[row] = 0.5
    assert jaxlr.fit(case.X, y).converged
    assert len(catch_separation_error(case.X, y, weights=np.arange(1000) != row).rows) == 7


@pytest.mark.parametrize("options", [{"init": [0, 0, 0, 0, -900]}, {"tol": 0.1}, {"max_steps": 2}])
def test_separated_data_raise_for_any_solver_option(options):
    case = ill_conditioned_problems.make_quasi_separation_case(0)
    assert catch_separation_error(case.X, case.y, **options).columns == [3]


def test_unpenalized_wide_matrix_separates_all_rows():
    case = ill_conditioned_problems.make_wide_ridge_case(0)
    assert len(catch_separation_error(case.X, case.y).rows) == 60


@pytest.mark.extended
@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_small_integer_tables_match_reference(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, rng.integers(2, 4), (12, 3)).astype(float)
    case = ill_conditioned_problems.Case(
        X=X, y=np.append([0.0, 1.0], rng.random(10) < X[2:, 0] / 3 + 0.2), description=""
    )
    if extended_precision_reference.is_separated(case):
        catch_separation_error(X, case.y)
        return
    with warnings.catch_warnings(action="ignore", category=AliasingWarning):
        model = jaxlr.fit(X, case.y)
    assert bool(model.aliased) == extended_precision_reference.is_aliased(case)
    assert_allclose(
        model.predict_proba(X)[:, 1],
        extended_precision_reference.compute_optimal_probabilities(case),
        atol=1e-6,
    )


def test_level_saturated_by_offset_is_reported():
    X, y = make_well_conditioned_data()
    events = np.flatnonzero(y)
    X[:, 2], X[:, 3] = np.arange(300) == events[0], np.arange(300) == events[1]
    error = catch_separation_error(X, y, offset=900 * X[:, 3])
    assert error.columns == [2, 3]
    assert_array_equal(error.rows, events[:2])


def test_small_scale_level_saturated_by_offset_is_reported():
    X, y = make_well_conditioned_data(0, 5000)
    events = np.flatnonzero(y)
    X[:, 2], X[:, 3] = np.arange(5000) == events[7], 1e-12 * (np.arange(5000) == events[900])
    assert catch_separation_error(X, y, offset=900.0 * (X[:, 3] > 0)).columns == [2, 3]
