"""The jobs of `jobs.py` in new interpreters, whose time includes imports and compilation."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import TableRow, format_duration, format_ratio, time_call

WORKLOADS = {
    "one fit of 1e5 x 20, and its predictions": "one_fit",
    "a paper: 12 models of 189 rows, with tables, tests and effects": "paper",
    "recursive elimination of 30 columns": "elimination",
    "grid search of a text pipeline": "text_grid",
    "forward selection, 3 classes, 380 fits": "forward_selection",
    "3 nested models of 327,346 flights, with tables": "flight_delays",
}
COLUMNS = "job", "ratio", "filled cache", "empty cache", "peer", "`import jax`"
_ROUND_COUNT = 3
_JOBS_PATH = str(Path(__file__).with_name("jobs.py"))


def _time_process(*arguments: str, cache_directory: str) -> float:
    command = [sys.executable, "-W", "ignore", *arguments]
    environment = os.environ | {"JAXLR_CACHE_DIR": cache_directory}
    return time_call(
        partial(subprocess.run, command, env=environment, check=True, stdout=subprocess.DEVNULL)
    )


def _time_round(job: str) -> tuple[float, ...]:
    with TemporaryDirectory() as cache_directory:
        time_process = partial(_time_process, cache_directory=cache_directory)
        empty, filled = (time_process(_JOBS_PATH, job, "jaxlr") for _ in range(2))
        return (
            filled,
            empty,
            time_process(_JOBS_PATH, job, "peer"),
            time_process("-c", "import jax"),
        )


def measure_workload(name: str) -> TableRow:
    rounds = [_time_round(WORKLOADS[name]) for _ in range(_ROUND_COUNT)]
    filled, empty, peer, jax_import = map(min, zip(*rounds, strict=True))
    return (
        name,
        format_ratio(peer / filled),
        *map(format_duration, (filled, empty, peer, jax_import)),
    )
