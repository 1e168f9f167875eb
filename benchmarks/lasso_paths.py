"""A 100-point lasso path, against glmnet and adelie.

glmnet needs `Rscript`. adelie pins an old NumPy, so ADELIE_PYTHON names an interpreter that has it.
"""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import jaxlr
from benchmarks.measurement import (
    MAX_COST_GAP,
    PeerTiming,
    TableRow,
    format_duration,
    format_peer_timing,
    format_ratio,
    time_first_and_warm_calls,
)
from benchmarks.workloads import Array, compute_log_loss, make_lasso_data

# name -> (row_count, column_count, min_ratio)
WORKLOADS = {
    "few_true(1e5, 200), to 1e-3": (10**5, 200, 1e-3),
    "few_true(1e3, 1e4), to 1e-2": (10**3, 10**4, 1e-2),
    "few_true(5e3, 60), to 1e-3": (5000, 60, 1e-3),
}
COLUMNS = "workload", "ratio", "jaxlr", "first call", "peers", "glmnet at its default"
_TOLERANCES = [10.0**-power for power in range(7, 15)]  # The first is glmnet's default.

# Each script reads the files X (column-major), y and lambda, writes one theta for each lambda, and
# prints its time in seconds.
_GLMNET_SCRIPT = """
suppressMessages(library(glmnet))
read_doubles <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read_doubles("y"); X <- matrix(read_doubles("X"), length(y)); lambda <- read_doubles("lambda")
tol <- as.numeric(commandArgs(TRUE))
control <- list(thresh = tol, maxit = 1e7)
time <- system.time(
  fit <- glmnet(X, y, "binomial", lambda = lambda, standardize = FALSE, control = control))
writeBin(as.vector(as.matrix(coef(fit))), "theta"); cat(time[["elapsed"]])
"""
_ADELIE_SCRIPT = """
import sys, time, adelie, numpy as np
y, lambdas, tol = np.fromfile("y"), np.fromfile("lambda"), float(sys.argv[1])
X, times = np.fromfile("X").reshape(-1, len(y)).T, []
for thread_count in (1, 2):
    start_time = time.perf_counter()
    fit = adelie.grpnet(X, adelie.glm.binomial(y), lmda_path=lambdas, tol=tol, irls_tol=tol,
                        early_exit=False, progress_bar=False, n_threads=thread_count)
    times.append(time.perf_counter() - start_time)
np.column_stack([fit.intercepts, fit.betas.toarray()]).tofile("theta"); print(min(times))
"""


def _find_peer_commands() -> dict[str, list[str]]:
    commands = {}
    if shutil.which("Rscript"):
        commands["glmnet"] = ["Rscript", "-e", _GLMNET_SCRIPT.strip()]
    if python := os.environ.get("ADELIE_PYTHON"):
        commands["adelie"] = [python, "-c", _ADELIE_SCRIPT]
    return commands


def measure_workload(name: str) -> TableRow:
    row_count, column_count, min_ratio = WORKLOADS[name]
    X, y = make_lasso_data(row_count, column_count)
    fit_path = partial(jaxlr.fit_path, X, y, min_ratio=min_ratio)
    timing, path = time_first_and_warm_calls(fit_path), fit_path()

    def compute_costs(thetas: Array) -> Array:
        losses = np.array([compute_log_loss(X, y, theta) for theta in thetas])
        return losses + path.alphas * np.abs(thetas[:, 1:]).sum(axis=1)

    jaxlr_costs, peers = compute_costs(np.array([model.theta for model in path])), []
    default_cell = ""
    with TemporaryDirectory() as directory:
        for file_name, values in {"X": X.T, "y": y, "lambda": path.alphas / row_count}.items():
            np.ascontiguousarray(values).tofile(Path(directory, file_name))
        for peer_name, command in _find_peer_commands().items():
            for tol in _TOLERANCES:
                output = subprocess.check_output([*command, str(tol)], cwd=directory, text=True)
                thetas = np.fromfile(Path(directory, "theta")).reshape(-1, column_count + 1)
                gaps = compute_costs(thetas) / jaxlr_costs - 1
                if gaps.min() < -MAX_COST_GAP:
                    raise RuntimeError(f"{peer_name}'s cost is below jaxlr's by {-gaps.min():.0e}.")
                seconds = float(output.split()[-1])
                if peer_name == "glmnet" and tol == _TOLERANCES[0]:
                    default_cell = f"{format_duration(seconds)}, gap {gaps.max():.0e}"
                if gaps.max() <= MAX_COST_GAP:
                    peers.append(PeerTiming(seconds, f"{peer_name}, tol {tol:.0e}"))
                    break
    return (
        name,
        format_ratio(min(peers).seconds / timing.warm) if peers else "no peer",
        format_duration(timing.warm),
        format_duration(timing.first_call),
        "; ".join(map(format_peer_timing, peers)),
        default_cell,
    )
