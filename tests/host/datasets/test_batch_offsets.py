"""Offsets in `fit_batches`."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.host.datasets import priority_sampling
from tests import analytic_reference
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.host.datasets.test_streaming import CountingSource

X, y = make_well_conditioned_data(0, 1000, 4)
OFFSET = np.random.default_rng(1).normal(2, 1, 1000)
WEIGHTS = np.ones(1000)
LABELS = make_multiclass_data(0, 1000)[1]


@given(st.integers(0, 10**6), st.lists(st.integers(0, 1000), max_size=4))
def test_offset_gives_the_optimum(seed, splits):
    rng = np.random.default_rng(seed)
    weights, offset = rng.integers(0, 4, 1000), rng.normal(0, 0.5, 1000)
    model = jaxlr.fit_batches(CountingSource(X, y, weights, offset, splits=sorted(splits)))
    assert model.has_offset
    expected = analytic_reference.compute_optimum(X, y, weights=weights, offset=offset)
    assert_allclose(model.theta, expected, atol=1e-6)


@pytest.mark.extended
@pytest.mark.parametrize("cov", ["model", "hc0"])
def test_inference_uses_the_offset(cov):
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0] / 2 + OFFSET))
    batches = [(X[rows], counts[rows], None, OFFSET[rows]) for rows in np.s_[:300, 300:]]
    actual = jaxlr.fit_batches(lambda: batches, family="poisson").inference(cov)
    reference = sm.GLM(counts, sm.add_constant(X), sm.families.Poisson(), offset=OFFSET)
    expected = reference.fit(cov_type="nonrobust" if cov == "model" else "HC0", tol=1e-12)
    assert_allclose(actual.stderr, expected.bse, rtol=1e-6)
    assert_allclose(actual.null_deviance, expected.null_deviance, rtol=1e-6)


@pytest.mark.extended
def test_classes_that_only_unsampled_rows_connect(monkeypatch):
    monkeypatch.setattr(priority_sampling, "_MAX_ROW_COUNT", 200)
    labels = (y + 2 * (np.arange(1000) % 2)).astype(int)
    offset = np.where(labels[:, None] // 2 == np.arange(4) // 2, X, -np.inf)
    offset[-9:], weights = 0, np.where(np.arange(1000) < 991, 1, 0.01)
    model = jaxlr.fit_batches(CountingSource(X, labels, weights, offset), l2=1)
    residual = analytic_reference.compute_kkt_residual(
        model.theta, X, labels, 1, weights=weights, offset=offset
    )
    assert residual < 1e-8


def make_source_with_changing_offset():
    pass_counter = itertools.count()
    return lambda: [(X, y, None, np.roll(OFFSET, next(pass_counter)))]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: [(X, y, None, OFFSET), (X, y)], "batch 1 .* offset is missing"),
        (lambda: [(X, y, None, None), (X, y, None, OFFSET)], "batch 1 .* offset is present"),
        (lambda: [(X, y, None, OFFSET[1:])], r"batch 0 .* offset must have shape \(1000,\)"),
        (lambda: [(X, y, None, 1.0)], "offset must have shape"),
        (lambda: [(X, y, None, OFFSET * np.nan)], "offset has a missing value"),
        (lambda: [(X, y, None, X)], "offset has 4 value"),
        (lambda: [(X, LABELS, None, OFFSET)], "each of the 3 classes"),
        (make_source_with_changing_offset(), "changed between passes"),
    ],
)
def test_invalid_offset_raises(source, message):
    with pytest.raises(ValueError, match=message):
        jaxlr.fit_batches(source)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (np.tile([0, 0, -np.inf], (1000, 1)), "batch 0 .* -inf for the class that y has"),
        (pd.DataFrame(X[:, :3], columns=[2, 1, 0]), "columns of offset are not in the order"),
    ],
)
def test_invalid_class_offset_raises(offset, message):
    with pytest.raises(ValueError, match=message):
        jaxlr.fit_batches(lambda: [(X, LABELS, None, offset)])


def test_checkpoint_covers_the_offset(tmp_path):
    path, source = tmp_path / "checkpoint", CountingSource(X, y, WEIGHTS, OFFSET)
    jaxlr.fit_batches(source, checkpoint=path)
    for arrays, cause in [((X, y), "data, offset"), ((X, y, WEIGHTS, OFFSET[::-1]), "data")]:
        with pytest.raises(ValueError, match=f"other {cause}"):
            jaxlr.fit_batches(CountingSource(*arrays), checkpoint=path)
    model = jaxlr.fit_batches(source, checkpoint=path)
    assert analytic_reference.compute_kkt_residual(model.theta, X, y, offset=OFFSET) < 1e-7


@pytest.mark.parametrize(
    "convert", [np.asarray, pytest.param(scipy.sparse.csr_array, marks=pytest.mark.extended)]
)
def test_version_2_checkpoint_is_resumed(tmp_path, convert):
    design, path = X * (np.abs(X) > 0.5), tmp_path / "checkpoint"
    design[500:505] *= 1e4  # These rows are hashed bit by bit.
    path.write_bytes(Path(__file__).with_name("checkpoint2.json").read_bytes())
    model = jaxlr.fit_batches(CountingSource(convert(design), y), l2=1.0, checkpoint=path)
    assert model.steps <= 2
    assert analytic_reference.compute_kkt_residual(model.theta, design, y, 1.0) < 1e-7
