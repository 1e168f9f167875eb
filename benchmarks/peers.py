"""Peer libraries, each at the loosest tolerance that reaches the optimal cost."""

import math
import os
import pickle
import subprocess
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.measurement import MAX_COST_GAP, PeerTiming, time_call, time_fastest_call
from benchmarks.workloads import Array, FitProblem

_TOLERANCES = [10.0**-power for power in range(2, 13)]
_PROBE_STEP_COUNT = 3
_MAX_HESSIAN_COLUMN_COUNT = 10_000

# (tol, max_steps) -> (theta, step count)
type PeerSolver = Callable[[float, int], tuple[Array, int]]


def _fit_scikit_learn(
    problem: FitProblem, solver: str, tol: float, max_steps: int
) -> tuple[Array, int]:
    model = LogisticRegression(
        C=1 / problem.l2 if problem.l2 else np.inf, solver=solver, tol=tol, max_iter=max_steps
    )
    model.fit(problem.input_X, problem.y, problem.weights)
    return np.column_stack([model.intercept_, model.coef_]).squeeze(), int(model.n_iter_[0])


def _start_glum(problem: FitProblem) -> dict[str, PeerSolver]:
    """Return glum as a peer, if GLUM_PYTHON names an interpreter that has it."""
    if not (python := os.environ.get("GLUM_PYTHON")):
        return {}
    command = [python, "-I", str(Path(__file__).with_name("glum_worker.py"))]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def fit_glum(tol: float, max_steps: int) -> tuple[Array, int]:
        pickle.dump((tol, max_steps), worker.stdin)
        worker.stdin.flush()
        return pickle.load(worker.stdout)

    pickle.dump((problem.input_X, problem.y, problem.weights, problem.l2), worker.stdin)
    fit_glum(1.0, 1)  # Excludes the data transfer and the imports from the timed calls.
    return {"glum": fit_glum}


def _select_solvers(problem: FitProblem) -> dict[str, PeerSolver]:
    """Return the solvers, second-order ones first: their time is the timeout of the others.

    liblinear is omitted because it penalizes the intercept, and so minimizes another cost.
    """

    def make_solvers(*names: str) -> dict[str, PeerSolver]:
        return {name: partial(_fit_scikit_learn, problem, name) for name in names}

    if problem.X.shape[1] > _MAX_HESSIAN_COLUMN_COUNT:
        return make_solvers("newton-cg", "lbfgs")
    if problem.y.max() > 1:
        # A multinomial Hessian is slow to form, and coordinate descent takes minutes.
        return make_solvers("newton-cg", "lbfgs", "newton-cholesky", "saga")
    if not isinstance(problem.X, np.ndarray):  # The other solvers take minutes on sparse data.
        return _start_glum(problem) | make_solvers("newton-cholesky", "newton-cg")
    return _start_glum(problem) | make_solvers(
        "newton-cholesky", "newton-cd-gram", "lbfgs", "newton-cg", "newton-cd", "sag", "saga"
    )


def find_fastest_peer(
    problem: FitProblem, compute_gap: Callable[[Array], float]
) -> tuple[PeerTiming, Callable[[], object]]:
    """Return the fastest peer with compute_gap(theta) <= MAX_COST_GAP, and a call that runs it."""
    fastest, run_fastest = PeerTiming(math.inf, "none"), lambda: None
    warnings.simplefilter("ignore")  # The probes stop before convergence.
    for name, solve in _select_solvers(problem).items():
        probe_seconds = time_call(partial(solve, _TOLERANCES[-1], _PROBE_STEP_COUNT))
        if probe_seconds > 1.2 * fastest.seconds + 0.1:
            continue
        max_steps = int(min(_PROBE_STEP_COUNT * (2 * fastest.seconds + 1) / probe_seconds, 10_000))
        for tol in _TOLERANCES:
            start_time = time.perf_counter()
            theta, step_count = solve(tol, max_steps)
            seconds = time.perf_counter() - start_time
            if compute_gap(theta) <= MAX_COST_GAP:
                run_peer = partial(solve, tol, max_steps)
                seconds = seconds if seconds > 2 else time_fastest_call(run_peer, 0.2)
                if seconds < fastest.seconds:
                    fastest, run_fastest = PeerTiming(seconds, f"{name}, tol {tol:.0e}"), run_peer
                break
            if step_count >= max_steps or seconds > 1.5 * fastest.seconds + 0.1:
                break
    return fastest, run_fastest
