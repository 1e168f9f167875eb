"""`fit` and `Model` for the multinomial family."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxlr
from tests.analytic_reference import compute_kkt_residual
from tests.data import make_multiclass_data

X, y = make_multiclass_data()


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.1, 30.0]), st.booleans())
def test_weights_and_offset_give_centered_optimum(seed, l2, intercept):
    rng = np.random.default_rng(seed)
    X, y = make_multiclass_data(seed)
    options = {"weights": rng.integers(0, 4, 300), "offset": rng.standard_normal((300, 3))}
    model = jaxlr.fit(X, y, l2=l2, intercept=intercept, **options)
    assert compute_kkt_residual(model.theta, X, y, l2, intercept=intercept, **options) < 1e-8
    assert_allclose(model.theta.sum(axis=0), 0, atol=1e-12)


def test_categorical_labels_keep_category_order_in_predictions():
    class_names = np.array(["b", "c", "a"])
    model = jaxlr.fit(X, pd.Categorical(class_names[y], class_names))
    assert (model.family, model.classes.tolist()) == ("multinomial", ["b", "c", "a"])
    assert compute_kkt_residual(model.theta, X, y) < 1e-9
    expected = softmax(X @ model.coef.T + model.intercept, axis=1)
    assert_allclose(model.predict_proba(X), expected, rtol=1e-12)
    assert_array_equal(model.predict(X), class_names[expected.argmax(axis=1)])
    assert jaxlr.fit(X, y, init=model.theta + 5).steps <= 2
    with pytest.raises(ValueError, match="threshold"):
        model.predict(X, 0.3)


def test_scaled_and_shifted_columns_leave_probabilities_unchanged():
    rescaled = X * [1e-8, 1e9, 1, 1] + [0, 0, 1e7, 0]
    expected = jaxlr.fit(X, y).predict_proba(X)
    assert_allclose(jaxlr.fit(rescaled, y).predict_proba(rescaled), expected, atol=1e-6)


def test_proportions_are_fitted_and_must_sum_to_one():
    proportions = np.random.default_rng(0).dirichlet([1, 2, 3], 300)
    model = jaxlr.fit(X, pd.DataFrame(proportions, columns=list("xyz")), family="multinomial")
    assert model.classes.tolist() == list("xyz")
    assert compute_kkt_residual(model.theta, X, proportions) < 1e-9
    with pytest.raises(ValueError, match="sum to 1"):
        jaxlr.fit(X, 2 * proportions, family="multinomial")


def test_class_with_zero_total_weight_is_dropped():
    model = jaxlr.fit(X, y, weights=y != 1)
    assert model.classes.tolist() == [0, 2]
    assert compute_kkt_residual(model.theta, X[y != 1], y[y != 1] / 2) < 1e-9


def test_aliased_column_has_zero_coef_in_every_class():
    with pytest.warns(jaxlr.AliasingWarning):
        model = jaxlr.fit(np.column_stack([X[:, :3], X[:, 0] - X[:, 1]]), y)
    assert model.aliased == [3]
    assert not model.coef[:, 3].any()
    assert compute_kkt_residual(model.theta[:, :4], X[:, :3], y) < 1e-9


@given(st.integers(0, 10**6), st.integers(0, 2))
def test_level_with_absent_class_raises_separation_error(seed, absent_class):
    X, y = make_multiclass_data(seed)
    X[:, 2] = (np.arange(300) < 60) & (y != absent_class)
    with pytest.raises(jaxlr.SeparationError, match=r"Quasi.* ruled out") as error_info:
        jaxlr.fit(X, y)
    assert error_info.value.columns == [2]
    assert_array_equal(error_info.value.rows, np.flatnonzero(X[:, 2]))


def test_completely_separated_classes_raise_separation_error():
    with pytest.raises(jaxlr.SeparationError, match="Complete") as error_info:
        jaxlr.fit(X, np.digitize(X[:, 1], [-0.5, 0.5]))
    assert 1 in error_info.value.columns


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(("row_count", "column_count"), [(30_000, 8), (60, 1200)])
def test_tall_or_wide_matrix_satisfies_kkt_conditions(row_count, column_count):
    X, y = make_multiclass_data(1, row_count, column_count, 4)
    assert compute_kkt_residual(jaxlr.fit(X, y, l2=0.5).theta, X, y, 0.5) < 1e-7


def test_overflowing_score_raises_error_with_row_index():
    model = jaxlr.fit(*make_multiclass_data())
    with pytest.raises(ValueError, match="row 1's score overflows"):
        model.predict_proba([[0, 0, 0, 0], 1.7e308 * np.sign(model.coef[0])])


def test_too_many_coefficients_are_refused_before_the_fit():
    X = sp.eye_array(2000, 2**20, format="csr")
    with pytest.raises(MemoryError, match="1048576 columns for each of 100 classes"):
        jaxlr.fit(X, np.arange(2000) % 100, l2=1)
