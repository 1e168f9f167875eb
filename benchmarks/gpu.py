"""jaxlr on data that is already on the default device, against other solvers in JAX.

It needs only jaxlr's dependencies. On a CPU the inputs are a hundredth of the size.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxlr
from benchmarks import gpu_peers
from benchmarks.measurement import (
    MAX_COST_GAP,
    TableRow,
    format_duration,
    time_call,
    time_fastest_call,
)

COLUMNS = (
    "workload",
    "jaxlr",
    "reads of X",
    "first call",
    "first call, later process",
    "hand-written",
    "optax L-BFGS",
)
_MIN_TOTAL_SECONDS = 0.5


class Workload(NamedTuple):
    X: Any
    run: Callable[[], Any]
    # The result of `run` -> the table cells of the hand-written loop and of L-BFGS.
    time_peers: Callable[[Any], tuple[str, str]]


@partial(jax.jit, static_argnums=(0, 1))
def _generate_dense(row_count: int, column_count: int) -> tuple[Array, Array]:
    """Draw from the distribution of `workloads.make_dense_data` with rho = 0.9."""
    keys, columns = jax.random.split(jax.random.key(0), 3), np.arange(column_count)
    root = np.linalg.cholesky(0.9 ** np.abs(columns[:, None] - columns))
    X = jax.random.normal(keys[0], (row_count, column_count)) @ root.T
    score = X @ jax.random.normal(keys[1], (column_count,))
    noise = jax.random.logistic(keys[2], (row_count,))
    return X, (noise < 2 * score / score.std() - 1).astype(float)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _generate_embeddings(
    row_count: int, column_count: int, class_count: int
) -> tuple[Array, Array]:
    """Draw Gaussian classes whose covariance has eigenvalues 1 / k, as embeddings have."""
    keys, rng = jax.random.split(jax.random.key(0)), np.random.default_rng(0)
    centers = rng.standard_normal((class_count, column_count)) * 3.2 / np.sqrt(column_count)
    rotation = np.linalg.qr(rng.standard_normal((column_count, column_count)))[0]
    y = jax.random.randint(keys[0], (row_count,), 0, class_count)
    X = jnp.asarray(centers)[y] + jax.random.normal(keys[1], (row_count, column_count))
    return (X @ (rotation / np.sqrt(np.arange(1, column_count + 1))[:, None])).astype("float32"), y


def _scale_down(count: int) -> int:
    return count // 100 if jax.default_backend() == "cpu" else count


def _time_peer(function: Callable[..., Array], *arguments: Any) -> tuple[str, Array]:
    result = function(*arguments)
    peer_seconds = time_fastest_call(lambda: function(*arguments).block_until_ready(), 0)
    return format_duration(peer_seconds), result


def _time_newton(X: Array, y: Array, l2: float, expected: Any) -> str:
    solve = gpu_peers.solve_newton if X.ndim == 2 else gpu_peers.solve_newton_batch
    cell, theta = _time_peer(solve, X, y, l2)
    np.testing.assert_allclose(theta[..., 1:], expected, atol=1e-5)
    return cell


def _time_lbfgs(X: Array, y: Array, l2: float, model: jaxlr.Model, max_steps: int) -> str:
    """Time L-BFGS until the cost gap is MAX_COST_GAP, or report the gap at `max_steps`."""
    shape, target = model.theta.shape, model.cost * (1 + MAX_COST_GAP)
    solve = partial(gpu_peers.solve_lbfgs, family=model.family, shape=shape, max_steps=max_steps)
    cell, theta = _time_peer(solve, X, y, l2, target)
    gap = gpu_peers.compute_cost(theta.astype(float), X, y, l2, model.family) / model.cost - 1
    return cell if gap <= MAX_COST_GAP else f"{cell}, to a cost gap of {gap:.0e}"


def _build_dense(row_count: int, column_count: int, l2: float = 1.0) -> Workload:
    X, y = _generate_dense(_scale_down(row_count), column_count)
    return Workload(
        X,
        partial(jaxlr.fit, X, y, l2=l2),
        lambda model: (_time_newton(X, y, l2, model.coef), _time_lbfgs(X, y, l2, model, 2000)),
    )


def _build_host_dense(row_count: int, column_count: int) -> Workload:
    X, y = jax.device_get(_generate_dense(row_count, column_count))
    X, y = np.array(X), np.array(y)  # Pageable memory, as users have.
    return Workload(
        X,
        partial(jaxlr.fit, X, y, l2=1),
        lambda model: (_time_newton(X, y, 1.0, model.coef), ""),
    )


def _build_multinomial(row_count: int, column_count: int, class_count: int) -> Workload:
    X, y = _generate_embeddings(_scale_down(row_count), column_count, class_count)
    return Workload(
        X, partial(jaxlr.fit, X, y, l2=1), lambda model: ("", _time_lbfgs(X, y, 1.0, model, 100))
    )


def _build_prediction(row_count: int, column_count: int) -> Workload:
    X, y = _generate_dense(_scale_down(row_count), column_count)
    with jax.default_device("cpu"):
        model = jaxlr.fit(*jax.device_get((X[:2000], y[:2000])), l2=1)

    def time_peers(probabilities: Array) -> tuple[str, str]:
        cell, expected = _time_peer(gpu_peers.predict_proba, X, model.theta)
        assert np.abs(probabilities - expected).max() < 1e-12
        return cell, ""

    return Workload(X, lambda: jax.block_until_ready(model.predict_proba(X)), time_peers)


def _build_stacked_fits(fit_count: int, row_count: int, column_count: int) -> Workload:
    keys = jax.random.split(jax.random.key(0))
    X = jax.random.normal(keys[0], (_scale_down(fit_count), row_count, column_count))
    y = (jax.random.logistic(keys[1], X.shape[:2]) < X[..., 0]).astype(float)
    return Workload(
        X, partial(jaxlr.fit_many, X, y), lambda models: (_time_newton(X, y, 0.0, models.coef), "")
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "`fit`, 1e7 x 100": partial(_build_dense, 10**7, 100),
    "`fit`, 1e6 x 1000": partial(_build_dense, 10**6, 1000),
    "`fit`, 3e6 x 250, no penalty": partial(_build_dense, 3 * 10**6, 250, 0.0),
    "`fit`, 2e5 x 768 x 100 classes, float32": partial(_build_multinomial, 2 * 10**5, 768, 100),
    "`predict_proba`, 1e7 x 100": partial(_build_prediction, 10**7, 100),
    "`fit_many`, 10,000 x 1000 x 10": partial(_build_stacked_fits, 10**4, 1000, 10),
    "`fit` from NumPy, 1000 x 10": partial(_build_host_dense, 1000, 10),
    "`fit` from NumPy, 2e6 x 100": partial(_build_host_dense, 2 * 10**6, 100),
}


def build_workload(name: str) -> Workload:
    jax.config.update("jax_enable_x64", True)
    workload = WORKLOADS[name]()
    jax.block_until_ready(workload.X)
    return workload


def _time_first_call(name: str) -> float:
    return time_call(build_workload(name).run)


def measure_workload(name: str) -> TableRow:
    with TemporaryDirectory() as cache_directory:
        # Two processes share the device.
        os.environ.update(JAXLR_CACHE_DIR=cache_directory, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        X, run, time_peers = build_workload(name)
        first_call_seconds = time_call(run)
        warm_seconds = time_fastest_call(run, _MIN_TOTAL_SECONDS)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            later_process_seconds = pool.submit(_time_first_call, name).result()
    read_count = ""
    if isinstance(X, Array):
        read_seconds = time_fastest_call(lambda: jnp.sum(X).block_until_ready(), 0.1)
        read_count = f"{warm_seconds / read_seconds:.2g}"
    first_calls = map(format_duration, (first_call_seconds, later_process_seconds))
    return name, format_duration(warm_seconds), read_count, *first_calls, *time_peers(run())
