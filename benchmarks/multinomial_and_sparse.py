"""`jaxlr.fit` with l2=1 on multinomial and sparse data, against the fastest peer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import scipy.sparse

from benchmarks import dense
from benchmarks.measurement import TableRow
from benchmarks.workloads import FitProblem, load_flights_data, make_multiclass_data, make_text_data


def _load_sparse_flights_data() -> tuple[Any, Any]:
    X, y = load_flights_data()
    return scipy.sparse.csr_array(X), y


WORKLOADS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "multiclass(1e5, 50, 10)": partial(make_multiclass_data, 10**5, 50, 10),
    "multiclass(3e4, 20, 4)": partial(make_multiclass_data, 30_000, 20, 4, seed=1),
    "text(2e5, 5e4, 50)": partial(make_text_data, 200_000, 50_000, 50),
    "text(2e4, 2e4, 100)": partial(make_text_data, 20_000, 20_000, 100, seed=1),
    "flights as CSR": _load_sparse_flights_data,
}
COLUMNS = dense.COLUMNS


def measure_workload(name: str) -> TableRow:
    return dense.compare_with_peers(name, FitProblem(*WORKLOADS[name]()))
