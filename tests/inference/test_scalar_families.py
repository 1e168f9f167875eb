"""Inference for poisson, probit and a user's `Family`, against statsmodels and derivations."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxlr
from tests import r
from tests.analytic_reference import add_intercept_column
from tests.data import make_well_conditioned_data

X, LABELS = make_well_conditioned_data()
RNG = np.random.default_rng(1)
COUNTS = RNG.poisson(np.exp(1 + X[:, 0] / 2))
WEIGHTS = 1 + np.arange(300) % 3

# The exponential distribution with its rate as z. The mean is decreasing, the loss is infinite at
# z = 0, and the minimum of J is negative.
EXPONENTIAL = jaxlr.Family(loss=lambda z, y: y * z - jnp.log(z), mean=lambda z: 1 / z)
DURATIONS = RNG.exponential(1 / (10 + X[:, 0]))


def fit_exponential(X=X, y=DURATIONS):
    return jaxlr.fit(X, y, family=EXPONENTIAL, init=[1 / y.mean(), 0, 0, 0, 0])


def fit_exponential_reference(X):
    with pytest.warns(sm.tools.sm_exceptions.DomainWarning):
        return sm.GLM(DURATIONS, add_intercept_column(X), sm.families.Gamma()).fit(
            scale=1.0, tol=1e-13
        )


@pytest.mark.extended
def test_custom_family_statistics_match_a_gamma_glm_with_unit_dispersion():
    inference, expected = fit_exponential().inference(), fit_exponential_reference(X)
    assert_allclose(inference.pvalues, expected.pvalues, rtol=1e-6)
    assert_allclose([inference.loglik, inference.aic], [expected.llf, 10 - 2 * expected.llf])
    assert np.isnan([inference.deviance, inference.null_deviance, inference.r_squared]).all()
    text = str(pickle.loads(pickle.dumps(inference)))
    assert "Log-likelihood" in text
    assert not any(word in text for word in ("Deviance", "R-squared", "nan"))
    with pytest.raises(ValueError, match=r"no odds ratios.*marginal_effects"):
        inference.odds_ratios()


@pytest.mark.extended
def test_custom_loss_that_is_infinite_at_zero_has_likelihood_ratio_tests():
    expected = 2 * (fit_exponential_reference(X).llf - fit_exponential_reference(X[:, 1:]).llf)
    assert_allclose(fit_exponential().inference().lr_test("x0").statistic, expected, rtol=1e-6)


def test_decreasing_mean_gives_ordered_intervals_and_matching_effects():
    inference, expected = fit_exponential().inference(), fit_exponential_reference(X)
    predictor_bounds = expected.get_prediction(add_intercept_column(X), which="linear").conf_int()
    assert_allclose(inference.predict_interval(X), 1 / predictor_bounds[:, ::-1], rtol=1e-6)
    effects, expected_effects = inference.marginal_effects(), expected.get_margeff()
    assert_allclose(effects.estimate, expected_effects.margeff, rtol=1e-6)
    assert_allclose(effects.stderr, expected_effects.margeff_se, rtol=1e-6)


def test_interval_that_contains_a_pole_of_the_mean_is_nan():
    model, rows = fit_exponential(), X.copy()
    rows[3] = [-0.9 * model.intercept / model.coef[0], 0, 0, 0]
    with pytest.warns(UserWarning, match="NaN for row 3:.*not monotonic"):
        bounds = model.inference().predict_interval(rows)
    assert np.flatnonzero(np.isnan(bounds[:, 0])).tolist() == [3]


def test_cost_that_cancels_to_zero_is_not_reported_as_changed_data():
    # Multiplying y by c adds log(c) to the minimum of J.
    y = DURATIONS * np.exp(-fit_exponential().cost)
    model = fit_exponential(y=y)
    assert_allclose(model.inference().loglik, 0, atol=1e-9)
    y[1] *= 1.001
    with pytest.raises(ValueError, match="changed since the fit"):
        model.inference()


def test_poisson_intervals_and_r_squared_match_statsmodels():
    case, data, frame = r.load("insurance_poisson_offset")  # Its programs are already compiled.
    y, offset = data["Claims"], data.eval(case["offset"])
    inference = jaxlr.fit(frame, y, family="poisson", offset=offset).inference()
    design = add_intercept_column(frame.to_numpy())
    expected = sm.GLM(y, design, sm.families.Poisson(), offset=offset).fit(tol=1e-13)
    expected_bounds = expected.get_prediction(design, offset=offset).conf_int()
    assert_allclose(inference.predict_interval(frame, offset=offset), expected_bounds, rtol=1e-6)
    assert_allclose(inference.r_squared, expected.pseudo_rsquared("mcf"), rtol=1e-6)
    with pytest.raises(ValueError, match=r"exp\(estimate\) is a rate ratio"):
        inference.odds_ratios()


@pytest.mark.extended
def test_poisson_counts_give_the_statistics_of_repeated_rows():
    rows = np.repeat(np.arange(300), WEIGHTS)
    inference = jaxlr.fit(X, COUNTS, family="poisson", weights=WEIGHTS).inference(counts=True)
    expected = sm.GLM(COUNTS[rows], add_intercept_column(X[rows]), sm.families.Poisson()).fit(
        tol=1e-13
    )
    assert_allclose(inference.stderr, expected.bse, rtol=1e-6)
    assert_allclose(
        [inference.loglik, inference.deviance, inference.null_deviance, inference.bic],
        [expected.llf, expected.deviance, expected.null_deviance, expected.bic_llf],
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "y", "reference"), [("poisson", COUNTS, sm.Poisson), ("probit", LABELS, sm.Probit)]
)
def test_fit_many_and_fit_batches_sandwiches_match_statsmodels(family, y, reference):
    rows = np.repeat(np.arange(300), WEIGHTS)
    expected = reference(y[rows], add_intercept_column(X[rows])).fit(
        disp=0, tol=1e-12, cov_type="HC0"
    )
    models = jaxlr.fit_many(X, y[None], family=family, weights=WEIGHTS, cov="hc0", counts=True)
    assert_allclose(models.pvalues[0], expected.pvalues, rtol=1e-5)
    batches = [(X[rows], y[rows], WEIGHTS[rows]) for rows in (slice(0, 150), slice(150, None))]
    inference = jaxlr.fit_batches(lambda: batches, family=family).inference("hc0", counts=True)
    assert_allclose(inference.stderr, expected.bse, rtol=1e-6)
    assert_allclose([inference.loglik, inference.r_squared], [expected.llf, expected.prsquared])


@pytest.mark.extended
def test_loss_with_negative_curvature_has_the_derived_sandwich():
    cauchy = jaxlr.Family(loss=lambda z, y: jnp.log1p((z - y) ** 2), mean=lambda z: z)
    y, design = X[:, 0] + np.random.default_rng(2).standard_cauchy(300), add_intercept_column(X)
    model = jaxlr.fit(X, y, family=cauchy)
    residuals = design @ model.theta - y
    curvature = 2 * (1 - residuals**2) / (1 + residuals**2) ** 2
    scores = design.T * 2 * residuals / (1 + residuals**2)
    expected = np.linalg.norm(np.linalg.solve(design.T * curvature @ design, scores), axis=1)
    assert_allclose(model.inference("hc0").stderr, expected, rtol=1e-6)
    assert_allclose(jaxlr.fit_many(X, y[None], family=cauchy, cov="hc0").stderr[0], expected, 1e-6)
