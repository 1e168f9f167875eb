"""`jaxlr.fit` with l2=1 on dense float64 data, against the fastest peer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxlr
from benchmarks.measurement import (
    TableRow,
    format_duration,
    format_peer_timing,
    format_ratio,
    measure_peak_extra_bytes,
    time_call,
    time_fastest_call,
)
from benchmarks.workloads import Array, FitProblem, load_flights_data, make_dense_data

_ROUND_COUNT = 3


def _make_fortran_data(row_count: int, column_count: int, rho: float) -> tuple[Array, Array]:
    X, y = make_dense_data(row_count, column_count, rho)
    return np.asfortranarray(X), y


WORKLOADS: dict[str, Callable[[], tuple[Array, Array]]] = {
    "dense(1e6, 100, 0.9)": partial(make_dense_data, 10**6, 100, 0.9),
    "dense(1e5, 500, 0.9)": partial(make_dense_data, 10**5, 500, 0.9),
    "dense(1e5, 20, 0.9)": partial(make_dense_data, 10**5, 20, 0.9),
    "flights": load_flights_data,
    "dense(1e6, 100, 0)": partial(make_dense_data, 10**6, 100, 0),
    "dense(1e3, 10, 0.9)": partial(make_dense_data, 10**3, 10, 0.9),
    "dense(6e5, 70, 0.9), Fortran": partial(_make_fortran_data, 600_000, 70, 0.9),
    "dense(2e4, 40, 0.5)": partial(make_dense_data, 20_000, 40, 0.5, seed=1),
    "dense(300, 1000, 0.5)": partial(make_dense_data, 300, 1000, 0.5),
}
COLUMNS = (
    "workload",
    "ratio",
    "jaxlr",
    "first call",
    "peak extra memory",
    "cost gap",
    "fastest peer",
)


def measure_workload(name: str) -> TableRow:
    return compare_with_peers(name, FitProblem(*WORKLOADS[name]()))


def compare_with_peers(
    name: str, problem: FitProblem, fit: Callable[[], Any] | None = None
) -> TableRow:
    """Time `fit`, whose result has the attribute `theta`. The default is `jaxlr.fit`."""
    X, y = problem.X, problem.y
    fit = fit or partial(jaxlr.fit, problem.input_X, y, weights=problem.weights, l2=problem.l2)
    first_call_seconds = time_call(fit)
    extra_bytes = measure_peak_extra_bytes(fit)

    # Imported here, so that jaxlr's first call includes the imports that both need.
    from benchmarks.peers import find_fastest_peer

    jaxlr_cost, peer_costs = problem.compute_cost(fit().theta), []

    def compute_gap(theta: Array) -> float:
        peer_costs.append(problem.compute_cost(theta))
        return peer_costs[-1] / jaxlr_cost - 1

    peer, run_peer = find_fastest_peer(problem, compute_gap)
    # Interleave the calls, so that changes in the machine's load affect both equally.
    if peer.seconds < 3:
        times = [
            (time_fastest_call(fit, 0.3), time_fastest_call(run_peer, 0.3))
            for _ in range(_ROUND_COUNT)
        ]
    else:
        times = [(time_call(fit), time_call(run_peer))]
    warm_seconds, peer_seconds = np.min(times, axis=0)
    peer = peer._replace(seconds=min(peer_seconds, peer.seconds))
    cost_gap = max(jaxlr_cost / min(peer_costs) - 1, 0)  # Relative to the lowest cost of any peer.
    X_bytes = X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes
    return (
        name,
        format_ratio(peer.seconds / warm_seconds),
        format_duration(warm_seconds),
        format_duration(first_call_seconds),
        f"{max(extra_bytes, 0) / 1e6:.0f} MB (X: {X_bytes / 1e6:.3g})",
        f"{cost_gap:.0e}",
        format_peer_timing(peer),
    )
