"""Pickles of inference results from an earlier release. Never regenerate the fixture."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from tests.analytic_reference import add_intercept_column
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data()


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "version1_results.pickle").read_bytes())


def test_stored_binomial_results_match_statsmodels(stored):
    inference, expected = (
        stored["binomial"],
        sm.Logit(y, add_intercept_column(X)).fit(disp=0, tol=1e-12),
    )
    assert_allclose(inference.cov, expected.cov_params(), rtol=1e-6)
    assert_allclose(inference.wald_test("x1").pvalue, expected.pvalues[2], rtol=1e-6)
    for tests in (stored["tests"], inference.wald_test()):
        assert_allclose(tests.to_frame()["p"], expected.pvalues[1:], rtol=1e-6)
    for ratios in (stored["odds_ratios"], inference.odds_ratios()):
        assert_allclose(ratios.conf_int, np.exp(expected.conf_int()), rtol=1e-6)
    assert_allclose(stored["effects"].pvalues, expected.get_margeff().pvalues, rtol=1e-6)
    assert_allclose(stored["summary"].to_frame()["stderr"], expected.bse, rtol=1e-6)
    assert str(pickle.loads(pickle.dumps(inference))) == str(stored["summary"])
    with pytest.raises(ValueError, match="requires the training rows"):
        inference.lr_test()


def test_stored_gaussian_inference_uses_student_t_and_has_no_odds_ratios(stored):
    inference, expected = stored["gaussian"], sm.OLS(X[:, 0] + y, add_intercept_column(X)).fit()
    assert_allclose(inference.conf_int(), expected.conf_int(), rtol=1e-6)
    with pytest.raises(ValueError, match="gaussian model has no odds ratios"):
        inference.odds_ratios()
