"""Inference for an ordinal model, beyond the statistics that R provides.

The data are those of a default case in test_r_families.py, whose compiled programs are reused.
"""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from scipy.stats import chi2, norm

import jaxlr
from tests import r

CASE, DATA, FRAME = r.load("housing_ordinal_weights")
X, WEIGHTS = FRAME.to_numpy(), DATA["Freq"].to_numpy()
y = np.array([CASE["classes"].index(label) for label in DATA["Sat"]])
THETA = np.array(CASE["results"]["thresholds"] + CASE["results"]["coef"])


def fit_ordinal(X=X, **options):
    return jaxlr.fit(X, y, family="ordinal", weights=WEIGHTS, **options)


def compute_probabilities(theta):
    cumulative = 1 / (1 + np.exp((X @ theta[2:])[:, None] - theta[:2]))
    return np.diff(cumulative, prepend=0, append=1)


def compute_jacobian(function, theta):
    """Differentiate by the complex step, which has no cancellation error."""
    return np.stack([function(theta + 1e-30j * step).imag / 1e-30 for step in np.eye(8)], -1)


def compute_scores(theta):
    return compute_jacobian(
        lambda theta: -WEIGHTS * np.log(compute_probabilities(theta)[np.arange(len(y)), y]), theta
    )


SCORES = compute_scores(THETA)
ROW_HESSIANS = np.stack(
    [(compute_scores(THETA + h) - compute_scores(THETA - h)) / 2e-5 for h in 1e-5 * np.eye(8)], -1
)
COVARIANCE = np.linalg.inv(ROW_HESSIANS.sum(axis=0))


@pytest.mark.extended
def test_hc1_and_cluster_covariances_match_the_sandwich_formula():
    model, influence, groups = fit_ordinal(), SCORES @ COVARIANCE, np.arange(72) % 11
    assert_allclose(model.inference("hc1").cov, influence.T @ influence * 72 / 64, atol=1e-8)
    sums = np.eye(11)[groups].T @ influence
    assert_allclose(model.inference(groups=groups).cov, sums.T @ sums * 11 / 10, atol=1e-8)


@pytest.mark.extended
def test_hc3_covariance_matches_one_step_leave_one_out_estimates():
    steps = np.linalg.solve(ROW_HESSIANS.sum(axis=0) - ROW_HESSIANS, SCORES[..., None])[..., 0]
    assert_allclose(fit_ordinal().inference("hc3").cov, steps.T @ steps, atol=1e-8)


@pytest.mark.extended
def test_predict_interval_is_the_delta_method_for_each_class_logit():
    probabilities = compute_probabilities(THETA)
    gradients = compute_jacobian(compute_probabilities, THETA)
    stderr = np.sqrt(np.sum(gradients @ COVARIANCE * gradients, -1))
    half_widths = norm.isf(0.05) * stderr / (probabilities * (1 - probabilities))
    expected = expit(logit(probabilities)[..., None] + half_widths[..., None] * [-1, 1])
    inference = fit_ordinal().inference("model")
    assert_allclose(inference.predict_interval(X, 0.9), expected, rtol=1e-6)
    extreme_bounds = inference.predict_interval(X * 1e4)
    assert np.all(extreme_bounds[..., 0] <= extreme_bounds[..., 1])


def test_odds_ratios_omit_the_thresholds():
    inference, drop1 = fit_ordinal().inference("model"), CASE["results"]["drop1"]
    assert inference.names[:3] == ["0|1", "1|2", "x0"]
    ratios = pickle.loads(pickle.dumps(inference)).odds_ratios()
    assert ratios.names == inference.names[2:]
    assert_allclose(ratios.estimate, np.exp(THETA[2:]), rtol=1e-6)
    ratios = inference.odds_ratios(method="profile")
    expected = [*np.exp(CASE["results"]["profile_ci95"]["ContHigh"]), drop1["p"][-1]]
    assert_allclose([*ratios.conf_int[-1], ratios.columns["p"][-1]], expected, rtol=1e-6)


def test_aliased_indicator_gives_estimable_threshold_contrasts_and_nested_test():
    # The last column is the indicator of the reference level of Infl, in place of Cont.
    with pytest.warns(jaxlr.AliasingWarning):
        aliased = fit_ordinal(np.column_stack([X[:, :5], 1 - X[:, 0] - X[:, 1]]))
    inference = aliased.inference("model")
    assert inference.df_residual == WEIGHTS.sum() - 7
    # The first threshold minus that coefficient is the logit of the lowest class at that level.
    estimable = inference.wald_test([1, 0, 0, 0, 0, 0, 0, -1])
    assert_allclose(estimable.statistic, inference.z[0] ** 2)
    with pytest.warns(jaxlr.AliasingWarning, match="contrast 0"):
        assert np.isnan(inference.wald_test([1, 0, 0, 0, 0, 0, 0, 1]).statistic)
    statistic = CASE["results"]["drop1"]["lr"][-1]
    assert_allclose(inference.lr_test(fit_ordinal()), [statistic, 1, chi2.sf(statistic, 1)], 1e-6)
    with pytest.raises(ValueError, match="not nested"):
        inference.lr_test(fit_ordinal(X * np.linspace(1, 2, 72)[:, None]))


@pytest.mark.extended
def test_streamed_rows_give_the_in_memory_statistics():
    batches = [(X[rows], y[rows], WEIGHTS[rows]) for rows in (slice(0, 2), slice(2, None))]
    model, expected = jaxlr.fit_batches(lambda: batches, family="ordinal"), CASE["results"]
    inference = model.inference("model")
    for name in ("loglik", "bic", "null_deviance", "df_residual"):
        assert_allclose(getattr(inference, name), expected[name], rtol=1e-6)
    assert_allclose(inference.lr_test("x5").statistic, expected["drop1"]["lr"][-1], rtol=1e-6)
    assert_allclose(model.inference("hc0").stderr, np.roll(expected["se_HC0_observed"], 2), 1e-6)
