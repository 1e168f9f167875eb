"""Each row loss and its first two derivatives against mpmath, in both tails."""

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxlr.core.families.registry import resolve_family

CLASS_COUNT = 4
THRESHOLDS = np.array([-1.0, -0.9921875, 2.0])  # Exact in float32.


def compute_binary_loss(family, z, y):
    if family == "binomial":
        log_mean, log_complement = (-mpmath.log1p(mpmath.exp(x)) for x in (-z, z))
    elif family == "probit":
        log_mean, log_complement = (
            mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x)) for x in (z, -z)
        )
    else:
        log_complement = -mpmath.exp(z)
        log_mean = mpmath.log(-mpmath.expm1(log_complement)) if z < 8 else 0
    return -y * log_mean - (1 - y) * log_complement


def compute_expected_loss(family, z, y):
    if family == "poisson":
        return mpmath.exp(z) - y * z + (y * mpmath.log(y) - y if y else 0)
    if family != "ordinal":
        return compute_binary_loss(family, z, y)
    cumulative = [0, *(1 / (1 + mpmath.exp(z - float(t))) for t in THRESHOLDS), 1]
    return -mpmath.log(cumulative[int(y) + 1] - cumulative[int(y)])


def compute_expected_derivatives(family, z, y):
    with mpmath.workdps(400):
        z, step = mpmath.mpf(float(z)), mpmath.mpf(10) ** -25
        left, center, right = (compute_expected_loss(family, z + k * step, y) for k in (-1, 0, 1))
        derivatives = center, (right - left) / (2 * step), (right - 2 * center + left) / step**2
        return [float(value) for value in derivatives]


@jax.jit(static_argnums=0)
def compute_derivatives(name, z, y):
    family = resolve_family(name, CLASS_COUNT)

    def compute_loss(z, y):
        return family.compute_loss(z - THRESHOLDS.astype(z.dtype) if name == "ordinal" else z, y)

    functions = (compute_loss, jax.grad(compute_loss), jax.hessian(compute_loss))
    return [jax.vmap(function)(z, y) for function in functions]


MAGNITUDES = [0.25, 1, 1.5, 1.625, 2.5, 3.75, 5.875, 6.125, 7.5, 9, 11.875, 12.125, 20, 37, 40, 60]
CASES = {
    "binomial": ([0, 1, 0.25], [300, 1e4]),
    "probit": ([0, 1, 0.25], [300, 1e4, 1e8]),
    "cloglog": ([0, 1, 0.25], [300, 490]),
    "poisson": ([0, 3, 1e6], [300, 490]),
    "ordinal": (range(CLASS_COUNT), [300]),
}


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 5e-4)])
@pytest.mark.parametrize("family", CASES)
def test_loss_and_derivatives_have_small_relative_error_in_both_tails(x64, family, dtype, rtol):
    responses, float64_magnitudes = CASES[family]
    magnitudes = np.array(MAGNITUDES + float64_magnitudes * (dtype == np.float64))
    z, y = (x.ravel() for x in np.meshgrid([*-magnitudes, 0, *magnitudes], responses))
    expected = [compute_expected_derivatives(family, *row) for row in zip(z, y, strict=True)]
    actual = np.transpose(compute_derivatives(family, z.astype(dtype), y.astype(dtype)))
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=rtol, atol=1e3 * np.finfo(dtype).tiny)


@pytest.mark.parametrize("family", ["probit", "cloglog", "poisson"])
def test_extreme_predictor_on_the_correct_side_has_zero_derivatives(x64, family):
    z, y = np.array([-1e12, 1e12]), np.array([0.0, 1.0])
    count = 1 if family == "poisson" else 2
    assert_allclose(compute_derivatives(family, z[:count], y[:count]), 0, atol=0)


@pytest.mark.parametrize("name", ["binomial", "probit", "cloglog", "ordinal"])
@given(z=st.integers(-2400, 2400).map(lambda numerator: numerator / 64))
def test_probabilities_are_the_exponential_of_the_negative_loss(name, z):
    family = resolve_family(name, CLASS_COUNT)
    predictor = np.array([z - THRESHOLDS if name == "ordinal" else z])
    actual = family.compute_probabilities(predictor)[0]
    with mpmath.workdps(60):
        losses = [compute_expected_loss(name, mpmath.mpf(z), y) for y in range(len(actual))]
        expected = [float(mpmath.exp(-loss)) for loss in losses]
    assert isinstance(actual, np.ndarray)
    assert_allclose(actual, expected, rtol=1e-11, atol=1e-300)
