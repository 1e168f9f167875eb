"""A formula with large factors, whose X is sparse."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.formula import encoding
from jaxlr.formula.parsing import read_formula


def make_data(row_count, level_count):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.uniform(1, 3, row_count), "h": rng.choice(list("pqr"), row_count)}
    )
    data["g"] = [f"g{index:04}" for index in np.arange(row_count) % level_count]
    return data.assign(y=1.0 * (rng.logistic(size=row_count) < data["x"] - 2))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ g * x + h",
        "y ~ 0 + g:h + np.log(x)",
        "y ~ C(g, Sum) + bs(x, df=4):h",
        "y ~ C(g, Treatment('g0003')) + poly(x, 2) + I(x > 2)",
        "y ~ C(g, Helmert) + C(h, Poly) + cr(x, df=3)",
    ],
)
def test_sparse_matrix_equals_the_dense_one(monkeypatch, formula):
    data = make_data(300, 70)
    expected = read_formula(formula, data, "raise", {}, {}).X
    monkeypatch.setattr(encoding, "_MIN_SPARSE_ELEMENT_COUNT", 0)
    actual = read_formula(formula, data, "raise", {}, {}).X
    assert sp.issparse(actual.values)
    assert actual.names == expected.names
    assert_allclose(actual.values.toarray(), expected.values, atol=1e-14)


def test_thousands_of_levels_have_one_entry_in_each_row():
    X = read_formula("y ~ g + x", make_data(30_000, 10_000), "raise", {}, {}).X.values
    assert (X.shape, X.nnz) == ((30_000, 10_000), 60_000 - 3)


@pytest.mark.extended
def test_inference_and_prediction_match_statsmodels():
    data = make_data(31_000, 70)
    model = jaxlr.fit_formula("y ~ g + x", data)
    expected = smf.logit("y ~ g + x", data).fit(disp=0, tol=1e-12)
    inference = model.inference()
    assert_allclose(inference.stderr, expected.bse[inference.names], rtol=1e-6)
    assert_allclose(model.predict_proba(data)[:, 1], expected.predict(), atol=1e-6)
    assert_allclose(
        inference.marginal_effects("x").estimate, expected.get_margeff().margeff[-1], rtol=1e-5
    )
