"""Reading X in place, and compiling once for many row counts."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxlr
from jaxlr.core.matrices.zero_copy import ZeroCopyMatrix
from jaxlr.core.validation import ModelOptions, SolveArguments, validate_arguments
from jaxlr.host.datasets.in_memory import read_in_memory
from jaxlr.host.validation.fit_arguments import ModelArguments
from tests import analytic_reference
from tests.data import get_theta, make_well_conditioned_data


@pytest.fixture(autouse=True)
def use_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def embed_in_nan_buffer(X, order, start_index):
    """Return a copy of X that starts `start_index` items into a buffer of NaN."""
    buffer = np.full(X.size + 64, np.nan, X.dtype)
    view = buffer[start_index : start_index + X.size].reshape(X.shape, order=order)
    view[:] = X
    return view


@settings(max_examples=12)
@given(
    st.integers(41_761, 42_287) | st.sampled_from([42_288, 42_289, 63_432]),
    st.sampled_from("CF"),
    st.integers(0, 15),
    st.sampled_from([np.float32, np.float64]),
)
def test_views_give_every_row_at_any_alignment(row_count, order, start_index, dtype):
    X, y = make_well_conditioned_data(0, row_count, 7)
    X = embed_in_nan_buffer(X.astype(dtype), order, start_index)
    with jax.enable_x64(True):
        dataset, spec = read_in_memory(X, y, ModelArguments())
        design = dataset.to_device(spec).X
        assert isinstance(design, ZeroCopyMatrix)
        assert np.shares_memory(design.head, X)
        length = design.max_block_size
        block = jax.jit(lambda design, start: design.get_block(start, length))
        for start in np.linspace(0, row_count - length, 40).astype(int):
            assert_array_equal(block(design, start), X[start : start + length])
        assert_array_equal(jax.jit(ZeroCopyMatrix.take_rows)(design, np.arange(row_count)), X)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("order", "CF")
def test_memory_around_x_has_no_influence(order):
    X, y = make_well_conditioned_data(0, 50_001, 7)
    for start_index in range(8):
        model = jaxlr.fit(embed_in_nan_buffer(X, order, start_index), y)
        assert_allclose(get_theta(model), analytic_reference.compute_optimum(X, y), atol=1e-6)


def test_solve_reads_x_in_place_in_either_order():
    X, y = make_well_conditioned_data(0, 50_001, 7)
    with jax.enable_x64(True):
        for order, start_index in [("C", 3), ("F", 5)]:
            view = embed_in_nan_buffer(X, order, start_index)
            arguments, options = (
                SolveArguments(view, y, 0, 0, None, None),
                ModelOptions("binomial", True),
            )
            design = validate_arguments(arguments, None, options, for_solver=True)[0].X
            assert np.shares_memory(design.head, view)
            assert_array_equal(jax.jit(ZeroCopyMatrix.to_array)(design), X)
        assert_allclose(
            jaxlr.solve(view, y).theta, analytic_reference.compute_optimum(X, y), atol=1e-6
        )


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(("row_count", "column_count"), [(1000, 10), (100_000, 20)])
def test_more_rows_or_other_settings_do_not_compile_again(traces, row_count, column_count):
    jaxlr.fit(*make_well_conditioned_data(0, row_count, column_count), l2=1)
    assert len(traces) == 1
    jaxlr.fit(*make_well_conditioned_data(1, row_count + 37, column_count), l2=1)
    jaxlr.fit(
        *make_well_conditioned_data(2, row_count - 5, column_count),
        l2=np.arange(column_count),
        tol=1e-8,
        max_steps=50,
    )
    jaxlr.fit(
        *make_well_conditioned_data(3, row_count, column_count),
        intercept=False,
        init=np.zeros(column_count),
    )
    assert len(traces) == 1


@pytest.mark.extended
def test_200_row_counts_share_4_programs(traces):
    X, y = make_well_conditioned_data(0, 4000, 4)
    array_count = len(jax.live_arrays())
    for row_count in np.geomspace(300, 4000, 200).astype(int):
        jaxlr.fit(X[:row_count], y[:row_count])
    assert len(traces) <= 4
    assert len(jax.live_arrays()) <= array_count
