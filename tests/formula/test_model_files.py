"""Earlier format versions open, and an edited file neither runs code nor exhausts the process."""

import json
import pickle
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests.api.test_serialization import rewrite_header
from tests.formula.helpers import DATA, make_model

DIRECTORY = Path(__file__).parent
# The fixtures are exact linear fits, with x = 1..60 and the offset column "off", of
#   y = 1 + 2 center(center(x)**2) + 3 (grade >= mid) + 5 (email == none) + 7 (code == 20)
#       + 11 flag + 13 (bins == (3, 6]) + 17 last_term + off.
# Never regenerate them: each was written by the release of its format version.
NEW_ROWS = pd.DataFrame(
    {
        "x": [30.5, 40.5],
        "grade": ["low", "high"],
        "email": ["new@example.org", "none"],
        "code": [10.0, 20.0],
        "flag": [0, 1],
        "bins": pd.cut([1, 5], [0, 3, 6]),
        "off": [0.25, 0.5],
        "a b": [0.0, 1.0],
        "when": pd.to_datetime(["2024-02-29 23:00", "2024-03-01 23:00"], utc=True),
    }
)
EXPECTED = 1 + 2 * (np.array([0, 100]) - (60**2 - 1) / 12) + [0.25, 3 + 5 + 7 + 11 + 13 + 17.5]


def test_version_1_file_and_pickle_predict_and_save_without_unneeded_values(tmp_path):
    """The last term is exp10(`a b`), which version 1 computed as a tenth power."""
    unpickled = pickle.loads((DIRECTORY / "version1_transforms.pickle").read_bytes())
    for model in (jaxlr.load(DIRECTORY / "version1_transforms.jaxlr"), unpickled):
        assert_allclose(model.predict(NEW_ROWS), EXPECTED)
        model.save(tmp_path / "model")
        assert b"@example.org" not in (tmp_path / "model").read_bytes()
        assert_allclose(jaxlr.load(tmp_path / "model").predict(NEW_ROWS), EXPECTED)


def test_version_2_file_predicts():
    """The last term is C(when), with midnight in Paris on 1 and 2 March 2024 as its levels."""
    model = jaxlr.load(DIRECTORY.parent / "api" / "version2.jaxlr")
    assert_allclose(model.predict(NEW_ROWS), EXPECTED)
    assert model.has_offset


def write_edited_model(path, expression, state=None, levels=None, factor_count=1):
    """Write a model of x and g whose first term is replaced."""

    def replace_term(header):
        formula = header["formula"]
        expressions = [expression + " " * index for index in range(factor_count)]
        formula["terms"][1] = [{"tuple": [text, "python"]} for text in expressions]
        if state is not None:
            formula["state"] = {"dict": [[expression, {"dict": [[0, {"dict": [*state.items()]}]]}]]}
        if levels is not None:
            formula["levels"]["dict"] += [[text, levels] for text in expressions]

    make_model("y ~ x + g").save(path)
    rewrite_header(path, replace_term)


