"""Seeded regressions of many kinds, fitted through every entry point and checked to 1e-6.

`python -m tests.differential FIRST_SEED CASE_COUNT [ROW_COUNT [FAMILY [ENTRY_POINT]]]` runs a
range of cases and counts the outcomes. By default the family is one of FAMILIES.
"""

import sys
import warnings
from collections import Counter
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

import jaxlr
from tests import family_reference
from tests.penalized_reference import Regression, compute_optimal_means

COLUMN_COUNT = 4
FAMILIES = ("binomial", "multinomial", "gaussian")
PENALTIES = ("none", "l2", "l1", "l1 and l2")
ENTRY_POINTS = ("fit", "fit sparse", "fit_path", "fit_batches", "solve")
COLUMN_KINDS = (
    "normal",
    "unscaled",
    "heavy-tailed",
    "timestamps",
    "nearly dependent",
    "light outlier",
    "indicators",
)


class Case(NamedTuple):
    problem: Regression
    entry_point: str
    column_kind: str


def generate_columns(rng, kind, row_count):
    """Return X, well-scaled columns that carry its information, and weights."""
    signal = rng.standard_normal((row_count, COLUMN_COUNT))
    X, weights = signal.copy(), rng.uniform(0.5, 2, row_count) ** rng.integers(2)
    if kind == "unscaled":
        X = (X + 10 ** rng.uniform(-1, 5, COLUMN_COUNT)) * 10 ** rng.uniform(-6, 6, COLUMN_COUNT)
    elif kind == "heavy-tailed":
        X = np.exp(rng.uniform(1, 5, COLUMN_COUNT) * X)
    elif kind == "timestamps":
        X[:, 0] = np.round((1.7e9 + rng.uniform(0, 3e7, row_count)) * rng.choice([1, 1000]))
        X[:, 1] = X[:, 0] + np.round(10 ** rng.uniform(1, 4) * (3 + signal[:, 1]))
    elif kind in ("nearly dependent", "light outlier"):
        X[:, 1] = X[:, 0] + 10 ** rng.uniform(-10, -3) * X[:, 1]
        if kind == "light outlier":
            weights[7] = 10 ** rng.uniform(-12, -6)
            X[7, 1] = X[7, 0] + (X[7, 1] - X[7, 0]) * 10 ** rng.uniform(0, 6)
            X[7] *= 10 ** rng.uniform(0, 3)
            signal[:, 1] *= rng.integers(2)
    elif kind == "indicators":  # They sum to the intercept.
        X[:, 0], X[:, 1] = signal[:, 0] > 0, signal[:, 0] <= 0
    return X, signal, weights


def generate_case(seed, row_count=250, family=None, penalty=None, entry_point=None):
    rng = np.random.default_rng(seed)
    options = (FAMILIES, PENALTIES, ENTRY_POINTS, COLUMN_KINDS)
    drawn = [choices[rng.integers(len(choices))] for choices in options]
    family, penalty, entry_point = family or drawn[0], penalty or drawn[1], entry_point or drawn[2]
    X, signal, weights = generate_columns(rng, drawn[3], row_count)
    scores = signal @ rng.standard_normal((COLUMN_COUNT, 4)) / 2
    regression_type = Regression
    if family in family_reference.FAMILY_NAMES:
        regression_type = family_reference.Regression
        intercept = rng.uniform(-2, 20) if family in ("poisson", "gamma") else 0
        y = family_reference.draw_response(rng, family, intercept + scores[:, 0])
    elif family == "gaussian":
        y = scores[:, 0] + rng.standard_normal(row_count)
    else:
        y = np.argmax(
            (scores + rng.gumbel(size=scores.shape))[:, : 2 + 2 * (family != "binomial")], 1
        )
    l2, l1 = (10 ** rng.uniform(-10, 1.5) * (name in penalty) for name in ("l2", "l1"))
    return Case(regression_type(family, X, y, l2, l1, weights), entry_point, drawn[3])


def fit_case(case):
    """Return theta, and the name of the status."""
    problem, entry_point, _ = case
    X, y, weights = problem.X, problem.y, problem.weights
    family = family_reference.get_family_argument(problem.family)
    options = {"family": family, "l2": problem.l2, "l1": problem.l1}
    if entry_point == "solve":
        with jax.enable_x64(True):
            class_count = problem.predictor_count if problem.family == "multinomial" else None
            model = jaxlr.solve(X, y, weights=weights, class_count=class_count, **options)
            return np.asarray(model.theta), jaxlr.Status(int(model.status)).name
    if entry_point == "fit_batches":
        batches = [
            (X[rows], y[rows], weights[rows]) for rows in np.array_split(np.arange(len(y)), 3)
        ]
        model = jaxlr.fit_batches(lambda: iter(batches), **options)
    elif entry_point == "fit_path" and (alpha := problem.l1 + problem.l2):
        path_options = {"alphas": alpha * np.array([100, 3, 1]), "l1_ratio": problem.l1 / alpha}
        model = jaxlr.fit_path(X, y, family=family, weights=weights, **path_options)[-1]
    else:
        X = scipy.sparse.csr_array(X) if entry_point == "fit sparse" else X
        model = jaxlr.fit(X, y, weights=weights, **options)
    return model.theta, model.status.name


def check_case(case):
    """Return the name of the status, and the largest error of a fitted mean if it is CONVERGED."""
    with warnings.catch_warnings(action="ignore"):
        theta, status = fit_case(case)
    if status != "CONVERGED":
        return status, np.nan
    if case.problem.family in family_reference.FAMILY_NAMES:
        return status, case.problem.compute_error(theta)
    expected = compute_optimal_means(case.problem, theta)
    errors = np.abs(case.problem.compute_means(theta) - expected)
    scale = 1 + np.abs(expected) if case.problem.family == "gaussian" else 1
    return status, float(np.max(errors / scale))


def main(first_seed, case_count, row_count=250, family=None, entry_point=None):
    outcomes = Counter()
    for seed in range(first_seed, first_seed + case_count):
        case = generate_case(seed, row_count, family, entry_point=entry_point)
        try:
            status, error = check_case(case)
        except (RuntimeError, jaxlr.SeparationError) as exception:
            status, error = type(exception).__name__, np.nan
        outcome = "WRONG" if status == "CONVERGED" and not error <= 1e-6 else status
        outcomes[outcome] += 1
        if outcome != "CONVERGED":
            problem = case.problem
            penalties = f"l2={problem.l2:.0e} l1={problem.l1:.0e}"
            print(seed, outcome, f"{error:.0e}", problem.family, penalties, *case[1:], flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), *sys.argv[4:])
