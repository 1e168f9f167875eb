"""Fits of ill-conditioned problems against an extended-precision reference.

Any unexpected warning fails a test. Most of the time is compilation, so X is 300 x 4 or 1000 x 4
wherever the problem allows.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests import (
    analytic_reference,
    extended_precision_reference,
    ill_conditioned_problems,
    large_ill_conditioned_problems,
)
from tests.data import make_well_conditioned_data
from tests.ill_conditioned_problems import Case

pytestmark = pytest.mark.full_optimization

GENERATORS_WITH_OPTIMUM = [
    generator
    for generator in ill_conditioned_problems.GENERATORS
    if generator(0).expected_outcome == "optimum"
]


def get_weights_and_offset(case):
    """Return both options or neither, so that cases with either one share a compiled program."""
    if case.sample_weight is None and case.offset is None:
        return {}
    return {
        "weights": np.ones(len(case.y)) if case.sample_weight is None else case.sample_weight,
        "offset": np.zeros(len(case.y)) if case.offset is None else case.offset,
    }


def assert_matches_reference(case, method="auto"):
    options = get_weights_and_offset(case)
    model = jaxlr.fit(case.X, case.y, l2=case.l2, method=method, **options)
    actual = model.predict_proba(case.X, offset=options.get("offset"))[:, 1]
    expected = extended_precision_reference.compute_optimal_probabilities(case)
    weighted_rows = slice(None) if case.sample_weight is None else case.sample_weight > 0
    assert model.converged
    assert np.abs(actual - expected)[weighted_rows].max() < 1e-6


@pytest.mark.default_stride(7)
@pytest.mark.parametrize(
    "generator", [*GENERATORS_WITH_OPTIMUM, *large_ill_conditioned_problems.GENERATORS]
)
def test_default_method_matches_reference(generator):
    for seed in range(8 if len(generator(0).y) < 10_000 else 2):
        assert_matches_reference(generator(seed))


@pytest.mark.default_stride(5)
@pytest.mark.parametrize("generator", GENERATORS_WITH_OPTIMUM)
def test_exact_newton_matches_reference(generator):
    assert_matches_reference(generator(11), method="newton")


@pytest.mark.parametrize(
    "generator",
    [
        ill_conditioned_problems.make_small_scale_case,
        ill_conditioned_problems.make_timestamp_column_case,
        ill_conditioned_problems.make_rare_level_case,
    ],
)
def test_l2_penalty_applies_to_unstandardized_coefficients(generator):
    assert_matches_reference(replace(generator(0), l2=0.5))


@pytest.mark.parametrize(
    "generator",
    [
        ill_conditioned_problems.make_complete_separation_case,
        ill_conditioned_problems.make_quasi_separation_case,
        ill_conditioned_problems.make_dummy_trap_case,
    ],
)
def test_separated_or_aliased_data_with_small_l2_match_reference(generator):
    assert_matches_reference(replace(generator(0), l2=1e-6, expected_outcome="optimum"))


@pytest.mark.parametrize("perturbation", [1e-4, 1e-7, 1e-9])
def test_nearly_collinear_columns_are_not_aliased(perturbation):
    X, y = make_well_conditioned_data()
    X[:, 1] = X[:, 0] + perturbation * X[:, 1]
    assert_matches_reference(Case(X=X, y=y, description=""))


def test_collinearity_at_float64_limit_warns():
    X, y = make_well_conditioned_data()
    X[:, 1] = X[:, 0] + 4e-11 * X[:, 3]
    X[:, 3] = np.arange(300) % 2
    with pytest.warns(jaxlr.ConvergenceWarning, match="nearly dependent"):
        jaxlr.fit(X, y, tol=1e-6)


def test_small_scale_indicator_column_is_not_aliased():
    X, y = make_well_conditioned_data()
    X[:, 3] = 1e-14 * (np.arange(300) < 9)
    assert jaxlr.fit(X, y).converged


@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_extreme_constant_weights_leave_coef_unchanged(weight):
    X, y = make_well_conditioned_data(0, 1000)
    weighted = jaxlr.fit(X, y, weights=np.full(1000, weight), offset=np.zeros(1000))
    assert_allclose(weighted.coef, jaxlr.fit(X, y).coef, atol=1e-12)


@pytest.mark.parametrize("overlap", [1e-3, 1e-6, 1e-9])
def test_minimal_class_overlap_is_not_separation(overlap):
    x = np.append(np.linspace(-1, 1, 40), [overlap, -overlap])
    y = np.append(x[:40] > 0, [0, 1]).astype(float)
    # Crossing every row with a full factorial design adds 3 columns whose coefficients are 0.
    X = np.array(list(product(x, [-1, 1], [-1, 1], [-1, 1])))
    assert_matches_reference(Case(X=X, y=y.repeat(8), description=""))


def test_row_with_outlier_in_every_column_causes_no_aliasing():
    X, y = make_well_conditioned_data()
    X[0] *= 1e13
    model = jaxlr.fit(X, y)
    assert model.converged
    assert model.aliased == []


@pytest.mark.parametrize("seed", range(12))
def test_level_with_saturated_misclassified_rows_has_zero_gradient(seed):
    X, y = make_well_conditioned_data(seed)
    X[:, 3] = np.arange(300) < 2
    offset = np.random.default_rng(seed).standard_normal(300)
    y[:2], offset[:2] = (0, 1), (50, -55)
    model = jaxlr.fit(X, y, offset=offset)
    # Both rows keep a residual of magnitude 1, so check the gradient instead of coef[3].
    residuals = model.predict_proba(X, offset=offset)[:, 1] - y
    assert np.abs(residuals @ analytic_reference.add_intercept_column(X)).max() < 1e-7


def test_level_with_saturated_correct_rows_leaves_other_rows_unchanged():
    X, y = make_well_conditioned_data()
    X[:, 3] = np.arange(300) < 2
    X[:2, 0] = np.array([2000, -50]) * np.sign(y @ X[:, 0])
    y[:2] = 1, 0
    X[2:, 0] += np.sign(X[0, 0]) * y[2:]
    theta = analytic_reference.compute_optimum(X[2:, :3], y[2:])
    model = jaxlr.fit(X, y)
    assert_allclose(model.decision_function(X[2:]), theta[0] + X[2:, :3] @ theta[1:], atol=1e-6)
    assert_allclose(model.predict_proba(X[:2])[:, 1], [1, 0], atol=1e-12)


def test_outlier_that_stalls_the_solver_warns():
    case = ill_conditioned_problems.make_extreme_outlier_case(0)
    case.X[0, 0] = 1e100  # Its saturated logit must not be accepted as convergence.
    with pytest.warns(jaxlr.ConvergenceWarning):
        jaxlr.fit(case.X, case.y)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_wide_matrix_with_mixed_scales_matches_row_space_fit(family):
    X, y = make_well_conditioned_data(0, 100, 2100)
    X *= 10 ** np.random.default_rng(1).uniform(-3, 3, 2100)
    projected = X @ np.linalg.qr(X.T)[0]  # The same ridge problem, with 100 columns.
    if family == "binomial":
        intercept, coef = extended_precision_reference.solve_case(
            Case(X=projected, y=y, l2=1, description="")
        )
    else:
        A = analytic_reference.add_intercept_column(projected)
        augmented = np.vstack([A, np.eye(101)[1:]])  # The extra rows are the penalty l2=1.
        theta = np.linalg.lstsq(augmented, np.append(y, np.zeros(100)))[0]
        intercept, coef = theta[0], theta[1:]
    model = jaxlr.fit(X, y, l2=1, family=family)
    assert_allclose(model.decision_function(X), intercept + projected @ coef, atol=1e-6)
    assert np.linalg.norm(model.coef) == pytest.approx(np.linalg.norm(coef), rel=1e-6)