@pytest.mark.parametrize("version", [1, 2])
def test_expression_that_is_code_after_rescanning_does_not_run(version, tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "model"
    payload = f"__import__('os').mkdir({str(marker)!r})"
    expression = r"""['\x5c', '\x60', "'\x60', """ + payload + """] and _78_#"]"""
    if version == 1:
        path.write_bytes((DIRECTORY.parent / "api" / "version1.jaxlr").read_bytes())
        factor = {"tuple": [expression, "python"]}
        rewrite_header(path, lambda header: header["formula"]["terms"].__setitem__(1, [factor]))
    else:
        write_edited_model(path, expression)
    with pytest.raises(ValueError):
        jaxlr.load(path).predict(DATA[:4])
    assert not marker.exists()


SPLINE_STATE = {"lower_bound": 0, "upper_bound": 9, "knots": [0, 0, 9, 9]}


@pytest.mark.parametrize(
    ("expression", "edits"),
    [
        ("I(x + 9 ** 9 ** 9)", {}),
        ("I(x + (1 << 10 ** 10))", {}),
        ("I(x + np.left_shift(C(1), 10 ** 10))", {}),
        ("I(g == 'a' * 10 ** 9)", {}),
        ("I(np.multiply(g, 10 ** 9) == g)", {}),
        ("I(g == '%999999999d' % 1)", {}),
        ("x.isin([0] * 10 ** 9)", {}),
        ("x.isin(range(10 ** 10))", {}),
        ("x.isin(range(abs(10 ** 10)))", {}),
        ("poly(x, 10 ** 8, raw=True)", {}),
        ("poly(poly(poly(x, 900, True), 900, True), 900, True)", {}),
        ("bs(x, df=10 ** 8)", {}),
        ("bs(x, degree=10 ** 9)", {"state": SPLINE_STATE}),
        ("cr(x)", {"state": SPLINE_STATE | {"knots": list(range(30_000))}}),
        ("center(x)", {"state": {"ddof": 1, "center": [[0]] * 1000, "scale": [[[1]]] * 1000}}),
        ("center(x)", {"state": {}}),
        ("C(g, Helmert)", {"levels": ["a", "b", "c", *range(30_000)]}),
        ("C(g, [range(30000), range(30000), range(30000)])", {"levels": list("abc")}),
        ("C(g)", {"levels": ["a", "b", "c", *range(100)], "factor_count": 5}),
        ("C(x > 5)", {"levels": [False, True], "factor_count": 30}),
        ("C(g)", {"factor_count": 30}),
        ("-" * 5000 + "x", {}),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_expensive_expression_is_refused_quickly(expression, edits, tmp_path):
    write_edited_model(tmp_path / "model", expression, **edits)
    start_time = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, TypeError)):
            jaxlr.load(tmp_path / "model").predict(DATA)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6
    assert time.process_time() - start_time < 2


@pytest.mark.parametrize("member", [np.empty((0, 10**12)), np.array(["1", "2", "3"])])
def test_array_of_the_wrong_type_or_shape_is_refused(member, tmp_path):
    make_model("y ~ x + g").save(tmp_path / "model")
    with np.load(tmp_path / "model") as archive:
        members = dict(archive)
    assert json.loads(members["header"].tobytes())["version"] == 3
    np.savez(tmp_path / "edited.npz", **members | {"coef": member})
    with pytest.raises(ValueError, match="wrong type or shape"):
        jaxlr.load(tmp_path / "edited.npz")


@pytest.mark.parametrize(
    "terms",
    [
        "bs(x, df=6):bs(z, df=6):g + C(site, Helmert) * h",
        "(g + h + C(code) + C(day) + I(x > 5))**5",
        "cr(x, df=5, constraints='center') + scale(bs(z, knots=[-1] + [np.log(2)]))",
        "C(day, contr.custom([[1], [0], [0], [-1]]), levels=range(4)) + poly(x, 1 + 1, raw=True)",
    ],
)
def test_large_ordinary_formula_loads_without_trust(terms, tmp_path):
    model = make_model(f"y ~ {terms}")
    model.save(tmp_path / "model")
    assert_allclose(jaxlr.load(tmp_path / "model").predict(DATA[:3]), model.predict(DATA)[:3])


def test_many_high_order_interactions_require_trust(tmp_path):
    def add_terms(header):
        formula = header["formula"]
        for term in range(3):
            expressions = [f"C(x > {term}.{index})" for index in range(8)]
            formula["terms"].append([{"tuple": [text, "python"]} for text in expressions])
            formula["levels"]["dict"] += [[text, [False, True]] for text in expressions]

    make_model("y ~ x + g").save(tmp_path / "model")
    rewrite_header(tmp_path / "model", add_terms)
    with pytest.raises(ValueError, match=r"high-order interactions.*trusted=True"):
        jaxlr.load(tmp_path / "model")
