"""A variable has one type in fitting, saving, prediction and effects."""

import datetime
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from jaxlr.formula.perturbation import build_perturbations
from tests.formula.helpers import DATA, make_copies, make_model, read_design

CONVERTERS = {
    "pandas": lambda data: data,
    "arrow": pa.Table.from_pandas,
    "polars": lambda data: pl.from_pandas(data).cast({"grade": pl.Enum(["low", "mid", "high"])}),
    "parquet": lambda data: pd.read_parquet(io.BytesIO(data.to_parquet()), dtype_backend="pyarrow"),
}
TEMPORAL_DATA = DATA.assign(
    local=DATA.when.dt.tz_localize("Asia/Tokyo"),
    elapsed=DATA.when - DATA.when.min(),
    date=DATA.when.dt.date,
)


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_types_are_independent_of_the_container(convert, tmp_path):
    formula = "y ~ grade + I(grade > 'low') + I(local >= '2024-03-03') + C(elapsed) + C(date)"
    grade, day = DATA.grade.cat.codes, DATA.day
    expected = grade + 3 * (grade > 0) + 4 * (day >= 2) + (day > 0) * (4 + day + 7 + day)
    untyped = TEMPORAL_DATA.astype(
        {"grade": str, "elapsed": "timedelta64[ms]", "date": "datetime64[ns]"}
    )
    untyped["local"] = TEMPORAL_DATA.local.dt.tz_convert("UTC")
    for model in make_copies(make_model(formula, convert(TEMPORAL_DATA)), tmp_path):
        assert_allclose(model.predict(untyped), expected)
    for other in CONVERTERS.values():
        assert_allclose(model.predict(other(TEMPORAL_DATA[:2])), expected[:2])


def test_arrow_dictionary_of_numbers_is_a_factor():
    table = pa.Table.from_pandas(DATA.astype({"code": "category"}))
    assert read_design("y ~ code", table).X.names == ["code[T.20]", "code[T.30]"]


def test_intervals_in_an_arrow_table_are_levels():
    data = DATA.assign(bins=pd.cut(DATA.x, [0, 3, 6, 9]))
    for intervals in (data, data.astype({"bins": "interval"})):
        table = pa.Table.from_pandas(intervals)
        assert_allclose(make_model("y ~ bins", table).predict(data), data.bins.cat.codes)
        assert_allclose(make_model("y ~ bins", data).predict(table), data.bins.cat.codes)


def test_reference_date_is_given_as_text():
    model = make_model("y ~ C(local, Treatment('2024-03-04'))", TEMPORAL_DATA)
    assert_allclose(model.predict(TEMPORAL_DATA), (DATA.day + 1) % 4)


def test_order_includes_unused_categories():
    data = DATA[DATA.grade != "mid"]
    model = make_model("y ~ I(grade >= 'mid')", data)
    assert_allclose(model.predict({"grade": ["low", "mid", "high"]}), [0, 1, 1])
    with pytest.raises(ValueError, match="level 'top' was not"):
        model.predict({"grade": "top"})


@pytest.mark.parametrize(
    "values",
    [
        DATA.when.dt.to_period("D"),
        DATA.day.map(datetime.time),
        DATA.day.map(lambda day: pd.Interval(day, day + 1)),
        DATA.when.astype("category"),
        DATA.when.dt.tz_localize(datetime.timezone(datetime.timedelta(hours=2))),
        DATA.day.map(lambda day: b"%d" % day),
    ],
    ids=lambda values: str(values.dtype),
)
def test_levels_of_other_types_are_saved(values, tmp_path):
    data = DATA.assign(level=values)
    for model in make_copies(make_model("y ~ C(level)", data), tmp_path):
        assert_allclose(model.predict(data[:5]), DATA.day[:5])


@pytest.mark.parametrize(
    ("term", "values", "message"),
    [
        ("x", "2", "held numbers"),
        ("x", pd.Timestamp("2024-03-01"), "held numbers"),
        ("poly(when, 2)", 5.0, "held dates"),
        ("poly(when, 2)", pd.Timestamp("2024-03-01", tz="UTC"), "time zone"),
        ("I(g == '1')", 1, "held text"),
    ],
)
def test_column_of_another_type_is_refused(term, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model(f"y ~ {term}").predict(dict.fromkeys(["x", "when", "g"], values))


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_effect_of_a_date_is_per_day(unit):
    design = read_design("y ~ scale(when)", DATA.astype({"when": f"datetime64[{unit}]"}))
    (derivative,) = build_perturbations(design.source, "when", design.X.values, True)
    assert_allclose(derivative.dX, 1 / DATA.day.std(), rtol=1e-6)


def test_effects_of_an_ordered_factor_follow_its_order_and_reference():
    for term, names, expected in [
        ("I(grade >= 'mid')", ["mid", "high"], [[1], [1]]),
        ("C(grade, Treatment('high'))", ["low", "mid"], np.eye(2)),
    ]:
        design = read_design(f"y ~ {term}")
        differences = list(build_perturbations(design.source, "grade", design.X.values, True))
        assert [difference.name for difference in differences] == [
            f"grade[T.{name}]" for name in names
        ]
        assert_allclose([difference.dX[0] for difference in differences], expected)


def test_code_that_reads_category_codes_keeps_the_categories(tmp_path):
    data = DATA.assign(g=pd.Categorical(DATA.g, ["c", "a", "b"]))
    for model in make_copies(make_model("y ~ I(g.cat.codes)", data), tmp_path, trusted=True):
        assert_allclose(model.predict({"g": ["b", "a"]}), [2, 1])


@pytest.mark.parametrize("dtype", [str, "category", pd.CategoricalDtype(ordered=True)])
@pytest.mark.parametrize(
    "term", ["I(email == 'none')", "C(email.isin(['none']))", "I(email.str.endswith('org'))"]
)
def test_saved_model_omits_values_that_are_not_levels(term, dtype, tmp_path):
    emails = [f"person{row}@example.org" if row % 3 else "none" for row in DATA.index]
    model = make_model(f"y ~ x + {term}", DATA.assign(email=pd.Series(emails).astype(dtype)))
    model.save(tmp_path / "model")
    assert b"@example.org" not in (tmp_path / "model").read_bytes() + pickle.dumps(model)
    assert model.predict({"x": 0, "email": "new@example.org"}) == 2 * ("org" in term)
