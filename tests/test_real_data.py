"""Fits of published data sets against recomputed values and scikit-learn."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import jaxlr
from benchmarks.workloads import load_flights_data
from tests.data import get_theta

pytestmark = pytest.mark.full_optimization


@pytest.mark.parametrize(("run_index", "norm"), [(0, 7172.69462), (1, 4.24000928), (2, 0.93841846)])
def test_exercise_5_logistic_fit_matches_reference(shared_data, run_index, norm):
    X = jaxlr.polynomial_features(np.loadtxt(shared_data / "ex5/ex5Logx.dat", delimiter=","), 6)
    y = np.loadtxt(shared_data / "ex5/ex5Logy.dat")
    reference = json.loads((shared_data / "ex5/expected.json").read_text())
    expected = reference["logistic"]["recomputed"][run_index]
    model = jaxlr.fit(X, y, l2=expected["lambda"])
    assert np.linalg.norm(get_theta(model)) == pytest.approx(norm, rel=1e-6)
    assert_allclose(get_theta(model), expected["theta"], rtol=1e-6)
    assert_allclose(model.cost_history[:4], expected["cost_by_step"][:4], rtol=1e-9)
    assert np.sum(model.predict(X) == y) == expected["n_correct"]


@pytest.mark.parametrize(("l2", "norm"), [(0, 8.1686803), (1, 0.80976562), (10, 0.59306886)])
def test_exercise_5_gaussian_fit_matches_reference_norm(shared_data, l2, norm):
    X = jaxlr.polynomial_features(np.loadtxt(shared_data / "ex5/ex5Linx.dat", ndmin=2), 5)
    model = jaxlr.fit(X, np.loadtxt(shared_data / "ex5/ex5Liny.dat"), family="gaussian", l2=l2)
    assert np.linalg.norm(get_theta(model)) == pytest.approx(norm, rel=1e-6)


def test_exercise_4_fit_matches_reference(shared_data):
    X, y = (np.loadtxt(shared_data / "ex4" / name) for name in ("ex4x.dat", "ex4y.dat"))
    model = jaxlr.fit(X, y)
    assert_allclose(get_theta(model), [-16.37874341, 0.14834077, 0.15890845], rtol=1e-6)
    assert model.predict_proba([[20, 80]])[0, 0] == pytest.approx(0.668022, abs=1e-6)


def assert_matches_scikit_learn(X, y):
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    model = jaxlr.fit(X, y, l2=1)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6, rtol=0)


def test_unscaled_breast_cancer_data_match_scikit_learn_and_are_separated():
    X, y = load_breast_cancer(return_X_y=True)
    assert_matches_scikit_learn(X, y)
    with pytest.raises(jaxlr.SeparationError, match="Complete"):  # Known to be linearly separable.
        jaxlr.fit(X, y)


@pytest.mark.extended
def test_flights_data_match_scikit_learn_and_report_single_class_levels():
    X, y = load_flights_data()
    assert_matches_scikit_learn(X, y)
    with pytest.raises(jaxlr.SeparationError) as error_info:
        jaxlr.fit(X, y)
    row_counts, event_counts = X.sum(axis=0), y @ X
    single_class_columns = np.flatnonzero((event_counts == 0) | (event_counts == row_counts))
    assert error_info.value.columns == single_class_columns.tolist()
    assert len(error_info.value.rows) == row_counts[single_class_columns].sum()
