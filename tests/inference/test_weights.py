"""The meaning of weights and groups in inference."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlr
from tests.analytic_reference import add_intercept_column
from tests.data import make_multiclass_data, make_well_conditioned_data

X, y = make_well_conditioned_data()
WEIGHTS = 1 + np.arange(300) % 3
DATA = pd.DataFrame(X, columns=list("abcd")).assign(y=y, s=np.arange(300) % 4, f=1 + y, w=WEIGHTS)
GROUPED_FORMULA = "cbind(s, f) ~ a + b + c + d"


def fit_reference(y, **options):
    return sm.GLM(y, add_intercept_column(X), sm.families.Binomial(), **options).fit(tol=1e-13)


def test_integer_weights_require_cov_or_counts():
    model = jaxlr.fit(X, y, weights=WEIGHTS)
    for method in (model.inference, model.summary):
        with pytest.raises(ValueError, match=r'cov="model".*counts=True.*cov="hc1"'):
            method()
    expected = fit_reference(y, freq_weights=WEIGHTS).bse
    for options in ({"cov": "model"}, {"counts": True}):
        assert_allclose(model.inference(**options).stderr, expected)
    assert model.inference(groups=np.arange(300) % 17).cov_type == "cluster"
    assert jaxlr.fit(X, y, weights=WEIGHTS > 1).inference().cov_type == "model"


def test_cbind_determines_trials_but_not_additional_weights():
    inference = jaxlr.fit_formula(GROUPED_FORMULA, DATA).inference()
    expected = fit_reference(DATA[["s", "f"]].to_numpy())
    assert_allclose([*inference.stderr, inference.aic], [*expected.bse, expected.aic])
    assert_allclose(jaxlr.fit_formula(GROUPED_FORMULA, DATA).inference("hc1").aic, expected.aic)
    with pytest.raises(ValueError, match="counts"):
        jaxlr.fit_formula(GROUPED_FORMULA, DATA, weights="w").inference()


@given(
    scale=st.sampled_from([1e-308, 1000.0, 1e306]) | st.floats(1e-6, 1e6),
    cov=st.sampled_from(["hc1", "hc3", "cluster"]),
    formula=st.sampled_from(["y ~ a + b + c + d", GROUPED_FORMULA]),
)
def test_statistics_are_invariant_to_sampling_weight_scale(scale, cov, formula):
    groups = np.arange(300) % 17 if cov == "cluster" else None
    actual, unscaled = (
        jaxlr.fit_formula(formula, DATA, weights=WEIGHTS * factor).inference(cov, groups)
        for factor in (scale, 1)
    )
    for name in ("stderr", "loglik", "aic", "bic", "deviance", "null_deviance", "r_squared"):
        assert_allclose(getattr(actual, name), getattr(unscaled, name), rtol=1e-7)
    outcome = DATA[["s", "f"]].to_numpy() if formula == GROUPED_FORMULA else y
    expected = fit_reference(outcome, freq_weights=WEIGHTS / WEIGHTS.mean())
    assert_allclose([actual.aic, actual.deviance], [expected.aic, expected.deviance])


def test_model_covariance_uses_unscaled_weights():
    inference = jaxlr.fit(X, y, weights=WEIGHTS * 1e100).inference("model")
    expected = fit_reference(y, freq_weights=WEIGHTS)
    assert_allclose(inference.stderr, expected.bse * 1e-50)
    assert_allclose(inference.deviance, expected.deviance * 1e100)


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"cov": "model"}, {"counts": True}])
def test_multinomial_bic_counts_frequency_weights(options):
    labels, rows = make_multiclass_data()[1], np.repeat(np.arange(300), WEIGHTS)
    expected = sm.MNLogit(labels[rows], add_intercept_column(X[rows])).fit(disp=0).bic
    assert_allclose(jaxlr.fit(X, labels, weights=WEIGHTS).inference(**options).bic, expected)


@pytest.mark.parametrize("cov", ["model", "hc0", "hc1", "hc3"])
def test_cov_cannot_discard_groups_of_the_fit(cov):
    model = jaxlr.fit_formula("y ~ a + b + c + d", DATA, groups=np.arange(300) % 17)
    with pytest.raises(ValueError, match=f"cov='{cov}' would ignore the clusters"):
        model.inference(cov)


def test_groups_must_be_aligned_with_a_pandas_outcome():
    with pytest.raises(ValueError, match="indexes of data and groups differ"):
        jaxlr.fit(X, DATA["y"]).inference(groups=DATA["s"][::-1])


def test_groups_of_fitted_rows_must_be_aligned_after_dropping_rows():
    data = DATA.assign(a=DATA["a"].mask(DATA.index == 7))
    model, groups = jaxlr.fit_formula("y ~ a + b + c + d", data, missing="drop"), data["s"].drop(7)
    assert_allclose(model.inference(groups=groups).cov, model.inference(groups="s").cov)
    with pytest.raises(ValueError, match="indexes of fitted_data and groups differ"):
        model.inference(groups=groups[::-1])
