"""`fit_batches` with more coefficients than a Hessian can have."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxlr
from jaxlr.host.datasets import checkpoint, priority_sampling
from tests import analytic_reference
from tests.data import make_multiclass_data
from tests.host.datasets.test_streaming import CountingSource


@pytest.fixture(autouse=True, scope="module")
def limit_sample_size():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(priority_sampling, "_MAX_ROW_COUNT", 1000)
        yield


def make_hashed_data(column_count=5000, class_count=2, row_count=4000):
    """Each row has 8 tokens, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    tokens = (column_count ** rng.random(8 * row_count)).astype(int)
    arrays = (np.ones(len(tokens)), tokens * 7919 % column_count, 8 * np.arange(row_count + 1))
    X = scipy.sparse.csr_array(arrays, shape=(row_count, column_count))
    scores = X @ rng.normal(0, 0.5, (column_count, class_count))
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)


def compute_reference_probabilities(X, y, l2):
    reference = LogisticRegression(alpha=l2, solver="newton-cg", tol=1e-11, max_iter=1000)
    return reference.fit(X, y).predict_proba(X)


@settings(max_examples=3)
@given(st.floats(0.1, 10), st.lists(st.integers(0, 4000), max_size=4))
def test_ridge_matches_scikit_learn(l2, splits):
    X, y = make_hashed_data()
    source = CountingSource(X, y, splits=sorted(splits))
    model = jaxlr.fit_batches(source, l2=l2)
    assert_allclose(model.predict_proba(X), compute_reference_probabilities(X, y, l2), atol=1e-6)
    assert source.pass_count < 100


@pytest.mark.extended
@pytest.mark.parametrize(
    ("column_count", "class_count", "l2", "l1"),
    [(2**18, 2, 1, 0), (2**18, 2, 0, 1), (5000, 2, 0.5, 0.5), (2500, 4, 1, 0), (2500, 4, 0, 1)],
)
def test_penalized_fit_is_optimal(column_count, class_count, l2, l1):
    X, y = make_hashed_data(column_count, class_count)
    source = CountingSource(X, y)
    tracemalloc.start()
    model = jaxlr.fit_batches(source, l2=l2, l1=l1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert analytic_reference.compute_kkt_residual(model.theta, X, y, l2, l1) < 1e-10
    assert source.pass_count < 100
    assert peak < 2**27


@pytest.mark.extended
def test_many_classes_of_dense_rows_match_scikit_learn():
    X, y = make_multiclass_data(0, 4000, 150, 30)
    model = jaxlr.fit_batches(CountingSource(X, y), l2=5)
    assert_allclose(model.predict_proba(X), compute_reference_probabilities(X, y, 5), atol=1e-6)


@pytest.mark.extended
def test_separation_by_an_unpenalized_column_raises():
    X, y = make_hashed_data()
    is_rare = (y == 1) & (np.arange(len(y)) % 100 == 0)
    design = scipy.sparse.hstack([X, is_rare[:, None] * 1.0], "csr")
    with pytest.raises(jaxlr.SeparationError) as caught:
        jaxlr.fit_batches(CountingSource(design, y), l2=np.append(np.ones(5000), 0))
    assert caught.value.columns == [5000]
    assert caught.value.rows.tolist() == np.flatnonzero(is_rare).tolist()


@pytest.mark.extended
def test_large_checkpoint_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MAX_UNRECOGNIZED_BYTES", 1000)
    X, y = make_hashed_data()
    with pytest.raises(OSError, match="disk"):
        jaxlr.fit_batches(CountingSource(X, y, failing_pass=20), l2=1, checkpoint=tmp_path / "file")
    model = jaxlr.fit_batches(CountingSource(X, y), l2=1, checkpoint=tmp_path / "file")
    assert model.cost_history[0] - model.cost_history[-1] < 1e-4
    assert analytic_reference.compute_kkt_residual(model.theta, X, y, 1) < 1e-10


def test_unpenalized_columns_beyond_the_limit_are_refused_at_the_first_batch():
    def make_batches():
        yield make_hashed_data(2**18)
        pytest.fail("The second batch was read.")

    with pytest.raises(MemoryError, match=r"4096 columns\. Set l2 > 0"):
        jaxlr.fit_batches(make_batches)
