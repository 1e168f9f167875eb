"""Regularized logistic regression on degree-6 features of two columns, at three penalties.

The steps follow exercise 5 of Andrew Ng's Stanford OpenClassroom course on machine learning.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

import jaxlr

Array = NDArray[np.float64]

PENALTIES = (0, 1, 10)
expand_features = partial(jaxlr.polynomial_features, degree=6)


def make_ring_data(row_count: int = 200, seed: int = 0) -> tuple[Array, Array]:
    """Return points whose log odds are positive inside an ellipse, and negative outside it."""
    rng = np.random.default_rng(seed)
    radius, angle = 1.1 * np.sqrt(rng.random(row_count)), 2 * np.pi * rng.random(row_count)
    u, v = radius * np.cos(angle), radius * np.sin(angle)
    z = 6 * (0.6 - u**2 - v**2 - 0.5 * u * v)
    return np.column_stack([u, v]), (rng.logistic(size=row_count) < z).astype(np.float64)


def read_rows(path: Path, column_count: int) -> dict[int, list[float]]:
    """Return the numbers of each non-blank line, by line number. Raise for any other content."""
    rows = {}
    # Spreadsheets pad the end of a line, and of the file, with empty cells.
    text = path.read_text(encoding="utf-8-sig", errors="replace").rstrip(", \n")
    for line_number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = [*map(float, line.rstrip(", ").split("," if "," in line else None))]
        except ValueError:
            row = []
        if len(row) != column_count or not all(map(math.isfinite, row)):
            raise ValueError(
                f"{path}, line {line_number}: found {line[:40]!r}. The file must be UTF-8 with no "
                f"header and only numbers, {column_count} on each line, with decimal points and "
                "separated by commas or white space."
            )
        rows[line_number] = row
    if not rows:
        raise ValueError(f"{path} is empty. It must hold numbers, {column_count} on each line.")
    return rows


def read_dataset(x_path: Path, y_path: Path) -> tuple[Array, Array]:
    """Return X and y. Raise if a blank line could be a missing value."""
    x_rows, y_rows = read_rows(x_path, 2), read_rows(y_path, 1)
    both_have_blank_lines = all(max(rows) > len(rows) for rows in (x_rows, y_rows))
    unpaired_lines = x_rows.keys() ^ y_rows.keys()
    if unpaired_lines and (both_have_blank_lines or len(x_rows) != len(y_rows)):
        raise ValueError(
            f"Line {min(unpaired_lines)} has data in only one of {x_path} ({len(x_rows)} rows) and "
            f"{y_path} ({len(y_rows)} rows). Fill it in, or delete that row from both files."
        )
    return np.array(list(x_rows.values())), np.array(list(y_rows.values()))[:, 0]


def print_report(penalty: float, model: jaxlr.Model, features: Array, y: Array) -> None:
    print(f"lambda = {penalty}")
    for step, cost in enumerate(model.cost_history):
        print(f"  step {step:2d}  cost {cost:.10f}")
    correct_count = int(np.sum(model.predict(features) == y))
    print(f"  norm of theta {np.linalg.norm([model.intercept, *model.coef]):.8f}")
    print(f"  accuracy {correct_count / len(y):.1%} ({correct_count} of {len(y)})\n")


def save_figure(models: dict[int, jaxlr.Model], X: Array, y: Array, path: Path) -> None:
    figure = Figure(figsize=(4 * len(models) + 4, 4), layout="constrained")
    *boundary_axes, cost_axes = figure.subplots(1, len(models) + 1)
    for ax, (penalty, model) in zip(boundary_axes, models.items(), strict=True):
        jaxlr.plot.decision_boundary(model, X, y, transform=expand_features, ax=ax)
        ax.set(title=f"λ = {penalty}", xlabel="u", ylabel="v")
        jaxlr.plot.convergence(model, label=f"λ = {penalty}", ax=cost_axes)
    cost_axes.set_title("Newton's method")
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxlr.demo", description=__doc__)
    parser.add_argument(
        "x_file", nargs="?", type=Path, help="two numbers on each line (ex5Logx.dat)"
    )
    parser.add_argument("y_file", nargs="?", type=Path, help="one label on each line (ex5Logy.dat)")
    parser.add_argument("--output", type=Path, default="jaxlr-demo.png", help="the image's path")
    args = parser.parse_args(argv)
    if args.x_file and not args.y_file:
        parser.error("x_file requires y_file; omit both to use generated data")
    try:
        X, y = read_dataset(args.x_file, args.y_file) if args.x_file else make_ring_data()
        features, models = expand_features(X), {}
        for penalty in PENALTIES:
            try:
                models[penalty] = jaxlr.fit(features, y, l2=penalty)
                print_report(penalty, models[penalty], features, y)
            except jaxlr.SeparationError as error:
                print(f"lambda = {penalty}\n  {error}\n")
        if find_spec("matplotlib"):
            save_figure(models, X, y, args.output)
            print(f"Wrote {args.output}")
        else:
            print("For a figure, install the extra jaxlr[plot].")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
