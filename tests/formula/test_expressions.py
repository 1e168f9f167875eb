"""Parsing and evaluation of terms, checked on design matrices."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from formulaic.transforms import stateful_transform
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.formula.helpers import DATA, make_copies, make_model, read_design

x, z = DATA.x.to_numpy(), DATA.z.to_numpy()

# Pairs of an expression's text and its values by NumPy.
EXPRESSIONS = st.recursive(
    st.sampled_from([("x", x), ("`z`", z), ("Q('day')", DATA.day.to_numpy(float))]),
    lambda inner: st.one_of(
        inner.map(lambda a: (f"center({a[0]})", a[1] - a[1].mean())),
        inner.map(lambda a: (f"scale({a[0]} + off)", standardize(a[1] + DATA.off.to_numpy()))),
        inner.map(lambda a: (f"np.tanh(-{a[0]})", np.tanh(-a[1]))),
        inner.map(lambda a: (f"({a[0]} * {a[0]})", a[1] ** 2)),
        st.builds(lambda a, b: (f"({a[0]} - 2 * {b[0]})", a[1] - 2 * b[1]), inner, inner),
        st.builds(
            lambda a, b: (
                f"np.where(g == 'b', {a[0]}, {b[0]})",
                np.where(DATA.g == "b", a[1], b[1]),
            ),
            inner,
            inner,
        ),
    ),
    max_leaves=5,
)


def standardize(values):
    return (values - values.mean()) / values.std(ddof=1)


@given(EXPRESSIONS, st.lists(st.integers(0, 239), min_size=1, max_size=4))
def test_nested_and_repeated_transforms_are_row_wise(tmp_path_factory, expression, rows):
    text, expected = expression
    for model in make_copies(make_model(f"y ~ I({text})"), tmp_path_factory.getbasetemp()):
        assert_allclose(model.predict(DATA.iloc[rows]), expected[rows], rtol=1e-9, atol=1e-9)


@given(
    st.sampled_from(["1", "0", "class", "a b", "a:b", ".", "np", "C", "µg", "a'b", "~(", "\\", "%"])
    | st.text(st.characters(exclude_characters="`", codec="utf-8"), min_size=1, max_size=6)
)
def test_any_column_name_works_in_every_position(tmp_path_factory, name):
    data = pd.DataFrame({"outcome": DATA.y, name: x})
    formula = f"outcome ~ . + np.log(`{name}`) + center(Q({name!r})) + `{name}`:I(`{name}` > 5)"
    expected = x + 2 * np.log(x) + 3 * (x - x.mean()) + 4 * x * (x > 5)
    for model in make_copies(make_model(formula, data), tmp_path_factory.getbasetemp()):
        assert_allclose(model.predict(data[:3]), expected[:3])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(center(x) * center(x))", (x - x.mean()) ** 2),
        ("exp10(z)", 10**z),
        ("I((x > 5) ^ (z > 0))", (x > 5) != (z > 0)),
        ("I(g == ')`')", 0 * x),
        ("x.clip(2, 5).round(1)", np.round(np.clip(x, 2, 5), 1)),
        ("{x + 2 ** 70}", x + 2.0**70),
        ("2.5:x", 2.5 * x),
    ],
)
def test_term_has_the_expected_values(term, expected):
    assert_allclose(read_design(f"y ~ {term}").X.values[:, 0], expected)


def test_level_with_leading_underscores_has_a_column():
    data = DATA.assign(g=DATA.g.replace({"a": "A", "b": "__other__"}))
    X = read_design("y ~ g", data).X
    assert X.names == ["g[T.__other__]", "g[T.c]"]
    assert_allclose(X.values[:, 0], DATA.g == "b")


@stateful_transform
def subtract_minimum(values, _state=None):
    return values - _state.setdefault("minimum", values.min())


def test_context_functions_have_a_state_for_each_call_site(tmp_path):
    context = {"shift": subtract_minimum, "scales": {"a": 1, "b": 2, "c": 3}}
    formula = "y ~ I(shift(x) * shift(x) + shift(center(z)) * g.map(lambda key: scales[key]))"
    expected = (x - x.min()) ** 2 + (z - z.min()) * DATA.g.map(context["scales"])
    for model in make_copies(
        make_model(formula, context=context), tmp_path, trusted=True, context=context
    ):
        assert_allclose(model.predict(DATA[5:7]), expected[5:7])


@pytest.mark.parametrize(
    "term",
    [
        "x.isin(day)",
        "I(center(x).cumsum())",
        "I((x * z).clip(upper=(x * z).quantile(0.99)))",
        "incomplete.fillna(incomplete.median())",
        "scale(x, center=z)",
    ],
)
def test_term_that_reads_other_rows_is_refused_at_prediction(term):
    data = DATA.assign(incomplete=DATA.x.mask(DATA.index == 17))
    model = make_model(f"y ~ {term}", data)
    with pytest.raises(ValueError, match="from other rows"):
        model.predict(data)


def test_dot_excludes_a_stored_index_and_the_outcome_variables():
    data = DATA[["y", "x", "z"]].rename(columns={"y": "the outcome"}).query("z > -1")
    for indexed in (data, data.rename_axis("row")):
        table = pa.Table.from_pandas(indexed)
        assert read_design("I(Q('the outcome') > 0) ~ .", table).X.names == ["x", "z"]


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ C(customer)", "y ~ x:customer"])
def test_identifier_column_is_named_before_the_matrix_is_built(formula):
    rows = np.arange(6000)
    data = pd.DataFrame({"customer": [f"c{row}" for row in rows], "y": rows % 2, "x": rows})
    with pytest.raises(ValueError, match=r"customer.* 6000 levels in 6000 rows"):
        read_design(formula, data)


def test_grouped_counts_may_have_a_level_for_each_row():
    data = DATA.assign(group=DATA.index.astype(str))
    assert read_design("cbind(day, w) ~ group", data).X.values.shape == (240, 239)


def test_series_in_a_dict_must_be_aligned():
    columns, shuffled = {"y": DATA.y, "x": DATA.x}, DATA.w.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="indexes"):
        read_design("y ~ x", columns, weights=shuffled)
    with pytest.raises(ValueError, match="indexes"):
        read_design("y ~ x + w", columns | {"w": shuffled})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + (1|g)", r"cannot be parsed(.|\n)*x \+ \(1"),
        ("y ~ C(day) + I(day^2):x", r"write \*\*"),
        ("y ~ I(x^2)", r"write \*\*"),
        ("y ~ np.log(x", "not closed"),
        ("y ~ `x", "not closed"),
        ("y ~ I(x +)", "cannot be parsed"),
        ("y ~ x z", "cannot be parsed"),
        ("y ~ I(g * 2)", "needs numbers"),
        ("y ~ I(poly(x, 1) + center(x))", "different shapes"),
        ("y ~ C(g, Treatment('d'))", "reference 'd' is not among"),
        ("y ~ C(g, levels=['a', 'b'])", "'c' is not among its levels"),
        ("C(g, levels=['a', 'b']) ~ x", "'c' is not among its levels"),
        ("C(h, Sum) ~ x", "only a predictor"),
    ],
)
def test_error_names_the_cause_without_ansi_escapes(formula, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_design(formula)
    assert "\x1b" not in str(caught.value)


@given(st.integers(-999_999, 999_999), st.integers(0, 12))
def test_float32_column_equals_its_decimal_literal(digits, decimal_count):
    literal = float(f"{digits}e-{decimal_count}")
    data = DATA.assign(dose=np.where(x > 5, literal, 1e6).astype(np.float32))
    for term in (f"I(dose == {literal})", f"I(dose <= {literal})", f"dose.isin([{literal}])"):
        assert_allclose(read_design(f"y ~ {term}", data).X.values[:, 0], x > 5)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("lookup(day)", np.array([5.0, 1, 7, 2])[DATA.day]),
        ("np.where(day.astype(str) == '1', 0, x)", np.where(DATA.day == 1, 0, x)),
        ("I((day & 1) == 1)", DATA.day % 2),
        ("when.isin(['2024-03-02'])", DATA.day == 1),
    ],
)
def test_integers_and_dates_keep_their_type(term, expected):
    design = read_design(f"y ~ {term}", context={"lookup": lambda k: np.array([5.0, 1, 7, 2])[k]})
    assert_allclose(design.X.values[:, 0], expected)
