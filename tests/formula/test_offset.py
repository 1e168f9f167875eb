"""Offsets at prediction: as an argument, as a named column and as offset(...) in a formula."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from tests.api.test_serialization import rewrite_header
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.formula import helpers
from tests.formula.test_fit_formula import DATA

X, y = make_well_conditioned_data()
OFFSET = np.linspace(-3, -2, len(y))


def test_offset_is_required_after_fitting_loading_and_unpickling(tmp_path):
    model = jaxlr.fit(X, y, offset=OFFSET)
    model.save(tmp_path / "model")
    expected = model.intercept + X @ model.coef
    for restored in (model, jaxlr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for method in (restored.predict, restored.predict_proba, restored.decision_function):
            with pytest.raises(ValueError, match="offset=0"):
                method(X)
        for offset in (0, 1.5, OFFSET):
            assert_allclose(restored.decision_function(X, offset=offset), expected + offset)


def test_scalar_offset_is_broadcast_over_classes():
    features, labels = make_multiclass_data()
    model = jaxlr.fit(features, labels)
    expected = model.intercept + features @ model.coef.T + 2
    assert_allclose(model.decision_function(features, offset=2), expected)


def test_formula_reads_a_named_offset_and_requires_an_unnamed_one():
    data = DATA.assign(shift=OFFSET)
    named = jaxlr.fit_formula("y ~ a + b + site", data, offset="shift")
    unnamed = jaxlr.fit_formula("y ~ a + b + site", data, offset=OFFSET)
    assert_allclose(named.decision_function(data), named.decision_function(DATA, offset=0) + OFFSET)
    with pytest.raises(ValueError, match="offset=0"):
        unnamed.predict(data)
    with pytest.raises(ValueError, match="'shift'"):
        named.predict(DATA)


def test_pickle_without_has_offset_predicts():
    model = jaxlr.fit(X, y)
    del vars(model)["has_offset"]
    restored = pickle.loads(pickle.dumps(model))
    assert_allclose(restored.decision_function(X), model.intercept + X @ model.coef)


FRAME = helpers.DATA
x, z, w, off = (FRAME[name].to_numpy() for name in ("x", "z", "w", "off"))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("x + offset(log(w))", np.log(w)),
        ("offset(off) + x + offset(np.log(w / 10))", off + np.log(w / 10)),
        ("x + offset(-x)", -x),
        ("x + offset(2)", 2),
    ],
)
def test_offset_terms_are_summed_in_the_fit_and_at_prediction(terms, expected, tmp_path):
    design = helpers.read_design(f"y ~ {terms}")
    assert design.X.names == design.source.design_spec.variables == ["x"]
    assert_allclose(design.offset, expected)
    for model in helpers.make_copies(helpers.make_model(f"y ~ {terms}"), tmp_path):
        assert_allclose(model.predict(FRAME[3:5]), (x + expected)[3:5])
        assert_allclose(model.predict({"x": x}, offset=0), x)
        assert model.predict(FRAME[:0]).shape == (0,)


def test_offset_term_equals_the_offset_argument_in_a_fit():
    data = DATA.assign(exposure=np.exp(OFFSET))
    actual = jaxlr.fit_formula("y ~ a + b + site + offset(log(exposure))", data)
    expected = jaxlr.fit_formula("y ~ a + b + site", data, offset=OFFSET)
    assert_allclose(actual.theta, expected.theta)
    assert_allclose(actual.predict_proba(data), expected.predict_proba(data, offset=OFFSET))


def test_offset_term_alone_leaves_the_intercept():
    design = helpers.read_design("y ~ offset(off)")
    assert design.intercept
    assert design.X.values.shape == (len(FRAME), 0)


def test_row_with_a_missing_offset_variable_is_dropped():
    data = FRAME.assign(w=FRAME.w.mask(FRAME.index < 2))
    with pytest.raises(ValueError, match="missing values in column 'w'"):
        helpers.read_design("y ~ x + offset(log(w))", data)
    assert_allclose(helpers.read_design("y ~ offset(log(w))", data, "drop").offset, np.log(w[2:]))
    with pytest.raises(ValueError, match=r"offset\(log\(w\)\) is -inf in row 5"):
        helpers.read_design("y ~ offset(log(w))", data.assign(w=data.w * (data.index != 5)), "drop")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x:offset(z)", "can only be added"),
        ("x * offset(z)", "can only be added"),
        ("x - offset(z)", "can only be added"),
        ("I(2 * offset(z))", "whole term"),
        ("offset(x, z)", "one argument"),
        ("offset(g)", "requires numeric columns"),
        ("offset(C(w))", "one number for each row"),
        ("offset(poly(x, 2))", "one number for each row"),
        ("offset(center(z))", "from other rows"),
        ("offset(z - z.mean())", "from other rows"),
    ],
)
def test_unsupported_offset_term_raises_with_the_cause(terms, message):
    with pytest.raises((ValueError, TypeError), match=message):
        helpers.read_design(f"y ~ {terms}")


def test_offset_term_with_an_offset_argument_raises():
    with pytest.raises(ValueError, match=r"remove offset= .* offset\(column\)"):
        helpers.read_design("y ~ x + offset(z)", offset="off")


def test_context_function_named_offset_is_a_predictor():
    design = helpers.read_design("y ~ offset(z)", context={"offset": np.tanh})
    assert design.offset is None
    assert_allclose(design.X.values[:, 0], np.tanh(z))


def test_offset_term_that_runs_code_requires_trust_and_its_context(tmp_path):
    context, path = {"halve": lambda values: values / 2}, tmp_path / "model"
    helpers.make_model("y ~ x + offset(halve(z))", context=context).save(path)
    with pytest.raises(ValueError, match="would run code"):
        jaxlr.load(path, context=context)
    assert_allclose(jaxlr.load(path, trusted=True, context=context).predict(FRAME), x + z / 2)


def test_offset_term_that_exceeds_a_limit_requires_trust(tmp_path):
    def replace_offset(header):
        header["formula"]["offset"]["dict"][0] = ["expression", "z.isin(range(10 ** 6))"]

    helpers.make_model("y ~ x + offset(z)").save(tmp_path / "model")
    rewrite_header(tmp_path / "model", replace_offset)
    with pytest.raises(ValueError, match="too much time or memory"):
        jaxlr.load(tmp_path / "model")
