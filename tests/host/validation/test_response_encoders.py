"""The encoding of y for each family. No test here compiles a program."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxlr.host.datasets.in_memory import read_in_memory
from jaxlr.host.validation.fit_arguments import ModelArguments
from tests.family_reference import GAMMA

X = np.ones((300, 1))
CODES = np.arange(300) % 3
LEVELS = ["low", "medium", "high"]
LABELS = np.array(LEVELS)[CODES]
ORDERED = pd.Categorical(LABELS, ["unused", *LEVELS], ordered=True)


def read_dataset(y, family, weights=None, **options):
    return read_in_memory(X, y, ModelArguments(family, **options), weights)[0]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (9 * CODES - 7, [-7, 2, 11]),
        (CODES / 2, [0, 0.5, 1]),
        (ORDERED, LEVELS),
        (pd.DataFrame({"y": ORDERED}), LEVELS),
        (pa.array(ORDERED), LEVELS),
        (pl.Series(LABELS, dtype=pl.Enum(LEVELS)), LEVELS),
        (pd.Categorical(CODES, [2, 0, 1]), [0, 1, 2]),
        (pd.Categorical.from_codes(CODES, list("abc"), ordered=True), list("abc")),
        (pd.Categorical(CODES), [0, 1, 2]),
    ],
)
def test_ordinal_classes_have_the_stated_order(y, classes):
    dataset = read_dataset(y, "ordinal")
    assert dataset.classes.tolist() == classes
    assert_array_equal(dataset.y, CODES)


def test_ordinal_class_of_zero_weight_is_dropped():
    dataset = read_dataset(ORDERED, "ordinal", CODES != 1)
    assert dataset.classes.tolist() == ["low", "high"]
    assert_array_equal(dataset.y[CODES != 1], CODES[CODES != 1] // 2)


@pytest.mark.parametrize(("family", "y"), [("poisson", CODES / 2), (GAMMA, CODES - 1.5)])
def test_numeric_response_is_passed_unchanged(family, y):
    dataset = read_dataset(y, family)
    assert dataset.classes is None
    assert_array_equal(dataset.y, y)


def replace_row_7(value):
    return np.where(np.arange(300) == 7, value, CODES / 2)


@pytest.mark.parametrize(
    ("family", "y", "options", "message"),
    [
        ("ordinal", LABELS, {}, "no stated order.*ordered=True"),
        ("ordinal", pd.Categorical(LABELS), {}, "no stated order"),
        ("ordinal", pl.Series(LABELS, dtype=pl.Categorical), {}, "no stated order"),
        ("ordinal", np.linspace(0, 1, 300), {}, '300 classes.*family="gaussian"'),
        ("ordinal", replace_row_7(np.nan), {}, "missing value.*row 7"),
        ("ordinal", np.ones(300), {}, "one class"),
        ("ordinal", CODES, {"intercept": False}, "thresholds are its intercepts"),
        ("ordinal", CODES, {"init": np.zeros(3)}, "strictly increasing thresholds"),
        ("poisson", replace_row_7(-2), {}, r"negative in row 7 \(-2\)"),
        ("poisson", np.zeros(300), {}, "0 in every row"),
        ("poisson", CODES, {"weights": CODES == 0}, "0 in every row of positive weight"),
        ("probit", replace_row_7(1.5), {}, r"value 1\.5 in row 7"),
        ("cloglog", CODES, {}, "cloglog family needs two"),
        ("probit", CODES > 0, {"firth": True}, "binomial family"),
        (GAMMA, replace_row_7(np.inf), {}, "infinite value.* 7"),
    ],
)
def test_invalid_response_raises(family, y, options, message):
    with pytest.raises(ValueError, match=message):
        read_dataset(y, family, **options)
