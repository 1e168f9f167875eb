"""200 fits of different row counts in one process: compilation count and resident memory."""

from functools import partial

import jax
import numpy as np

import jaxlr
from benchmarks.measurement import TableRow, format_duration, read_resident_bytes, time_call
from benchmarks.workloads import make_dense_data

WORKLOADS = {"500 to 5,000 rows x 15": (500, 5000), "1e5 to 4e5 rows x 15": (10**5, 4 * 10**5)}
COLUMNS = "workload", "programs", "200 fits", "memory", "200 more", "memory then"


def measure_workload(name: str) -> TableRow:
    min_row_count, max_row_count = WORKLOADS[name]
    X, y = make_dense_data(max_row_count, 15, 0.5, seed=3)
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )

    def measure_fits(row_counts: np.ndarray) -> tuple[str, str]:
        seconds = sum(time_call(partial(jaxlr.fit, X[:n], y[:n], l2=1)) for n in row_counts)
        return format_duration(seconds), f"{read_resident_bytes() / 1e6:.0f} MB"

    row_counts = np.geomspace(min_row_count + 1, max_row_count, 200).astype(int)
    cells = *measure_fits(row_counts), *measure_fits(row_counts - 1)
    return name, str(sum("backend_compile" in event for event in events)), *cells
