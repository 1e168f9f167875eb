"""The hand-derived gradients and Hessians of the families against autodiff."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests.data import make_well_conditioned_data
from tests.family_reference import FAMILY_NAMES, Regression, draw_response, get_family_argument

X = make_well_conditioned_data()[0]
WEIGHTS = np.arange(len(X)) % 3 / 2
OFFSET = np.sin(np.arange(len(X)))


def make_regression(family, **penalties):
    y = draw_response(np.random.default_rng(0), family, X @ [0.5, -0.5, 0.2, 0] + OFFSET)
    return Regression(family, X, y, weights=WEIGHTS, offset=OFFSET, **penalties)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_autodiff_of_cost_equals_hand_derived_gradient_and_hessian(x64, family):
    problem = make_regression(family, l2=0.7)
    options = {"family": get_family_argument(family), "weights": WEIGHTS, "offset": OFFSET}
    cost = partial(jaxlr.cost, X=X, y=problem.y, l2=0.7, **options)
    differentiate = jax.jit(lambda theta: (jax.grad(cost)(theta), jax.hessian(cost)(theta)))
    for scale in (0, 1, 8):
        intercepts = np.linspace(-0.3, 2, problem.intercept_count)
        theta = np.append(intercepts, scale * np.array([0.4, -0.3, 0.1, 0.2]))
        expected_gradient, factor = problem.differentiate(theta)
        gradient, hessian = differentiate(theta)
        assert hessian.shape == 2 * theta.shape
        assert_allclose(WEIGHTS.sum() * gradient, expected_gradient.astype(float), rtol=1e-10)
        expected_hessian = (factor.T @ factor).astype(float)
        assert_allclose(WEIGHTS.sum() * np.asarray(hessian), expected_hessian, rtol=1e-10)
