"""Frames with categorical columns, against scikit-learn and statsmodels on indicator columns."""

import pickle
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxlr
from jaxlr.host.validation.categories import encode_training_frame, find_categorical_frame
from tests import analytic_reference
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data()
ROWS = np.arange(len(y))
FRAME = pd.DataFrame(
    {
        "size": pd.Categorical.from_codes(
            ROWS % 3 + 1, ["unused", "small", "medium", "large"], True
        ),
        "x": X[:, 0],
        "shop": pd.Categorical([f"s{index:02}" for index in ROWS * 7 % 11]),
    }
)
INDICATORS = np.c_[ROWS[:, None] % 3 == np.arange(3), X[:, 0], ROWS[:, None] * 7 % 11 == ROWS[:11]]
RIDGE_THETA = analytic_reference.compute_optimum(INDICATORS, y, 2.0)
RIDGE_PROBABILITIES = expit(INDICATORS @ RIDGE_THETA[1:] + RIDGE_THETA[0])
CONVERSIONS = {
    "pandas": lambda frame: frame,
    "arrow": pa.Table.from_pandas,
    "arrow-backed pandas": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda frame: pl.from_pandas(frame).with_columns(
        pl.col("size").cast(pl.String).cast(pl.Enum(FRAME["size"].cat.categories))
    ),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_penalized_fit_has_a_coefficient_for_every_level(name):
    model = jaxlr.fit(frame := CONVERSIONS[name](FRAME), y, l2=2)
    assert model.feature_names[:5] == [
        "size[small]",
        "size[medium]",
        "size[large]",
        "x",
        "shop[s00]",
    ]
    assert_allclose(model.theta, RIDGE_THETA, atol=1e-6)
    text_frame = FRAME.astype({"size": str, "shop": str}).iloc[:, ::-1]
    for new_frame in (frame, text_frame, pl.from_pandas(text_frame), pa.table(text_frame)):
        assert_allclose(model.predict_proba(new_frame)[:, 1], RIDGE_PROBABILITIES, atol=1e-6)
    assert model.predict_proba(frame[:0]).shape == (0, 2)


@pytest.mark.parametrize("has_intercept", [True, False])
def test_unpenalized_fit_matches_a_formula_in_statsmodels(has_intercept):
    data = FRAME.assign(y=y, size=FRAME["size"].cat.remove_unused_categories())
    expected = smf.logit(f"y ~ {has_intercept:d} + size + x + shop", data).fit(disp=0, tol=1e-12)
    model = jaxlr.fit(FRAME, y, intercept=has_intercept)
    inference = model.inference()
    assert_allclose(model.coef, expected.params[model.feature_names], atol=1e-7)
    assert_allclose(inference.stderr, expected.bse[inference.names], rtol=1e-6)
    interval = inference.predict_interval(FRAME[:2])
    assert_allclose(interval, expected.get_prediction(data[:2]).conf_int(), rtol=1e-6)
    reduced = smf.logit("y ~ size + x", data).fit(disp=0, tol=1e-12)
    assert_allclose(
        inference.lr_test("shop").statistic, 2 * (expected.llf - reduced.llf), rtol=1e-6
    )
    with pytest.raises(ValueError, match="fit_formula"):
        inference.marginal_effects()


def test_unseen_level_contributes_zero_only_under_a_penalty():
    model = jaxlr.fit(FRAME, y, l2={"shop": 2}, weights=(FRAME["shop"] != "s03").to_numpy())
    assert model.feature_names[:3] == ["size[T.medium]", "size[T.large]", "x"]
    assert "shop[s03]" not in model.feature_names
    rows = pd.DataFrame({"size": "small", "x": 2.0, "shop": ["new", "s03"]})
    assert_allclose(model.decision_function(rows), model.intercept + 2 * model.coef[2])
    with pytest.raises(ValueError, match="column 'size' has the level 'unused', which the fit"):
        model.predict(rows.assign(size="unused"))
    with pytest.raises(TypeError, match="3 has type number, but the fitted levels have type str"):
        model.predict(rows.assign(shop=3))
    with pytest.raises(TypeError, match="Pass a data frame with the columns 'size', 'x', 'shop'"):
        model.predict(np.zeros((1, len(model.coef))))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_missing_level_is_located(name):
    frame = FRAME.assign(shop=FRAME["shop"].where(ROWS != 7))
    with pytest.raises(ValueError, match="missing value in row 7, column 'shop'"):
        jaxlr.fit(CONVERSIONS[name](frame), y)


def make_frame(levels):
    return pd.DataFrame({"g": pd.Categorical.from_codes(ROWS % 3, levels)})


DATES = pd.date_range("2020", periods=3)


@pytest.mark.parametrize(
    ("levels", "column"),
    [
        (pd.Index([0.1, 0.2, 0.3], "float32"), pl.Series([0.1, 0.2, 0.3, 0.4])),
        ([0.1, 0.2, 0.3], pl.Series([0.1, 0.2, 0.3, 0.4], dtype=pl.Float32)),
        ([Decimal("0.1"), Decimal(2), Decimal("2.7")], pl.Series([0.1, 2, 2.7, 3])),
        (DATES, pl.Series([*DATES, datetime(2021, 1, 1)], dtype=pl.Datetime("ns"))),
    ],
)
def test_levels_match_in_another_storage(levels, column):
    model = jaxlr.fit(make_frame(levels), y, l2=1)
    expected = model.intercept + np.append(model.coef, 0)
    assert_allclose(model.decision_function(pl.DataFrame({"g": column})), expected)


@pytest.mark.parametrize("l2", [0, 1])
@pytest.mark.parametrize(
    ("levels", "new_levels"),
    [(DATES, DATES.tz_localize("UTC")), ([1, "a", 2.5], ["1", "a", "2.5"])],
)
def test_levels_of_another_kind_are_refused(levels, new_levels, l2):
    with pytest.raises(TypeError, match="Convert the column to their type"):
        jaxlr.fit(make_frame(levels), y, l2=l2).predict(make_frame(new_levels))


@pytest.mark.parametrize("function", [jaxlr.solve, lambda X, _: jaxlr.polynomial_features(X, 2)])
def test_array_functions_refuse_numeric_levels(function):
    with pytest.raises(TypeError, match="X has a categorical column"):
        function(make_frame([1, 2, 30]), y)


def test_estimator_inference_uses_the_fitted_levels():
    frame = make_frame(["z", "a", "m"])
    inference = jaxlr.LogisticRegression(alpha=0).fit(frame, y).inference(frame.astype(str), y)
    expected = smf.logit("y ~ g", frame.assign(y=y)).fit(disp=0, tol=1e-12)
    assert_allclose(inference.stderr, expected.bse[inference.names], rtol=1e-6)


def test_ambiguous_coefficient_names_are_refused():
    with pytest.raises(ValueError, match=r"two coefficients with the name 'shop\[s00\]'"):
        jaxlr.fit(FRAME.assign(**{"shop[s00]": 1.0}), y, l2=1)


@given(st.integers(0, 2**32), st.integers(1, 12), st.booleans())
def test_matrix_equals_get_dummies(seed, level_count, is_penalized):
    rng = np.random.default_rng(seed)
    levels = {name: pd.Categorical(rng.integers(level_count, size=20)) for name in "ab"}
    frame = pd.DataFrame({"x": rng.integers(-1, 2, 20), **levels})
    values = encode_training_frame(
        find_categorical_frame(frame), lambda _: np.full(3, is_penalized), True
    ).values
    expected = pd.get_dummies(frame, drop_first=not is_penalized).to_numpy(float)
    assert_array_equal(values if isinstance(values, np.ndarray) else values.toarray(), expected)


def test_path_and_estimator_match_the_fit():
    path = jaxlr.fit_path(FRAME, y, alphas=[2], l1_ratio=0)
    estimator = pickle.loads(pickle.dumps(jaxlr.LogisticRegression(alpha=2).fit(FRAME, y)))
    selector = jaxlr.LogisticRegressionCV(alphas=[2], scoring="roc_auc").fit(FRAME, y)
    assert estimator.coef_names_.tolist() == path.feature_names
    for model in (path[0], estimator, selector):
        assert_allclose(model.predict_proba(FRAME)[:, 1], RIDGE_PROBABILITIES, atol=1e-6)
    assert estimator.fit(X, y).predict(X).shape == y.shape


def test_levels_are_saved(tmp_path):
    jaxlr.fit(FRAME, y, l2=2).save(tmp_path / "model")
    for path in (tmp_path / "model", Path(__file__).parents[2] / "api" / "version3.jaxlr"):
        assert_allclose(jaxlr.load(path).predict_proba(FRAME)[:, 1], RIDGE_PROBABILITIES, atol=1e-6)
