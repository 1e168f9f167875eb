"""`fit_formula` against fits of explicitly constructed design matrices."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlr
from tests import analytic_reference
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data()
rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": np.where(y, "yes", "no"),
        "a": X[:, 0],
        "b": np.exp(X[:, 1]),
        "week": rng.integers(0, 100, 300).astype(np.int8),
        "site": rng.choice(["north", "east", "south"], 300),
        "flag": X[:, 2] > 0,
        "two words": X[:, 3],
    }
)
a, b, week, site = (DATA[name].to_numpy() for name in ("a", "b", "week", "site"))
CONVERTERS = [
    pd.DataFrame,
    pl.from_pandas,
    pa.table,
    pd.DataFrame.convert_dtypes,
    lambda d: d.set_index(d.index % 3),
]


@pytest.mark.parametrize("convert", CONVERTERS)
def test_each_table_type_matches_the_explicit_design(convert):
    model = jaxlr.fit_formula("y ~ site + I(week**2) + a:flag", convert(DATA))
    design = np.column_stack(
        [site == "north", site == "south", week.astype(float) ** 2, a * DATA["flag"]]
    )
    theta = analytic_reference.compute_optimum(design, y)
    assert_allclose(model.theta, theta)
    assert_allclose(model.decision_function(convert(DATA.iloc[:1, 1:])), theta @ [1, *design[0]])
    assert "y = 'yes'" in str(model.summary())


def test_first_category_is_the_reference_and_unused_categories_are_dropped():
    levels = ["south", "west", "north", "east"]
    for data in (
        DATA.astype({"site": pd.CategoricalDtype(levels)}),
        pl.from_pandas(DATA).cast({"site": pl.Enum(levels)}),
    ):
        names = jaxlr.fit_formula("y ~ site + a + b", data).feature_names
        assert names[:2] == ["site[T.north]", "site[T.east]"]


def test_transforms_use_their_training_state_at_prediction():
    model = jaxlr.fit_formula(
        "y ~ bs(a, df=4) + poly(b, 2) + scale(`two words`) + C(week % 2)", DATA
    )
    assert_allclose(model.predict_proba(DATA[3:5]), model.predict_proba(DATA)[3:5])
    assert model.predict_proba(DATA[:0]).shape == (0, 2)


def test_missing_values_raise_or_are_dropped_from_every_argument():
    data = DATA.assign(w=week % 3 + 1.0, shift=b / 4, unused=np.nan, id=week // 10)
    incomplete = data.assign(a=data["a"].mask(data.index < 3), w=data["w"].mask(data.index == 3))
    options = {"weights": "w", "offset": "shift"}
    with pytest.raises(ValueError, match=r"columns 'a', 'w', in 4 of 300 rows"):
        jaxlr.fit_formula("y ~ a + site + b", incomplete, **options)
    model = jaxlr.fit_formula(
        "y ~ a + site + b", incomplete, missing="drop", groups="id", **options
    )
    design = np.column_stack([a, site == "north", site == "south", b]).astype(float)[4:]
    complete = data[4:]
    expected = jaxlr.fit(design, y[4:], weights=complete["w"], offset=complete["shift"])
    assert model.dropped_rows == 4
    assert "4 dropped" in str(model.summary())
    assert_allclose(
        model.predict_proba(complete), expected.predict_proba(design, offset=complete["shift"])
    )
    for groups in (None, "id", data["id"], complete["id"]):
        assert_allclose(
            model.inference(groups=groups).cov, expected.inference(groups=complete["id"]).cov
        )


def test_marginal_effect_includes_every_term_of_the_variable():
    inference = jaxlr.fit_formula("y ~ week + I(week**2) + np.log(b) * flag", DATA).inference()
    w, flag = week.astype(float), DATA["flag"].to_numpy()

    def compute_effects(t):
        def compute_mean(flag):
            return expit(
                t[0] + t[1] * w + t[2] * w**2 + (t[3] + t[5] * flag) * np.log(b) + t[4] * flag
            )

        dp_dz = compute_mean(flag) * (1 - compute_mean(flag))
        week_effect, b_effect = dp_dz * (t[1] + 2 * t[2] * w), dp_dz * (t[3] + t[5] * flag) / b
        return np.mean([week_effect, b_effect, compute_mean(1) - compute_mean(0)], axis=1)

    theta, steps = inference.estimate, np.diag(1e-5 * inference.stderr)
    jacobian = np.array(
        [(compute_effects(theta + h) - compute_effects(theta - h)) / (2 * h.sum()) for h in steps]
    )
    actual = inference.marginal_effects()
    assert actual.names == ["week", "b", "flag"]
    assert_allclose(actual.estimate, compute_effects(theta), rtol=1e-6)
    assert_allclose(actual.cov, jacobian.T @ inference.cov @ jacobian, rtol=1e-5)


def test_term_test_includes_every_column_of_a_factor():
    inference = jaxlr.fit_formula("y ~ a + b + site", DATA).inference()
    reduced = jaxlr.fit_formula("y ~ a + b", DATA).inference()
    assert_allclose(inference.lr_test()["site"][:2], [reduced.deviance - inference.deviance, 2])
    assert inference.wald_test("site") == inference.wald_test(np.eye(5)[3:])


@pytest.mark.parametrize(
    ("formula", "use_model", "message"),
    [
        ("y ~ a + b + site", lambda m: m.predict(DATA.assign(site="mars")), "level 'mars'"),
        ("y ~ a + b + C(site)", lambda m: m.predict(DATA.assign(site="mars")), "level 'mars'"),
        ("y ~ a + b + site", lambda m: m.predict(DATA.drop(columns="b")), "column 'b'"),
        ("y ~ a + b + site", lambda m: m.predict(DATA.assign(site=None)), "missing values"),
        ("y ~ I(a - a.mean()) + b + site", lambda m: m.predict(DATA), "center"),
        (
            "y ~ I(a > 0) + b + site",
            lambda m: m.inference().marginal_effects(),
            "differentiable in 'a'",
        ),
        ("y ~ np.log(a)", None, r"np.log\(a\)"),
        ("y ~ I(a > a.median()) + b + site", lambda m: m.predict(DATA), "center"),
        ("y ~ np.sqrt(count) + b + site", lambda m: m.inference().marginal_effects(), "unbounded"),
        ("y ~ a + Intercept", None, "two columns the name"),
        ("y ~ height", None, "'height'"),
        ("y + a ~ b", None, "cbind"),
        ("a + b", None, "one outcome"),
        ("y ~ a +", None, "cannot be parsed"),
    ],
)
def test_invalid_formula_or_data_raises_with_the_cause(formula, use_model, message):
    with pytest.raises(ValueError, match=message):
        use_model(jaxlr.fit_formula(formula, DATA.assign(count=week % 5, Intercept=b)))


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(flag + (a > 0))", 1.0 * DATA["flag"] + (a > 0)),
        ("np.exp(-flag)", np.exp(-1.0 * DATA["flag"])),
        ("I(flag & ~(a > 0))", DATA["flag"] & (a <= 0)),
        ("I(week**12)", week.astype(float) ** 12),
        ("scale(`two-words`)", (b - b.mean()) / b.std(ddof=1)),
        ("center(center)", a - a.mean()),
        ("center(Q('two-words'))", b - b.mean()),
    ],
)
def test_boolean_integer_and_quoted_terms_match_the_explicit_design(term, values):
    data = DATA.assign(**{"two-words": b, "center": a})
    model = jaxlr.fit_formula(f"y ~ C(week > 50) + scale(`two words`) + I(a * b) + {term}", data)
    others = np.column_stack([week > 50, X[:, 3], a * b])
    design = np.column_stack([others, values / np.std(values)]).astype(float)
    assert_allclose(
        model.decision_function(data),
        analytic_reference.add_intercept_column(design)
        @ analytic_reference.compute_optimum(design, y),
    )


def test_boolean_and_integer_columns_are_interchangeable_at_prediction():
    tables = DATA, DATA.astype({"flag": int})
    for fitted, new in (tables, tables[::-1]):
        model = jaxlr.fit_formula("y ~ C(flag) + a + site", fitted)
        assert_allclose(model.predict_proba(new), model.predict_proba(fitted))


def test_integer_weights_on_cbind_equal_repeated_rows():
    data = DATA.assign(s=week % 4, f=1 + week % 3, w=np.arange(300) % 3)
    formula = "cbind(s, f) ~ a + b + site"
    repeated = jaxlr.fit_formula(formula, data.loc[data.index.repeat(data["w"])]).inference()
    weighted = jaxlr.fit_formula(formula, data, weights="w").inference(cov="model")
    assert_allclose(weighted.loglik, repeated.loglik)
