"""Frames with categorical columns in `fit_batches`."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlr
from tests import analytic_reference
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data(0, 1000, 4)
COLORS = np.repeat(["red", "blue", "green", "cyan"], 250)
CONVERTERS = {
    "pandas": lambda x, colors: pd.DataFrame({"x": x, "color": pd.Categorical(colors)}),
    "polars": lambda x, colors: pl.DataFrame(
        {"x": x, "color": pl.Series(colors.tolist(), dtype=pl.Categorical)}
    ),
    "arrow": lambda x, colors: pa.table(
        {"x": x, "color": pa.array(colors.tolist(), pa.string()).dictionary_encode()}
    ),
}


def make_frame(colors, categories=None, is_ordered=False):
    levels = pd.Categorical(colors, categories, is_ordered)
    return pd.DataFrame({"x": X[: len(colors), 0], "color": levels})


@given(
    st.integers(0, 10**6),
    st.lists(st.integers(0, 1000), max_size=4),
    st.sampled_from(list(CONVERTERS)),
)
def test_levels_are_those_of_all_batches(seed, splits, library):
    colors = np.roll(COLORS, seed)
    batches = [
        (CONVERTERS[library](X[rows, 0], colors[rows]), y[rows])
        for rows in np.split(np.arange(1000), sorted(splits))
    ]
    model = jaxlr.fit_batches(lambda: batches)
    assert model.feature_names == ["x", "color[T.cyan]", "color[T.green]", "color[T.red]"]
    design = np.column_stack([X[:, 0], colors[:, None] == ["cyan", "green", "red"]])
    assert_allclose(model.theta, analytic_reference.compute_optimum(design, y), atol=1e-6)


@pytest.mark.extended
def test_many_levels_match_statsmodels_and_are_saved(tmp_path):
    frame = pd.DataFrame({"x": X[:, 0], "group": np.arange(1000) // 25})
    expected = smf.logit("y ~ x + C(group)", frame.assign(y=y)).fit(disp=False)

    def make_batches():
        for index, rows in enumerate(np.split(np.arange(1000), 5)):
            yield frame.iloc[rows, :: (-1) ** index].astype({"group": "category"}), y[rows]

    for _ in range(2):
        model = jaxlr.fit_batches(make_batches, checkpoint=tmp_path / "checkpoint")
    assert_allclose(model.inference().stderr[2:], expected.bse.iloc[1:-1], rtol=1e-6)
    model.save(tmp_path / "model")
    loaded = jaxlr.load(tmp_path / "model")
    assert_allclose(loaded.predict_proba(frame)[:, 1], expected.predict(), atol=1e-6)


@pytest.mark.extended
def test_penalized_column_has_every_level_of_positive_weight():
    weights = 1.0 * (COLORS != "green")
    batches = [
        (CONVERTERS["pandas"](X[rows, 0], COLORS[rows]), y[rows], weights[rows])
        for rows in np.split(np.arange(1000), 4)
    ]
    model = jaxlr.fit_batches(lambda: batches, l2={"color": 2.0})
    assert model.feature_names == ["x", "color[blue]", "color[cyan]", "color[red]"]
    design = np.column_stack([X[:, 0], COLORS[:, None] == ["blue", "cyan", "red"]])
    expected = analytic_reference.compute_optimum(design, y, [0, 2, 2, 2], weights)
    assert_allclose(model.theta, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("orders", "expected"),
    [(["dcab", "dcab"], "cab"), (["dca", "ab"], "cab"), (["dca", "bc"], "bcd")],
)
def test_declared_order_is_kept_if_it_is_unique(orders, expected):
    batches = [(make_frame(np.resize([*order], 500), [*order]), y[:500]) for order in orders]
    names = jaxlr.fit_batches(lambda: batches).feature_names
    assert names[1:] == [f"color[T.{level}]" for level in expected]


def make_source_with_new_level():
    pass_counter = itertools.count()
    return lambda: [(make_frame(["a", "b", f"c{next(pass_counter)}"]), [0, 1, 0])]


FIRST_BATCH = (make_frame(["a", "b"], ["b", "a"], True), [0, 1])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: [FIRST_BATCH, (make_frame(["a", None]), [0, 1])], "batch 1 .* missing value"),
        (lambda: [FIRST_BATCH, (X, y)], "batch 1 .* data frame in every batch"),
        (lambda: [FIRST_BATCH, (FIRST_BATCH[0].assign(z=1), [0, 1])], "same columns"),
        (lambda: [FIRST_BATCH, (make_frame(["a", "b"], None, True), [0, 1])], "conflicting"),
        (lambda: [(pd.DataFrame({"x": [0], "color": [1]}), [0]), FIRST_BATCH], "first batch"),
        ((lambda batches: lambda: batches)(iter([FIRST_BATCH])), "only once"),
        (make_source_with_new_level(), "changed between passes"),
    ],
)
def test_invalid_categorical_batches_raise(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxlr.fit_batches(source)
