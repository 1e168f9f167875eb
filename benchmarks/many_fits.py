"""`jaxlr.fit_many` with standard errors and p-values, against a loop of statsmodels fits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jaxlr
from benchmarks.measurement import (
    TableRow,
    format_duration,
    time_fastest_call,
    time_first_and_warm_calls,
)
from benchmarks.workloads import Array, make_dense_data, make_stacked_data


class Workload(NamedTuple):
    arguments: dict[str, Any]  # Of fit_many.
    get_fit_data: Callable[[int], tuple[Array, Array]]  # The X and y of the fit with that index.


def _build_independent_fits(separated_fraction: float = 0) -> Workload:
    X, y = make_stacked_data(2000, 1000, 10)
    separated_fits = np.random.default_rng(0).permutation(2000)[: int(2000 * separated_fraction)]
    y[separated_fits] = X[separated_fits, :, 0] > 0
    return Workload({"X": X, "y": y}, lambda i: (X[i], y[i]))


def _build_bootstrap() -> Workload:
    X, y = make_dense_data(1000, 10, 0.5)
    rows = np.random.default_rng(1).integers(1000, size=(2000, 1000))
    counts = np.array([np.bincount(sample, minlength=1000) for sample in rows])
    return Workload({"X": X, "y": y, "weights": counts}, lambda i: (X[rows[i]], y[rows[i]]))


def _build_scan() -> Workload:
    X, y = make_dense_data(5000, 10, 0.5)
    dosages = np.random.default_rng(1).binomial(2, 0.3, (10_000, 5000)).astype(np.int8)
    arguments = {"X": X, "y": y, "scan": dosages}
    return Workload(arguments, lambda i: (np.column_stack([X, dosages[i]]), y))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "many(2000, 1000, 10)": _build_independent_fits,
    "the same, 1% separated": partial(_build_independent_fits, 0.01),
    "bootstrap: 2,000 of dense(1000, 10)": _build_bootstrap,
    "scan: 10,000 columns beside dense(5000, 10)": _build_scan,
}
COLUMNS = "workload", "ratio", "jaxlr", "first call", "statsmodels loop", "largest stderr gap"


def measure_workload(name: str) -> TableRow:
    arguments, get_fit_data = WORKLOADS[name]()
    timing = time_first_and_warm_calls(lambda: jaxlr.fit_many(**arguments).pvalues)
    models = jaxlr.fit_many(**arguments)

    # Imported here, so that jaxlr's first call includes the imports that both need.
    import statsmodels.api as sm

    converged_fits, peer_stderr = np.flatnonzero(models.converged), []

    def run_peer_loop() -> None:
        peer_stderr.clear()
        for X, y in map(get_fit_data, converged_fits):
            result = sm.Logit(y, np.column_stack([np.ones(len(X)), X])).fit(disp=0)
            peer_stderr.append(result.bse)
            _ = result.pvalues  # statsmodels computes them on access.

    peer_seconds = time_fastest_call(run_peer_loop, 0)
    stderr_gap = np.abs(models.stderr[converged_fits] / peer_stderr - 1).max()
    durations = map(format_duration, (timing.warm, timing.first_call, peer_seconds))
    return name, f"{peer_seconds / timing.warm:.1f}x", *durations, f"{stderr_gap:.0e}"
