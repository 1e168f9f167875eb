"""A batch source keeps control of its memory and of its thread-local settings."""

import mmap
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.host.datasets import stream_layout
from tests import analytic_reference
from tests.data import make_well_conditioned_data

X, y = make_well_conditioned_data(0, 1000, 4)
BATCH_ROWS = [slice(0, 500), slice(500, 1000)]


@pytest.mark.parametrize("container", ["polars", "arrow", "pandas", "read_only_memmap"])
def test_container_over_reused_buffer_gives_the_optimum(container, monkeypatch, tmp_path):
    # Blocks have 256 rows, so that a batch holds a full one.
    monkeypatch.setattr(stream_layout, "_BLOCK_ELEMENT_COUNT", 1)
    buffer = np.memmap(tmp_path / "buffer", float, "w+", shape=(500, 4), order="F")
    wrap_buffer = {
        "polars": lambda: pl.from_numpy(np.asarray(buffer)),
        "arrow": lambda: pa.table(list(buffer.T), names=list("abcd")),
        "pandas": lambda: pd.DataFrame(buffer, copy=False),
        "read_only_memmap": lambda: np.memmap(buffer.filename, float, "r", 0, (500, 4), "F"),
    }[container]

    def make_batches():
        for rows in BATCH_ROWS:
            buffer[:] = X[rows]
            yield wrap_buffer(), y[rows]
            buffer[:] = 0

    assert_allclose(
        jaxlr.fit_batches(make_batches).theta, analytic_reference.compute_optimum(X, y), atol=1e-6
    )


@pytest.mark.extended
def test_source_can_unmap_each_batch():
    """mmap.close() raises BufferError while any view of the map exists."""
    table = np.column_stack([X, y, np.ones(1000)])

    def view_batch(memory):
        values = np.frombuffer(memory).reshape(500, 6)
        return values[:, :4], values[:, 4], values[:, 5]

    def make_batches():
        for rows in BATCH_ROWS:
            with mmap.mmap(-1, table[rows].nbytes) as memory:
                memory.write(table[rows].tobytes())
                yield view_batch(memory)

    actual, expected = (
        jaxlr.fit_batches(source).inference(cov="hc0")
        for source in (make_batches, lambda: [(X, y)])
    )
    assert_allclose(actual.stderr, expected.stderr, rtol=1e-9)


@pytest.mark.parametrize("enable_x64", [False, True])
def test_every_pass_has_the_callers_settings(enable_x64):
    """Separated labels add the passes that confirm separation."""
    observed_settings = []

    def make_batches():
        for rows in BATCH_ROWS:
            values = jnp.asarray(X[rows])
            prng_name = jax.config.jax_default_prng_impl
            observed_settings.append((values.dtype.itemsize, prng_name, np.geterr()["over"]))
            yield values, X[rows, 0] > 0

    with (
        jax.enable_x64(enable_x64),
        jax.default_prng_impl("rbg"),
        np.errstate(over="ignore"),
        pytest.raises(jaxlr.SeparationError),
    ):
        jaxlr.fit_batches(make_batches)
    assert set(observed_settings) == {(8 if enable_x64 else 4, "rbg", "ignore")}


def test_abandoned_pass_is_closed_on_its_own_thread():
    start_threads, end_threads = [], []

    def make_batches():
        start_threads.append(threading.current_thread())
        try:
            yield (X, y) if len(start_threads) == 1 else (X[:, :3], y)
        finally:
            end_threads.append(threading.current_thread())

    with pytest.raises(ValueError, match="same columns"):
        jaxlr.fit_batches(make_batches)
    assert end_threads == start_threads


def test_errors_do_not_list_all_columns_or_the_checkpoints_content(tmp_path):
    wide_frame = pd.DataFrame(np.ones((2, 500))).add_prefix("column")
    with pytest.raises(ValueError, match=r"^.{,400}same columns\.$"):
        jaxlr.fit_batches(lambda: [(pd.DataFrame(X), y), (wide_frame, [0, 1])])
    (tmp_path / "data").write_bytes(b"private,\xff" * 1000)
    with pytest.raises(ValueError, match="not a checkpoint") as caught:
        jaxlr.fit_batches(lambda: [(X, y)], checkpoint=tmp_path / "data")
    assert "private," not in str(caught.value)
