"""Print a benchmark table, in Markdown."""

import argparse
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from typing import NamedTuple


class Suite(NamedTuple):
    module: str  # It defines WORKLOADS, COLUMNS and measure_workload(name).
    peer_packages: list[str]  # Their versions are printed above the table.


SUITES = {
    "dense": Suite("dense", ["scikit-learn"]),
    "kinds": Suite("multinomial_and_sparse", ["scikit-learn"]),
    "defaults": Suite("peer_defaults", ["scikit-learn"]),
    "paths": Suite("lasso_paths", []),
    "estimators": Suite("estimators", ["scikit-learn"]),
    "inference": Suite("inference", ["statsmodels"]),
    "families": Suite("families", ["statsmodels"]),
    "many": Suite("many_fits", ["statsmodels"]),
    "batches": Suite("batches", ["pyarrow", "scikit-learn"]),
    "variants": Suite("variants", ["scikit-learn"]),
    "scripts": Suite("cold_start", ["scikit-learn", "statsmodels"]),
    "shapes": Suite("row_counts", []),
    "gpu": Suite("gpu", ["optax"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="dense", choices=SUITES)
    parser.add_argument("--only", default="", help="run the workloads whose name contains this")
    args = parser.parse_args()
    suite = SUITES[args.suite]
    module = import_module(f"benchmarks.{suite.module}")
    names = [name for name in module.WORKLOADS if args.only in name]
    if not names:
        parser.error(f"--only={args.only!r} matches none of the workloads {list(module.WORKLOADS)}")

    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *suite.peer_packages))
    print(f"Python {platform.python_version()}, {versions}, {os.cpu_count()} cores\n")
    print("|", " | ".join(module.COLUMNS), "|\n|" + "---|" * len(module.COLUMNS))
    os.environ["JAXLR_CACHE_DIR"] = ""  # A first call compiles, unless a suite sets a directory.
    # One process for each workload, so that its first call includes imports and compilation.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, mp_context=context, max_tasks_per_child=1) as pool:
        for cells in pool.map(module.measure_workload, names):
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
