"""`jaxlr.fit_batches` on Parquet files, against reading them, and against SGD run for equal time.

The largest workload writes 8 GB to the temporary directory.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import jaxlr
from benchmarks.measurement import TableRow, format_duration, measure_peak_bytes, time_call
from benchmarks.workloads import Array, compute_log_loss, make_dense_data


class Workload(NamedTuple):
    row_count: int
    use_dictionary: bool  # pyarrow's default encoding, which is slower to read than plain encoding.


WORKLOADS = {
    "2e6 x 50": Workload(2 * 10**6, True),
    "2e7 x 50": Workload(2 * 10**7, True),
    "2e6 x 50, plain encoding": Workload(2 * 10**6, False),
}
COLUMNS = (
    "workload",
    "jaxlr",
    "passes",
    "over reading alone",
    "first call",
    "peak memory",
    "cost gap",
    "SGD's gap",
)
_FEATURE_NAMES = [f"x{j}" for j in range(50)]
_ROWS_PER_FILE, _ROWS_PER_GROUP = 500_000, 50_000


def _write_files(directory: str, workload: Workload) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    coef = rng.standard_normal(50) / 4
    for file_index in range(workload.row_count // _ROWS_PER_FILE):
        X, _ = make_dense_data(_ROWS_PER_FILE, 50, 0.9, seed=file_index)
        y = rng.logistic(size=len(X)) < X @ coef
        table = pa.table(dict(zip(_FEATURE_NAMES, X.T, strict=True)) | {"y": y})
        path = Path(directory, f"{file_index}.parquet")
        pq.write_table(table, path, _ROWS_PER_GROUP, use_dictionary=workload.use_dictionary)


def measure_workload(name: str) -> TableRow:
    import pyarrow.dataset

    workload, total_pass_count, models, fit_times = WORKLOADS[name], 0, [], []
    with TemporaryDirectory() as directory:
        # Write in another process, to exclude its memory from the peak.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            writer.submit(_write_files, directory, workload).result()
        dataset = pyarrow.dataset.dataset(directory)

        def read_batches() -> Iterator[tuple[Any, Any]]:
            nonlocal total_pass_count
            total_pass_count += 1
            for fragment in dataset.get_fragments():
                for group in fragment.split_by_row_group():
                    table = group.to_table()
                    yield table.select(_FEATURE_NAMES), table["y"]

        def read_arrays() -> Iterator[tuple[Array, Array]]:
            return ((np.array(X.columns).T, y.to_numpy()) for X, y in read_batches())

        def time_fit() -> None:
            fit_times.append(
                time_call(lambda: models.append(jaxlr.fit_batches(read_batches, l2=1)))
            )

        time_fit()
        total_pass_count = 0
        peak_bytes = measure_peak_bytes(time_fit)
        pass_count, (first_call_seconds, warm_seconds) = total_pass_count, fit_times
        read_seconds = time_call(
            lambda: [sum(1 for _ in read_batches()) for _ in range(pass_count)]
        )

        theta = models[-1].theta
        sgd_theta = _fit_sgd(read_arrays, warm_seconds, workload.row_count)
        optimal_theta = jaxlr.fit_batches(read_batches, l2=1, tol=1e-10, init=theta).theta
        thetas = np.array([theta, sgd_theta, optimal_theta])
        costs = np.sum([[compute_log_loss(X, y, t) for t in thetas] for X, y in read_arrays()], 0)
    costs += np.sum(thetas[:, 1:] ** 2, axis=1) / 2
    jaxlr_gap, sgd_gap, _ = costs / costs.min() - 1
    return (
        name,
        format_duration(warm_seconds),
        str(pass_count),
        f"{warm_seconds / read_seconds:.2f}x",
        format_duration(first_call_seconds),
        f"{peak_bytes / 1e9:.2f} GB",
        f"{jaxlr_gap:.0e}",
        f"{sgd_gap:.0e}",
    )


def _fit_sgd(
    read_arrays: Callable[[], Iterator[tuple[Array, Array]]], timeout: float, row_count: int
) -> Array:
    from sklearn.linear_model import SGDClassifier

    # The default learning rate is proportional to 1 / alpha = row_count, which is too large.
    model = SGDClassifier(
        "log_loss", alpha=1 / row_count, learning_rate="constant", eta0=1e-4, average=True
    )
    deadline = time.perf_counter() + timeout
    while True:
        for X, y in read_arrays():
            model.partial_fit(X, y, classes=[False, True])
            if time.perf_counter() > deadline:
                return np.append(model.intercept_, model.coef_)
