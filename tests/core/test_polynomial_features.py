import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import PolynomialFeatures

import jaxlr


def test_terms_are_ordered_by_degree():
    assert_array_equal(jaxlr.polynomial_features([[2, 3]], 3), [[2, 3, 4, 6, 9, 8, 12, 18, 27]])


def test_numpy_input_keeps_float64_and_matches_scikit_learn():
    X = np.random.default_rng(0).standard_normal((7, 3))
    expected = PolynomialFeatures(4, include_bias=False).fit_transform(X)
    assert_allclose(jaxlr.polynomial_features(X, 4), expected, rtol=1e-14)


def test_integers_do_not_overflow():
    features = jaxlr.polynomial_features(jax.numpy.array([[2020]]), 6)
    assert_allclose(features[0, -1], 2020.0**6, rtol=1e-6)


def test_gradient_at_zero_is_exact():
    compute_gradient = jax.jit(jax.grad(lambda X: jaxlr.polynomial_features(X, 3).sum()))
    assert_array_equal(compute_gradient(np.zeros((1, 2))), [[1, 1]])


@pytest.mark.parametrize(
    ("X", "degree", "message"),
    [
        ([1.0], 2, "X must"),
        ([[1.0]], 0, "degree"),
        ([[1.0]], 2.5, "degree"),
        (np.ones((2, 500)), 9, "limit"),
    ],
)
def test_invalid_arguments_raise(X, degree, message):
    with pytest.raises(ValueError, match=message):
        jaxlr.polynomial_features(X, degree)


def test_masked_values_become_nan():
    features = jaxlr.polynomial_features(np.ma.masked_equal([[1], [-999], [3]], -999), 2)
    assert_array_equal(features, [[1, 1], [np.nan, np.nan], [3, 9]])
