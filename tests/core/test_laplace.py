"""`solve_laplace` against closed forms and analytic Hessians."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from scipy.stats import multivariate_normal

import jaxlr
from tests import analytic_reference
from tests.data import make_multiclass_data

pytestmark = pytest.mark.usefixtures("x64")

X, LABELS = make_multiclass_data(row_count=40, column_count=3, class_count=4)
X = X * [1, 30, 0.1] + [0, 100, 0]
L2, WEIGHTS = np.array([0.5, 2.0, 0.01]), np.linspace(0.5, 3, 40)


def test_gaussian_evidence_equals_marginal_likelihood():
    result = jaxlr.solve_laplace(X, LABELS, family="gaussian", l2=L2, intercept=False)
    marginal = multivariate_normal(np.zeros(40), np.eye(40) + X / L2 @ X.T)
    assert_allclose(result.log_evidence, marginal.logpdf(LABELS), rtol=1e-10)
    assert_allclose(result.covariance, np.linalg.inv(X.T @ X + np.diag(L2)), rtol=1e-9)


def compute_multinomial_laplace(l2):
    """Return the log evidence and the covariance of the centered parameters, in NumPy."""
    theta = jaxlr.fit(X, LABELS, l2=l2, weights=WEIGHTS, tol=1e-12).theta
    design, one_hot = analytic_reference.add_intercept_column(X), np.eye(4)[LABELS]
    hessian = analytic_reference.compute_softmax_hessian(theta, design, one_hot, l2, WEIGHTS)
    hessian *= WEIGHTS.sum()
    # A common shift of the intercepts has zero curvature. Set it to 1, and integrate it out.
    null_vector = np.kron(np.ones(4) / 2, np.eye(4)[0])
    hessian += np.outer(null_vector, null_vector)
    log_likelihood = WEIGHTS @ log_softmax(design @ theta.T, axis=1)[np.arange(40), LABELS]
    log_prior = np.sum(np.log(l2 / (2 * np.pi)) - l2 * theta[:, 1:] ** 2) / 2
    log_volume = (15 * np.log(2 * np.pi) - np.linalg.slogdet(hessian)[1]) / 2
    centering = np.kron(np.eye(4) - 1 / 4, np.eye(4))
    return log_likelihood + log_prior + log_volume, centering @ np.linalg.inv(hessian) @ centering


@pytest.mark.extended
def test_multinomial_evidence_covariance_and_gradient_match_reference():
    def compute_evidence(l2, max_steps):
        options = {"family": "multinomial", "class_count": 4, "weights": WEIGHTS, "tol": 1e-12}
        result = jaxlr.solve_laplace(X, LABELS, l2=l2, max_steps=max_steps, **options)
        return result.log_evidence, result.covariance

    compute_with_gradient = jax.jit(jax.value_and_grad(compute_evidence, has_aux=True))
    (evidence, covariance), gradient = compute_with_gradient(L2, 100)
    expected_evidence, expected_covariance = compute_multinomial_laplace(L2)
    assert_allclose(evidence, expected_evidence, rtol=1e-10)
    assert_allclose(covariance.reshape(16, 16), expected_covariance, rtol=1e-7, atol=1e-10)
    upper, lower = (compute_multinomial_laplace(L2 * (1 + h))[0] for h in (1e-4, -1e-4))
    assert_allclose(gradient @ L2, (upper - lower) / 2e-4, rtol=1e-6)
    assert np.isnan(compute_with_gradient(L2, 1)[0][0])


def test_parameter_count_above_limit_raises_value_error():
    with pytest.raises(ValueError, match="4097 parameters"):
        jaxlr.solve_laplace(np.ones((2, 4096)), np.arange(2), l2=1)
