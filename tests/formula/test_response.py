"""The left-hand side of a formula, for each type of response."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests.formula.helpers import DATA, read_design

GRADES = ["low", "mid", "high"]
TEXT_DATA = DATA[["x", "grade"]].astype({"grade": str})
ORDERED_TABLES = {
    "pandas": DATA,
    "arrow": pa.Table.from_pandas(DATA),
    "polars": pl.from_pandas(TEXT_DATA).cast({"grade": pl.Enum(GRADES)}),
    "dict": {
        "x": DATA.x.to_numpy(),
        "grade": pl.Series(DATA.grade.tolist(), dtype=pl.Enum(GRADES)),
    },
}
UNORDERED_TABLES = {
    "text": TEXT_DATA,
    "arrow": pa.Table.from_pandas(TEXT_DATA.astype({"grade": "category"})),
    "polars": pl.from_pandas(TEXT_DATA).cast({"grade": pl.Categorical}),
}


def assert_ordered_grades(y):
    assert y.dtype == pd.CategoricalDtype(GRADES, ordered=True)
    assert y.tolist() == DATA.grade.tolist()


@pytest.mark.parametrize("response", ["grade", "C(grade)"])
@pytest.mark.parametrize("table", ORDERED_TABLES.values(), ids=ORDERED_TABLES)
def test_ordered_response_keeps_its_order(table, response):
    assert_ordered_grades(read_design(f"{response} ~ x", table, family="ordinal").y)


@pytest.mark.parametrize("table", UNORDERED_TABLES.values(), ids=UNORDERED_TABLES)
def test_unordered_text_response_raises_unless_levels_are_listed(table):
    for response in ("grade", "C(grade)"):
        with pytest.raises(ValueError, match="no stated order"):
            jaxlr.fit_formula(f"{response} ~ x", table, family="ordinal")
    assert_ordered_grades(read_design(f"C(grade, levels={GRADES}) ~ x", table, family="ordinal").y)


def test_ordinal_response_with_a_reference_level_raises():
    with pytest.raises(ValueError, match=r"no reference level.*levels=\[\.\.\.\]"):
        read_design("C(grade, Treatment('mid')) ~ x", family="ordinal")


@pytest.mark.parametrize("family", [None, "binomial", "probit", "cloglog"])
def test_cbind_gives_proportions_and_trial_counts_for_a_binary_family(family):
    design = read_design("cbind(day, w) ~ x", family=family)
    assert_allclose(design.y, DATA.day / (DATA.day + DATA.w))
    assert_allclose(design.weights, DATA.day + DATA.w)


@pytest.mark.parametrize(
    "family",
    ["gaussian", "multinomial", "poisson", "ordinal", jaxlr.Family(loss=max, mean=abs)],
    ids=lambda family: getattr(family, "name", family),
)
def test_cbind_raises_for_a_family_that_is_not_binary(family):
    with pytest.raises(ValueError, match=r"family='\w+' is not binary"):
        jaxlr.fit_formula("cbind(day, w) ~ x", DATA, family=family)


@pytest.mark.parametrize(
    ("response", "family", "invalid_value", "message"),
    [
        ("cbind(day, w)", None, -1, r"gives -1 and -1 in row 3"),
        ("day", "poisson", -1, "negative in row 3"),
        ("np.log(w)", "gaussian", 0, r"infinite value .* 3\b"),
        ("I(day / 4)", "probit", 6, "1.5 in row 3"),
        ("h", None, " ", "blank label .* in row 3"),
    ],
)
def test_invalid_response_names_its_row_in_the_data_after_rows_are_dropped(
    response, family, invalid_value, message
):
    data = DATA.assign(x=DATA.x.mask(DATA.index < 3))
    data.loc[3, ["h"] if response == "h" else ["day", "w"]] = invalid_value
    with pytest.raises(ValueError, match=message):
        jaxlr.fit_formula(f"{response} ~ x", data, family=family, missing="drop")
