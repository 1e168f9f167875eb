"""Inference for the binomial, gaussian and multinomial families, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2

import jaxlr
from jaxlr.host.validation import arrays
from tests.analytic_reference import add_intercept_column
from tests.data import make_multiclass_data, make_well_conditioned_data

X, y = make_well_conditioned_data()
LABELS = make_multiclass_data()[1]
GROUPS = np.arange(300) % 17


def fit_reference(X, y, **options):
    return sm.GLM(y, add_intercept_column(X), sm.families.Binomial(), **options).fit(tol=1e-13)


@pytest.mark.extended
@given(st.integers(0, 10**6), st.sampled_from(["model", "hc0", "hc1", "hc3", "cluster"]))
def test_counts_give_the_statistics_of_repeated_rows(seed, cov):
    rng = np.random.default_rng(seed)
    trial_counts = rng.integers(0, 5, 300)
    success_counts = rng.binomial(trial_counts, 1 / (1 + np.exp(-X[:, 0])))
    rows = np.repeat(np.arange(300), trial_counts)
    outcomes = np.concatenate(
        [np.arange(n) < k for n, k in zip(trial_counts, success_counts, strict=True)]
    )
    groups = (GROUPS, GROUPS[rows]) if cov == "cluster" else (None, None)
    grouped = jaxlr.fit(X, success_counts / np.maximum(trial_counts, 1), weights=trial_counts)
    actual = grouped.inference(cov, groups[0], counts=True)
    expected = jaxlr.fit(X[rows], outcomes).inference(cov, groups[1])
    for name in ("cov", "loglik", "deviance", "null_deviance", "bic", "r_squared", "df_residual"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-7)


def test_binomial_tests_and_intervals_match_statsmodels():
    model, reference, smaller = jaxlr.fit(X, y), fit_reference(X, y), fit_reference(X[:, :2], y)
    actual, contrasts = model.inference(), [[0, 1, -1, 0, 0], [1, 0, 0, 2, 0]]
    assert_allclose(actual.conf_int(0.9), reference.conf_int(0.1))
    assert_allclose(actual.odds_ratios().conf_int, np.exp(reference.conf_int()))
    assert_allclose(
        [actual.bic, actual.r_squared], [reference.bic_llf, reference.pseudo_rsquared("mcf")]
    )
    assert_allclose(actual.predict_interval(X), reference.get_prediction().conf_int())
    wald = reference.wald_test((contrasts, [0.5, 0]), scalar=True)
    assert_allclose(actual.wald_test(contrasts, [0.5, 0]), [wald.statistic, 2, wald.pvalue])
    assert_allclose(actual.wald_test()["x1"].pvalue, reference.pvalues[2])
    statistic = smaller.deviance - reference.deviance
    smaller_model = jaxlr.fit(X[:, :2], y)
    for test in (
        actual.lr_test(smaller_model),
        smaller_model.inference().lr_test(actual),
        actual.lr_test(["x2", "x3"]),
    ):
        assert_allclose(test, [statistic, 2, chi2.sf(statistic, 2)])
    assert_allclose(
        actual.lr_test()["x0"].statistic, fit_reference(X[:, 1:], y).deviance - reference.deviance
    )


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("cov", ["model", "hc3"])
def test_weighted_gaussian_inference_matches_statsmodels(cov):
    weights, target = 1 + np.arange(300) % 3, X[:, 0] + y
    actual = jaxlr.fit(X, target, family="gaussian", weights=weights).inference(cov)
    weights = weights if cov == "model" else weights / weights.mean()
    reference = sm.WLS(target, add_intercept_column(X), weights).fit(
        cov_type={"model": "nonrobust"}.get(cov, "HC3"), use_t=True
    )
    assert_allclose(actual.pvalues, reference.pvalues)
    assert_allclose(actual.conf_int(), reference.conf_int())
    assert_allclose(
        [actual.loglik, actual.r_squared, actual.dispersion],
        [reference.llf, reference.rsquared, reference.scale],
    )
    assert_allclose(
        actual.wald_test(["x0", "x1", "x2", "x3"]), [reference.fvalue, 4, reference.f_pvalue]
    )


def test_multinomial_inference_matches_statsmodels():
    model, reference_model = jaxlr.fit(X, LABELS), sm.MNLogit(LABELS, add_intercept_column(X))
    actual, reference = model.inference(), reference_model.fit(disp=0, tol=1e-13)
    assert_allclose(actual.cov, reference.cov_params(), atol=1e-11)
    assert_allclose(actual.null_deviance, -2 * reference.llnull)
    assert_allclose(
        model.inference("hc0").cov,
        reference_model.fit(disp=0, cov_type="HC0").cov_params(),
        atol=1e-10,
    )
    effects, expected = actual.marginal_effects(), reference.get_margeff()
    assert_allclose(effects.estimate, expected.margeff.T.ravel())
    assert_allclose(effects.stderr, expected.margeff_se.T.ravel())
    smaller = sm.MNLogit(LABELS, add_intercept_column(X[:, 1:])).fit(disp=0)
    for test in (actual.lr_test("x0"), actual.lr_test(jaxlr.fit(X[:, 1:], LABELS))):
        assert_allclose(test[:2], [2 * (reference.llf - smaller.llf), 2])
    # With the parameter fixed at a profile bound, the minimum deviance increases by 3.84.
    bound, params = actual.conf_int(method="profile")[6, 1], reference.params.ravel("F")
    for _ in range(20):
        params[6], free_mask = bound, np.arange(10) != 6
        params[free_mask] -= np.linalg.solve(
            reference_model.hessian(params)[free_mask][:, free_mask],
            reference_model.score(params)[free_mask],
        )
    assert_allclose(
        2 * (reference.llf - reference_model.loglike(params)), chi2.isf(0.05, 1), rtol=1e-6
    )


@pytest.mark.extended
def test_two_class_multinomial_inference_equals_binomial_inference():
    actual = jaxlr.fit(X, y, family="multinomial").inference("hc3")
    expected = jaxlr.fit(X, y).inference("hc3")
    assert_allclose(actual.cov, expected.cov)
    assert_allclose(actual.predict_interval(X)[:, 1], expected.predict_interval(X))


@pytest.mark.extended
def test_clusters_that_span_chunks_match_the_sandwich_formula(monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_ELEMENT_COUNT", 5000)
    X, y = make_well_conditioned_data(1, 70_001, 12)
    groups = np.random.default_rng(0).integers(40, size=len(y)).astype(str)
    reference = fit_reference(X, y)
    sums = (
        pd.DataFrame(reference.model.score_obs(reference.params)).groupby(groups).sum().to_numpy()
    )
    expected = reference.cov_params() @ sums.T @ sums @ reference.cov_params() * 40 / 39
    assert_allclose(jaxlr.fit(X, y).inference(groups=groups).cov, expected, atol=1e-11)


def test_extreme_column_scales_and_sparse_storage_preserve_z():
    expected = jaxlr.fit(X, y).inference("hc3").z[1:]
    rescaled = X * [1e-9, 1e9, 1, 1] + [0, 0, 1e6, 0]
    for features in (rescaled, scipy.sparse.csr_array(rescaled)):
        assert_allclose(jaxlr.fit(features, y).inference("hc3").z[1:], expected, rtol=1e-7)


def test_aliased_column_has_nan_statistics():
    with pytest.warns(jaxlr.AliasingWarning):
        actual = jaxlr.fit(np.column_stack([X[:, :3], 2 * X[:, 0]]), y).inference()
    assert_allclose(actual.stderr, [*fit_reference(X[:, :3], y).bse, np.nan])
    assert np.isnan(actual.conf_int(method="profile")[4]).all()
    assert [test.df for test in actual.lr_test().values()] == [0, 1, 1, 0]  # x3 can replace x0.
    assert "NaN" in str(actual.summary())


def test_invalid_requests_raise_with_their_cause():
    model, penalized = jaxlr.fit(X, y), jaxlr.fit(X, y, l2=1)
    with pytest.warns(jaxlr.ConvergenceWarning):
        unconverged = jaxlr.fit(X, y, max_steps=1)
    calls = {
        "penalty": penalized.inference,
        "did not converge": unconverged.inference,
        "lacks its training rows": pickle.loads(pickle.dumps(model)).inference,
        "requires groups": lambda: model.inference("cluster"),
        "only one group": lambda: model.inference(groups=np.ones(300)),
        "missing value in row 299": lambda: model.inference(groups=[*GROUPS[1:], None]),
        "singular": lambda: model.inference(groups=GROUPS % 2).wald_test(["x0", "x1"]),
        "assumes that the likelihood is correct": model.inference("hc0").lr_test,
        "differ in their rows": lambda: model.inference().lr_test(jaxlr.fit(X[1:, :2], y[1:])),
        "special case": lambda: model.inference().lr_test(jaxlr.fit(X[:, :2] ** 2, y)),
        "level": lambda: model.summary(level=95),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert list(penalized.summary().to_frame()) == ["estimate"]


@pytest.mark.parametrize("changed", ["X", "y", "weights"])
def test_modified_training_array_raises(changed):
    data = {"X": X.copy(), "y": y.copy(), "weights": np.ones(300)}
    model = jaxlr.fit(**data)
    inference = model.inference()
    data[changed].flat[5] = 1 - data[changed].flat[5]
    for call in (model.inference, model.summary, inference.lr_test, inference.marginal_effects):
        with pytest.raises(ValueError, match="changed since the fit"):
            call()


def test_estimator_inference_requires_the_data_of_the_fit():
    estimator = jaxlr.LogisticRegression(C=np.inf).fit(X, y)
    assert_allclose(estimator.inference(X, y).stderr, fit_reference(X, y).bse)
    with pytest.raises(ValueError, match="another model"):
        estimator.inference(X[1:], y[1:])


def test_markup_in_names_is_escaped_in_tables_and_plots():
    names = ["<script>", "$a^$", "two\nlines", "d"]
    model = jaxlr.fit(frame := pd.DataFrame(X, columns=names), labels := np.where(y, "<b>", "!"))
    summary = model.summary()
    assert not any(tag in summary._repr_html_() for tag in ("<script>", "<b>"))
    assert "y = '<b>'" in str(summary)
    assert "two\\nlines" in str(summary)
    assert_allclose(
        summary.to_frame().loc[["Intercept", *names], "stderr"], fit_reference(X, y).bse
    )
    assert summary.to_frame("polars")["term"].to_list()[1:] == names

    figure = Figure()
    forest_axes, calibration_axes = figure.subplots(2)
    jaxlr.plot.odds_ratios(model, ax=forest_axes)
    jaxlr.plot.calibration(model, frame, labels, bins=3, ax=calibration_axes)
    figure.draw_without_rendering()
    assert_allclose(forest_axes.lines[1].get_xdata(), np.exp(model.coef))
    assert_array_equal(
        calibration_axes.lines[1].get_ydata(), y[np.argsort(X @ model.coef)].reshape(3, -1).mean(1)
    )


def test_permuted_training_rows_raise():
    features, labels = X.copy(), y.copy()
    model = jaxlr.fit(features, labels)
    features[:], labels[:] = X[::-1], y[::-1]
    with pytest.raises(ValueError, match="changed since the fit"):
        model.inference(groups=GROUPS)


def test_contrasts_by_name_preserve_their_order():
    inference = jaxlr.fit(X, y).inference()
    expected = inference.wald_test([[0, 0, 1, 0, 0], [0, 1, 0, 0, 0]], [0.3, 1])
    for hypothesis in (
        ["x1", "x0"],
        pd.Index(["x1", "x0"]),
        pd.DataFrame({"x1": [1, 0], "x0": [0, 1]}),
    ):
        assert inference.wald_test(hypothesis, [0.3, 1]) == expected


def test_integer_class_weights_default_to_hc1():
    estimator = jaxlr.LogisticRegression(0, class_weight={0: 100, 1: 100}).fit(X, y)
    assert_allclose(estimator.inference(X, y).cov, jaxlr.fit(X, y).inference("hc1").cov)


def test_profile_odds_ratios_have_likelihood_ratio_pvalues():
    design = add_intercept_column(X)
    deviances = [
        sm.GLM(y, np.delete(design, index, axis=1), sm.families.Binomial()).fit().deviance
        for index in range(5)
    ]
    table = jaxlr.fit(X, y).inference().odds_ratios(method="profile")
    assert_allclose(
        table.columns["p"], chi2.sf(deviances - fit_reference(X, y).deviance, 1), rtol=1e-6
    )


@given(st.integers(-9, 13))
def test_printed_bounds_resolve_the_interval(exponent):
    inference = jaxlr.fit(X * 10.0**exponent, y).inference()
    table = inference.odds_ratios() if exponent >= 0 else inference.summary()
    columns = slice(-3, -1) if exponent >= 0 else slice(-2, None)
    (row,) = (line for line in str(table).splitlines() if line.startswith("x0"))
    expected = fit_reference(X, y).conf_int()[1] / 10.0**exponent
    expected = np.exp(expected) if exponent >= 0 else expected
    assert_allclose([*map(float, row.split()[columns])], expected, 0, np.ptp(expected) / 10)


def test_predict_interval_requires_the_offset_of_the_fit():
    inference = jaxlr.fit(X, y, offset=X[:, 0] ** 2).inference()
    with pytest.raises(ValueError, match="offset"):
        inference.predict_interval(X)
    expected = (
        fit_reference(X, y, offset=X[:, 0] ** 2)
        .get_prediction(add_intercept_column(X), offset=0.0)
        .conf_int()
    )
    assert_allclose(inference.predict_interval(X, offset=0), expected)
