"""Padding of the columns, which must change no result."""

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.core.size_limits import MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE
from jaxlr.host.runtime.shape_buckets import round_up_to_column_bucket
from tests import analytic_reference
from tests.data import make_well_conditioned_data


@given(st.integers(1, 10**6), st.integers(0, 5000) | st.integers(0, 10**7), st.integers(1, 200))
def test_padding_is_bounded_and_crosses_no_size_limit(row_count, column_count, predictor_count):
    padded_count = round_up_to_column_bucket(row_count, column_count, predictor_count)
    assert column_count <= padded_count <= max(2 * column_count, 16)
    for limit in (MAX_AUTO_HESSIAN_SIZE, MAX_HESSIAN_SIZE):
        assert (padded_count * predictor_count > limit) == (column_count * predictor_count > limit)


@pytest.mark.parametrize(("row_count", "expected_count"), [(500, 3), (4000, 6)])
def test_60_column_counts_have_few_buckets(row_count, expected_count):
    buckets = {round_up_to_column_bucket(row_count, count, 1) for count in range(1, 61)}
    assert len(buckets) == expected_count


def test_column_counts_share_a_program_and_match_statsmodels(traces):
    X, y = make_well_conditioned_data(0, 300, 16)
    for column_count in (1, 2, 7, 16):
        inference = (model := jaxlr.fit(X[:, :column_count], y)).inference()
        expected = sm.Logit(y, sm.add_constant(X[:, :column_count])).fit(disp=0, tol=1e-12)
        assert_allclose(model.theta, expected.params, atol=1e-8)
        assert_allclose(inference.stderr, expected.bse, rtol=1e-7)
    assert len(traces) == 1


def test_sparse_column_counts_share_a_program(traces):
    X, y = make_well_conditioned_data(0, 300, 4)
    for empty_count in (1, 5, 9):
        wide = np.c_[X, np.zeros((len(X), empty_count))]
        model = jaxlr.fit(sp.csr_array(wide), y, l2=0.5)
        assert_allclose(model.theta, analytic_reference.compute_optimum(wide, y, 0.5), atol=1e-7)
    assert len(traces) == 1
