"""`solve` and its derivatives with the families that have their own parameters or functions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests.core.families.test_hessians import OFFSET, WEIGHTS, X, make_regression

ORDINAL = make_regression("ordinal", l2=2.0)
OPTIONS = {"family": "ordinal", "weights": WEIGHTS, "offset": OFFSET}


def test_ordinal_solution_has_thresholds_and_probabilities(x64):
    solution = jaxlr.solve(X, ORDINAL.y, l2=2.0, **OPTIONS)
    theta = np.asarray(solution.theta)
    assert ORDINAL.compute_error(theta) < 1e-9
    assert_allclose(np.append(solution.thresholds, solution.coef), theta, rtol=0)
    probabilities = jax.jit(lambda result: result.predict_proba(X, offset=OFFSET))(solution)
    assert_allclose(probabilities, ORDINAL.compute_means(theta), atol=1e-14)
    one_hot = jaxlr.solve(X, np.eye(5)[ORDINAL.y], l2=2.0, **OPTIONS)
    assert_allclose(one_hot.theta, theta, rtol=0)


@pytest.mark.extended
def test_ordinal_derivative_in_l2_follows_the_implicit_function_theorem(x64):
    def solve(l2):
        return jaxlr.solve(X, ORDINAL.y, l2=l2, **OPTIONS).theta

    theta, derivative = map(np.asarray, jax.jvp(solve, (2.0,), (1.0,)))
    factor = ORDINAL.differentiate(theta)[1].astype(float)
    expected = -np.linalg.solve(factor.T @ factor, ORDINAL.expand_penalty(1.0) * theta)
    assert_allclose(derivative, expected, rtol=1e-8)


@pytest.mark.parametrize("label", [1, 2.5, 5, -1, np.nan])
def test_ordinal_absent_class_or_invalid_index_is_nonfinite(x64, label):
    y = np.where(ORDINAL.y == 2, label, ORDINAL.y)
    solution = jaxlr.solve(X, y, class_count=5, l2=2.0, **OPTIONS)
    assert solution.status == jaxlr.Status.NONFINITE


def test_ordinal_arguments_that_define_no_model_are_refused():
    with pytest.raises(ValueError, match="5 distinct values from 1 to 5"):
        jaxlr.solve(X, ORDINAL.y + 1, family="ordinal")
    with pytest.raises(ValueError, match="class_count=None"):
        jax.jit(lambda y: jaxlr.solve(X, y, family="ordinal"))(ORDINAL.y)
    with pytest.raises(ValueError, match=r"intercept=False.*thresholds"):
        jaxlr.solve(X, ORDINAL.y, family="ordinal", intercept=False)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda z, y: np.exp(z) - y * z, "loss cannot be traced.*jax.numpy"),
        (lambda z, y: z if z > y else y, "loss cannot be traced.*jnp.where"),
        (lambda z, y: jnp.stack([z, y]), r"one real floating-point scalar.*\(2,\)"),
        ("poisson", "loss must be a function, but has type str"),
    ],
)
def test_invalid_custom_loss_is_named(loss, message):
    with pytest.raises(TypeError, match=message):
        jaxlr.cost(np.zeros(5), X, ORDINAL.y, family=jaxlr.Family(loss=loss, mean=jnp.exp))


@dataclass
class ScaledSquaredLoss:
    """Its optimum is least squares of `scale` * y. A dataclass is not hashable."""

    scale: object

    def __call__(self, z, y):
        return (z - self.scale * y) ** 2 / 2


LEAST_SQUARES_THETA = np.linalg.lstsq(np.c_[np.ones(len(X)), X], OFFSET)[0]


def test_each_fit_reads_the_current_values_of_a_custom_loss():
    loss = ScaledSquaredLoss(1.0)
    family = jaxlr.Family(loss=loss, mean=lambda z: z)
    first = jaxlr.fit(X, OFFSET, family=family)
    loss.scale = 3.0
    assert_allclose(jaxlr.fit(X, OFFSET, family=family).theta, 3 * LEAST_SQUARES_THETA, atol=1e-9)
    assert first.family is family
    assert_allclose(first.inference().estimate, LEAST_SQUARES_THETA, atol=1e-9)


@pytest.mark.extended
def test_reverse_mode_reaches_a_value_that_a_custom_loss_closes_over(x64):
    def solve(scale):
        family = jaxlr.Family(loss=ScaledSquaredLoss(scale), mean=lambda z: z)
        return jaxlr.solve(X, OFFSET, family=family).theta

    assert_allclose(jax.jit(jax.jacrev(solve))(2.0), LEAST_SQUARES_THETA, atol=1e-9)


@pytest.mark.parametrize("log_mean", [2, 28])
def test_poisson_statistics_keep_their_digits_at_large_counts(log_mean):
    y = np.random.default_rng(0).poisson(np.exp(log_mean), len(X))
    model = jaxlr.fit(X, y, family="poisson")
    inference = model.inference()

    def compute_loglik(means):
        terms = zip(y.tolist(), map(mpmath.mpf, means), strict=True)
        return sum(k * mpmath.log(m) - m - mpmath.loggamma(k + 1) for k, m in terms if m)

    with mpmath.workdps(40):
        saturated, loglik = compute_loglik(y.tolist()), compute_loglik(model.predict(X))
        null_loglik = compute_loglik([y.mean()] * len(y))
        expected = [loglik, 2 * (saturated - loglik), 2 * (saturated - null_loglik)]
    actual = [inference.loglik, inference.deviance, inference.null_deviance]
    assert_allclose(actual, np.array(expected, float), rtol=1e-8)


def test_solve_and_fit_read_a_captured_array_after_it_is_modified():
    y = np.sin(np.arange(len(X)))
    shifts = np.zeros(50)
    family = jaxlr.Family(loss=lambda z, y: (z - jnp.mean(shifts) - y) ** 2 / 2, mean=jnp.positive)
    intercept = np.linalg.lstsq(np.c_[np.ones(len(y)), X], y)[0][0]
    for shift, function in enumerate([jaxlr.solve, jaxlr.solve, jaxlr.fit]):
        shifts[:] = shift
        assert_allclose(function(X, y, family=family).intercept, intercept + shift, atol=1e-5)
