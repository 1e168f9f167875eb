"""`jaxlr.fit` and its summary for probit, cloglog, poisson and ordinal, against statsmodels."""

import multiprocessing
import time
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
lazy import statsmodels.api as sm
lazy from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxlr
from benchmarks.measurement import (
    COMPARISON_COLUMNS,
    PeerTiming,
    TableRow,
    format_comparison,
    format_duration,
    format_ratio,
    time_fastest_call,
    time_first_and_warm_calls,
)
from benchmarks.workloads import Array, draw_features

PEER_TIMEOUT_SECONDS = 120
MAX_REPEATED_SECONDS = 20  # A slower peer is timed once.
# A peer has converged if each estimate is within this many standard errors of jaxlr's.
MAX_ESTIMATE_GAP = 0.05
_ORDINAL_THRESHOLDS = [-1.5, -0.5, 0.5, 1.5]


class Workload(NamedTuple):
    family: str
    row_count: int
    column_count: int


WORKLOADS = {
    f"{family}, {label}": Workload(family, *shape)
    for label, shape in {"1e5 x 20": (10**5, 20), "1e6 x 50": (10**6, 50)}.items()
    for family in ("probit", "cloglog", "poisson", "ordinal")
}
COLUMNS = (*COMPARISON_COLUMNS, "largest estimate gap, in stderr")


def make_family_data(workload: Workload) -> tuple[Array, Array]:
    """Draw y from the family, with a linear predictor of standard deviation 1."""
    rng, row_count = np.random.default_rng(0), workload.row_count
    X = draw_features(rng, row_count, workload.column_count, 0.5)
    z = X @ rng.standard_normal(workload.column_count)
    z /= z.std()
    draw_response = {
        "probit": lambda: rng.standard_normal(row_count) < z - 0.5,
        "cloglog": lambda: rng.exponential(size=row_count) < np.exp(z - 1),
        "poisson": lambda: rng.poisson(np.exp(z)),
        "ordinal": lambda: np.searchsorted(_ORDINAL_THRESHOLDS, z + rng.logistic(size=row_count)),
    }
    return X, draw_response[workload.family]().astype(np.float64)


def _summarize_result(result: Any) -> Array:
    str(result.summary())
    return result.params


def _fit_discrete_model(model_name: str, design: Array, y: Array) -> Array:
    return _summarize_result(getattr(sm, model_name)(y, design).fit(disp=0))


def _fit_glm(family_name: str, link_name: str, design: Array, y: Array) -> Array:
    family = getattr(sm.families, family_name)(getattr(sm.families.links, link_name)())
    return _summarize_result(sm.GLM(y, design, family).fit())


def _fit_ordered_model(method: str, X: Array, y: Array) -> Array:
    model = OrderedModel(y, X, distr="logit")
    parameters = _summarize_result(model.fit(method=method, maxiter=1000, disp=0))
    thresholds = model.transform_threshold_params(parameters)[1:-1]
    return np.append(thresholds, parameters[: X.shape[1]])


class Peer(NamedTuple):
    fit: Callable[[Array, Array], Array]  # Fits, formats the summary, and returns jaxlr's theta.
    needs_constant: bool = True


PEERS = {
    "probit": {
        "Probit": Peer(partial(_fit_discrete_model, "Probit")),
        "GLM": Peer(partial(_fit_glm, "Binomial", "Probit")),
    },
    "cloglog": {"GLM": Peer(partial(_fit_glm, "Binomial", "CLogLog"))},
    "poisson": {
        "Poisson": Peer(partial(_fit_discrete_model, "Poisson")),
        "GLM": Peer(partial(_fit_glm, "Poisson", "Log")),
    },
    "ordinal": {
        f"OrderedModel, {method}": Peer(partial(_fit_ordered_model, method), needs_constant=False)
        for method in ("lbfgs", "bfgs")
    },
}


def _run_peer(workload: Workload, peer: Peer, connection: Connection) -> None:
    """Send None when the timing starts, then theta after the first fit, then the minimum time."""
    warnings.simplefilter("ignore")
    X, y = make_family_data(workload)
    design = sm.add_constant(X) if peer.needs_constant else X
    peer.fit(design[:500], y[:500])  # Excludes statsmodels' imports from the time.
    connection.send(None)
    start_time = time.perf_counter()
    theta = peer.fit(design, y)
    seconds = time.perf_counter() - start_time
    connection.send(theta)
    if seconds <= MAX_REPEATED_SECONDS:
        seconds = min(seconds, time_fastest_call(partial(peer.fit, design, y)))
    connection.send(seconds)


def _time_peer(workload: Workload, peer: Peer) -> tuple[float, Array] | None:
    """Return the peer's time and theta, or None if one fit exceeds PEER_TIMEOUT_SECONDS."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_peer, args=(workload, peer, sender))
    process.start()
    sender.close()  # If the child fails, recv then raises EOFError.
    try:
        receiver.recv()
        if not receiver.poll(PEER_TIMEOUT_SECONDS):
            return None
        theta = receiver.recv()
        return receiver.recv(), theta
    finally:
        process.kill()
        process.join()


def measure_workload(name: str) -> TableRow:
    return compare_with_statsmodels(name, WORKLOADS[name])


def compare_with_statsmodels(name: str, workload: Workload) -> TableRow:
    fit = partial(jaxlr.fit, *make_family_data(workload), family=workload.family)
    timing = time_first_and_warm_calls(lambda: str(fit().summary()))
    inference = fit().inference()

    peers, gaps = PEERS[workload.family], {}
    for peer_name, peer in peers.items():
        if (result := _time_peer(workload, peer)) is not None:
            seconds, theta = result
            gap = np.max(np.abs(theta - inference.estimate) / inference.stderr)
            gaps[PeerTiming(seconds, peer_name)] = gap
    if converged_peers := [peer for peer, gap in gaps.items() if gap <= MAX_ESTIMATE_GAP]:
        fastest = min(converged_peers)
        return *format_comparison(name, timing, fastest), f"{gaps[fastest]:.0e}"
    if len(gaps) == len(peers):
        raise RuntimeError(f"{name}: no peer agrees with jaxlr. The gaps, in stderr, are {gaps}.")
    return (
        name,
        f"over {format_ratio(PEER_TIMEOUT_SECONDS / timing.warm)}",
        format_duration(timing.warm),
        format_duration(timing.first_call),
        f"over {PEER_TIMEOUT_SECONDS} s",
        "not compared",
    )
