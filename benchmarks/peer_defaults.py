"""`jaxlr.LogisticRegression` against scikit-learn's, at its defaults and at tol=1e-6."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_limits

import jaxlr
from benchmarks import workloads
from benchmarks.measurement import (
    TableRow,
    format_duration,
    format_ratio,
    time_fastest_call,
    time_first_and_warm_calls,
)

# name -> (the data, scikit-learn's fastest second-order solver for them)
WORKLOADS: dict[str, tuple[Callable[[], tuple[Any, Any]], str]] = {
    "dense(1e3, 10, 0.9)": (partial(workloads.make_dense_data, 1000, 10, 0.9), "newton-cholesky"),
    "embeddings(16000, 320, 40)": (
        partial(workloads.make_embedding_data, 16_000, 320, 40),
        "newton-cg",
    ),
    "topics(11000, 30000, 100, 20)": (
        partial(workloads.make_topic_data, 11_000, 30_000, 100, 20),
        "newton-cg",
    ),
    "flights as categoricals": (workloads.load_flights_frame, "newton-cg"),
}
COLUMNS = "workload", "jaxlr", "first call", "default solver", "its error", "Newton", "its error"


def _build_peer(X: Any, **options: Any) -> Any:
    model = LogisticRegression(max_iter=1000, **options)
    if not hasattr(X, "columns"):
        return model
    encoder = (OneHotEncoder(), make_column_selector(dtype_include="category"))
    return make_pipeline(make_column_transformer(encoder, remainder="passthrough"), model)


def measure_workload(name: str) -> TableRow:
    load_data, solver = WORKLOADS[name]
    X, y = load_data()
    model = jaxlr.LogisticRegression()
    timing = time_first_and_warm_calls(partial(model.fit, X, y))
    cells = [name, format_duration(timing.warm), format_duration(timing.first_call)]
    for peer in (_build_peer(X), _build_peer(X, solver=solver, tol=1e-6)):
        seconds = np.inf
        for thread_count in (1, None):  # The peer gets the better of one thread and all.
            with threadpool_limits(thread_count):
                seconds = min(seconds, time_fastest_call(partial(peer.fit, X, y), 1))
        error = np.abs(peer.predict_proba(X) - model.predict_proba(X)).max()
        cells += [
            f"{format_ratio(seconds / timing.warm)} ({format_duration(seconds)})",
            f"{error:.0e}",
        ]
    return tuple(cells)
