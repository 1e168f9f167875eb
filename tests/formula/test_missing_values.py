"""Terms that impute missing values, and terms that propagate them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlr.formula.perturbation import build_perturbations
from tests.formula.helpers import DATA, make_copies, make_model, read_design

IS_MISSING = DATA.index % 7 == 1
INCOMPLETE_DATA = DATA.assign(
    x=DATA.x.mask(IS_MISSING),
    g=DATA.g.mask(IS_MISSING),
    grade=DATA.grade.mask(IS_MISSING),
    when=DATA.when.mask(IS_MISSING),
    flag=(DATA.z > 0).astype("boolean").mask(IS_MISSING),
)
x, z = DATA.x.to_numpy(), DATA.z.to_numpy()
CONTEXT = {"impute": lambda v: v.fillna(-1), "threshold": lambda v: (v > 5) * 1.0, "pd": pd}


@pytest.mark.parametrize(
    ("term", "observed", "imputed"),
    [
        ("x.fillna(z)", x, z),
        ("I(x.isna())", 0, 1),
        ("np.isnan(x)", 0, 1),
        ("np.log(x).fillna(0)", np.log(x), 0),
        ("np.nan_to_num(x, nan=2)", x, 2),
        ("np.fmax(x, z)", np.maximum(x, z), z),
        ("np.where(x.isna(), 0, center(x))", x - x[~IS_MISSING].mean(), 0),
        ("x.where(x.notna(), 3)", x, 3),
        ("x.mask(x.isna(), 3)", x, 3),
        ("I(x.notna() & (x > 5))", x > 5, 0),
        ("flag.fillna(True)", z > 0, 1),
        ("flag.fillna(0.5)", z > 0, 0.5),
        ("I(when.isna())", 0, 1),
        ("I(g.fillna('none') == 'none')", 0, 1),
        ("I(grade.fillna('low') >= 'mid')", DATA.g != "a", 0),
        ("grade.fillna('unknown')", DATA.grade.cat.codes, 3),
    ],
)
def test_imputing_term_keeps_every_row(term, observed, imputed, tmp_path):
    expected = np.where(IS_MISSING, imputed, observed)
    for model in make_copies(make_model(f"y ~ {term}", INCOMPLETE_DATA), tmp_path):
        assert_allclose(model.predict(INCOMPLETE_DATA), expected)
    assert_allclose(model.predict(pl.from_pandas(INCOMPLETE_DATA[:3])), expected[:3])
    assert_allclose(model.predict(INCOMPLETE_DATA[:1]), expected[:1])
    row = dict.fromkeys(["x", "g", "grade", "when", "flag"]) | {"z": z[1]}
    assert_allclose(model.predict(row), expected[1:2])


@pytest.mark.parametrize(
    "term",
    [
        "I(x > 5)",
        "x + I(x.isna())",
        "np.where(x > 5, 1, 0)",
        "I((x > 5).fillna(True))",
        "I(g.isin(['a']) | (g == 'b'))",
        "z.fillna(0):x",
        "x.fillna(x)",
        "threshold(x)",
    ],
)
def test_term_that_does_not_impute_reports_or_drops_missing_rows(term):
    with pytest.raises(ValueError, match=r"missing values in column '[xg]', in 35 of 240 rows"):
        read_design(f"y ~ {term}", INCOMPLETE_DATA, context=CONTEXT)
    design = read_design(f"y ~ {term}", INCOMPLETE_DATA, missing="drop", context=CONTEXT)
    assert_array_equal(design.source.row_mask, ~IS_MISSING)
    with pytest.raises(ValueError, match="missing values"):
        make_model(f"y ~ {term}", context=CONTEXT).predict(INCOMPLETE_DATA)


def test_context_function_that_accepts_na_imputes():
    model = make_model("y ~ impute(x) + pd.isna(x)", INCOMPLETE_DATA, context=CONTEXT)
    assert_allclose(model.predict(INCOMPLETE_DATA), np.where(IS_MISSING, -1 + 2, x))


def test_state_is_fitted_after_rows_are_dropped():
    data = INCOMPLETE_DATA.assign(z=DATA.z.mask(DATA.index < 50))
    X = read_design("y ~ center(x.fillna(0)) + z", data, missing="drop").X.values
    filled = INCOMPLETE_DATA.x.fillna(0)[50:]
    assert_allclose(X[:, 0], filled - filled.mean())


def test_perturbation_of_an_imputed_variable_is_zero_in_missing_rows():
    design = read_design(
        "y ~ I(x.fillna(0) ** 2) + I(x.isna()) + g.fillna('none')", INCOMPLETE_DATA
    )
    (derivative,) = build_perturbations(design.source, "x", design.X.values, True)
    assert_allclose(derivative.dX[:, 0], np.where(IS_MISSING, 0, 2 * x), rtol=1e-5)
    differences = list(build_perturbations(design.source, "g", design.X.values, True))
    assert [difference.name for difference in differences] == ["g[T.b]", "g[T.c]", "g[T.none]"]
    assert_allclose([difference.dX[0, 2:] for difference in differences], np.eye(3))
