"""Sparse batches in `fit_batches`."""

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlr
from jaxlr.core.matrices.stream import SparseFormat
from jaxlr.host.datasets import priority_sampling, stream_layout
from jaxlr.host.datasets.batch import PartitionEncoding, read_batch
from jaxlr.host.datasets.block_packing import SparsePacker
from jaxlr.host.validation.response_encoders import get_response_encoder
from tests import analytic_reference, family_reference
from tests.data import draw_labels
from tests.host.datasets.test_streaming import CountingSource


def make_sparse_data(seed=0, row_count=4000, column_count=80, density=0.04):
    rng = np.random.default_rng(seed)
    X = scipy.sparse.random_array((row_count, column_count), density=density, rng=rng).tocsr()
    return X, draw_labels(rng, X @ rng.standard_normal(column_count))


@given(st.integers(0, 10**6), st.lists(st.integers(0, 40), max_size=5), st.floats(0, 1))
def test_blocks_hold_every_row_once(seed, splits, density):
    X, y = make_sparse_data(seed, 40, 6, density)
    packer, blocks = SparsePacker(SparseFormat(4, 6, None, 8, True), np.zeros(6)), []
    for arrays in CountingSource(X, y, splits=sorted(splits))():
        batch = read_batch(get_response_encoder(None), *arrays)
        if len(batch.weights):
            partition = batch.to_dataset(PartitionEncoding(None, False, 1.0, None))
            blocks += packer.pack_partition(partition, owns_memory=False)
    rows = []
    for matrix, block_y, weights, _ in [*blocks, *packer.flush_block()]:
        dense = np.zeros((4, 6))
        np.add.at(dense, (matrix.segment_ids, matrix.indices[:, 0]), matrix.values[:, 0])
        assert_allclose(np.diff(matrix.chunk_indptr), np.count_nonzero(dense, axis=1))
        rows.append(np.column_stack([dense, block_y])[weights > 0])
    assert_allclose(np.concatenate(rows), np.column_stack([X.toarray(), y]))


def test_sparse_batches_are_never_densified(monkeypatch):
    X, y = make_sparse_data()
    monkeypatch.setattr(priority_sampling, "_MAX_ROW_COUNT", 2000)
    monkeypatch.setattr(stream_layout, "_BLOCK_ENTRY_COUNT", 1)
    to_array = scipy.sparse.csr_array.toarray

    def convert_few_rows(matrix):
        assert matrix.shape[0] <= 64
        return to_array(matrix)

    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", convert_few_rows)
    source = CountingSource(X, y)
    model = jaxlr.fit_batches(source, l2=1)
    expected = analytic_reference.compute_optimum(to_array(X), y, 1)
    assert_allclose(model.predict_proba(X)[:, 1], expit(X @ expected[1:] + expected[0]), atol=1e-6)
    assert source.pass_count <= 12


@pytest.mark.extended
@pytest.mark.parametrize("density", [0.03, 0.3])
def test_mixed_storages_duplicates_and_large_means_match_statsmodels(density, monkeypatch):
    monkeypatch.setattr(priority_sampling, "_MAX_ROW_COUNT", 2000)
    X, y = make_sparse_data(density=density)
    dense, offset = X.toarray(), np.linspace(-1, 1, 4000)
    dense[:, :2] = np.random.default_rng(1).normal([1e7, 3], 1, (4000, 2))
    dense[-1, 1], weights = 0, np.where(np.arange(4000) % 9, 1, 0)
    halves = scipy.sparse.csr_array(dense[100:2000] / 2)
    arrays = (halves.data.repeat(2), halves.indices.repeat(2), 2 * halves.indptr)
    matrices = dense[:100], scipy.sparse.csr_array(arrays), scipy.sparse.coo_matrix(dense[2000:])
    batches = [
        (matrix, y[rows], weights[rows], offset[rows])
        for matrix, rows in zip(matrices, np.s_[:100, 100:2000, 2000:], strict=True)
    ]
    model, rows = jaxlr.fit_batches(lambda: batches), weights > 0
    design = sm.add_constant(dense - 1e7 * (np.arange(80) == 0))[rows]
    expected = sm.Logit(y[rows], design, offset=offset[rows]).fit(disp=False)
    assert_allclose(
        model.predict_proba(dense, offset=offset)[rows, 1], expected.predict(), atol=1e-6
    )
    assert_allclose(model.inference().stderr[1:], expected.bse[1:], rtol=1e-6)
    assert matrices[1].nnz == 2 * halves.nnz


@pytest.mark.extended
@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_sparse_hessian_of_several_predictors_converges_in_few_passes(family):
    X, y = make_sparse_data()
    labels = (y + (np.arange(4000) % 3 == 0)).astype(int)
    source = CountingSource(X, labels)
    theta = jaxlr.fit_batches(source, family=family, l2=1).theta
    if family == "ordinal":
        problem = family_reference.Regression(family, X.toarray(), labels, l2=1)
        assert problem.compute_kkt_residual(theta) < 1e-8
    else:
        assert analytic_reference.compute_kkt_residual(theta, X, labels, 1) < 1e-8
    assert source.pass_count <= 8


@pytest.mark.extended
@pytest.mark.parametrize("column_count", [0, 3])
def test_matrix_with_no_nonzero_gives_the_null_model(column_count):
    y = make_sparse_data()[1]
    source = CountingSource(scipy.sparse.csr_array((len(y), column_count)), y)
    assert_allclose(expit(jaxlr.fit_batches(source, l2=1).intercept), y.mean(), atol=1e-6)


@pytest.mark.extended
def test_other_nonzero_counts_share_the_program(traces):
    for seed, density in [(0, 0.04), (1, 0.041)]:
        X, y = make_sparse_data(seed, density=density)
        jaxlr.fit_batches(CountingSource(X, y, splits=(5 + seed, 90, 3000)), l2=1)
    assert len(traces) == 1
