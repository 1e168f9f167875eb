import json
import pickle
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxlr
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.family_reference import GAMMA
from tests.formula.test_fit_formula import DATA

X, y = make_well_conditioned_data()
FRAME = pd.DataFrame(X, columns=["a", 2, ("b", 1), "é"])
BINNED = DATA.assign(site=pd.cut(DATA["a"], [-9, 0, 9]))
FORMULA = "y ~ bs(a, df=4) + poly(b, 2) + C(site, Treatment('north'))"
FORMULA += " + np.log1p(week) + scale(`two words`)"
ORDERED_LABELS = pd.cut(
    X[:, 0] + 2 * y + np.sin(np.arange(300)), [-9, 0, 1, 9], labels=["low", "medium", "high"]
)
FITS = {
    "array": (lambda: jaxlr.fit(X, y > 0), X),
    "frame": (lambda: jaxlr.fit(FRAME, np.where(y, "x", "o"), l2=1), FRAME.iloc[:, ::-1]),
    "multinomial": (lambda: jaxlr.fit(*make_multiclass_data()), X),
    "gaussian": (lambda: jaxlr.fit(X, y, family="gaussian", intercept=False), X),
    "ordinal": (lambda: jaxlr.fit(X, ORDERED_LABELS, family="ordinal"), X),
    "formula": (lambda: jaxlr.fit_formula(FORMULA, DATA), DATA[:9]),
    "intervals": (lambda: jaxlr.fit_formula("y ~ site + b + week + flag", BINNED), BINNED),
}


def rewrite_header(path, edit_header):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].tobytes())
    edit_header(header)
    with path.open("wb") as file:
        np.savez(file, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


@pytest.mark.parametrize(("fit_model", "new_rows"), FITS.values(), ids=FITS)
def test_saved_or_pickled_model_predicts_identically(fit_model, new_rows, tmp_path):
    model, path = fit_model(), tmp_path / "model"
    model.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert max(path.stat().st_size, len(pickle.dumps(model))) < 5000  # The rows take 9,600 bytes.
    for copy in (jaxlr.load(path), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.decision_function(new_rows), model.decision_function(new_rows))
        assert_array_equal(copy.predict(new_rows), model.predict(new_rows), strict=True)
        assert repr(copy) == repr(model)
        assert "No standard errors" in str(copy.summary())


def test_ordinal_model_keeps_its_thresholds(tmp_path, x64):
    FITS["ordinal"][0]().save(tmp_path / "model")
    model = jaxlr.load(tmp_path / "model")
    cumulative = expit(model.thresholds - (X @ model.coef)[:, None])
    expected = np.diff(cumulative, axis=1, prepend=0, append=1)
    assert_allclose(model.predict_proba(X), expected, atol=1e-14)
    assert_allclose(model.to_solution().predict_proba(X), expected, atol=1e-14)
    assert_array_equal(model.predict(X), np.array(["low", "medium", "high"])[expected.argmax(1)])
    assert model.summary().names[:3] == ["low|medium", "medium|high", "x0"]


def test_pickle_with_no_thresholds_can_be_saved(tmp_path):
    model = jaxlr.fit(X, y)
    del model.__dict__["thresholds"]
    pickle.loads(pickle.dumps(model)).save(tmp_path / "model")
    assert jaxlr.load(tmp_path / "model").thresholds is None


def test_custom_family_must_be_passed_to_load(tmp_path):
    path, model = tmp_path / "model", replace(jaxlr.fit(X, y), family=GAMMA, classes=None)
    model.save(path)
    equivalent = jaxlr.Family(loss=lambda z, y: y / jnp.exp(z) + z - jnp.log(y), mean=jnp.exp)
    expected = np.exp(model.intercept + X @ model.coef)
    assert_allclose(jaxlr.load(path, family=equivalent).predict(X), expected, rtol=1e-14)
    with pytest.raises(ValueError, match="family=None"):
        jaxlr.load(path)
    for other in (replace(GAMMA, mean=jnp.expm1), replace(GAMMA, loss=jnp.add)):
        with pytest.raises(ValueError, match="other values"):
            jaxlr.load(path, family=other)
    with pytest.raises(TypeError, match=r"must be a jaxlr\.Family"):
        jaxlr.load(path, family="poisson")
    jaxlr.fit(X, y).save(path)
    with pytest.raises(ValueError, match="built-in family 'binomial'"):
        jaxlr.load(path, family=GAMMA)


def test_version_1_file_is_loaded():
    """The file holds "y ~ center(x) + C(g)", fitted to x = 1..6 and g = a, b, a, b, a, b."""
    model = jaxlr.load(Path(__file__).parent / "version1.jaxlr")
    new_rows = pd.DataFrame({"x": [3.5, 4.5], "g": ["a", "b"]})
    assert_allclose(model.predict(new_rows), [7, 7 + 2 + 10])  # y was 2 x + 10 (g == b).


def test_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    model, path = jaxlr.fit(X, y), tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr(np, "savez", lambda file, **_: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_newer_truncated_or_foreign_file_is_refused(tmp_path):
    path = tmp_path / "model"
    jaxlr.fit(X, y).save(path)
    valid_content = path.read_bytes()
    rewrite_header(path, lambda header: header.update(version=4))
    with pytest.raises(ValueError, match="Upgrade"):
        jaxlr.load(path)
    np.savez(tmp_path / "other.npz", X=X)
    other_formats = [pickle.dumps(X), (tmp_path / "other.npz").read_bytes()]
    for content in [
        *other_formats,
        *(valid_content[:size] for size in range(0, len(valid_content), 97)),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a jaxlr model"):
            jaxlr.load(path)


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').getpid()",
        "I(a.to_csv('out'))",
        "np.load('file', allow_pickle=True)",
        "I([print(1) for _ in a])",
        "I(np.log.__class__)",
        "C(a, print)",
        "np.log(a, b)",
        "center(a, _state=b)",
        """center(a + ('") or print(1) or ("' == 1))""",
        "I((lambda: 1)())",
    ],
)
def test_formula_with_code_requires_trusted(code, tmp_path):
    path = tmp_path / "model"
    jaxlr.fit_formula("y ~ a + b + site", DATA).save(path)
    rewrite_header(
        path, lambda header: header["formula"]["terms"].append([{"tuple": [code, "python"]}])
    )
    with pytest.raises(ValueError, match="trusted=True"):
        jaxlr.load(path)


def test_formula_with_a_user_function_requires_context(tmp_path):
    context, path = {"cube": lambda x: x**3}, tmp_path / "model"
    model = jaxlr.fit_formula("y ~ cube(a) + b + site", DATA, context=context)
    model.save(path)
    with pytest.raises(ValueError, match="'cube'"):
        jaxlr.load(path, trusted=True)
    assert_array_equal(
        jaxlr.load(path, trusted=True, context=context).predict_proba(DATA),
        model.predict_proba(DATA),
    )
