"""Small problems that are often separated, and an independent test for separation."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

ORDINAL_CLASS_COUNT = 3


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray


def make_problem(seed, family, row_count=30):
    """Return 4 columns, most of them rare indicators. Every class has a row of positive weight."""
    rng = np.random.default_rng(seed)
    X = (rng.random((row_count, 4)) < rng.uniform(0.05, 0.5, 4)).astype(float)
    X[:, 0] = rng.integers(-2, 3, row_count) if seed % 2 else rng.standard_normal(row_count)
    z = X @ rng.standard_normal(4) * rng.choice([0.3, 1, 6])
    if family == "poisson":
        y = rng.poisson(np.exp(np.minimum(z - rng.uniform(0, 1.5), 3))).astype(float)
    elif family == "ordinal":
        y = np.digitize(z + rng.logistic(size=row_count), [-1, 1]).astype(float)
    else:
        y = (rng.logistic(size=row_count) < z).astype(float)
    weights = rng.choice([0, 0.5, 1, 3], row_count, p=[0.1, 0.3, 0.3, 0.3])
    labels = np.arange(ORDINAL_CLASS_COUNT if family == "ordinal" else 2)
    rows = np.argsort(z)[np.linspace(0, row_count - 1, len(labels), dtype=int)]
    y[rows], weights[rows] = labels, 1
    return Problem(X, y, weights, rng.uniform(-0.5, 0.5, row_count))


def find_separated_rows(X, y, family, weights=None):
    """Return the rows whose loss some recession direction d decreases.

    Maximize sum(t) subject to A d >= t, E d = 0 and 0 <= t <= 1. As d is unbounded, t is 1 for
    each inequality that some d satisfies strictly, and 0 for the others.
    """
    threshold_count = int(y.max()) if family == "ordinal" else 1
    identity, inequalities, equalities, owners = np.eye(threshold_count), [], [], []
    for row in np.flatnonzero(np.ones(len(y)) if weights is None else weights):
        x, label = X[row], int(y[row])
        if family == "ordinal":
            gradients = [np.append(-identity[label - 1], x)] if label > 0 else []
            gradients += [np.append(identity[label], -x)] if label < threshold_count else []
        elif y[row] == 0:
            gradients = [-np.append(1, x)]
        elif y[row] == 1 and family != "poisson":
            gradients = [np.append(1, x)]
        else:
            gradients = []
            equalities.append(np.append(1, x))
        inequalities += gradients
        owners += [row] * len(gradients)
    count, parameter_count = len(owners), threshold_count + X.shape[1]
    result = linprog(
        np.append(np.zeros(parameter_count), -np.ones(count)),
        A_ub=np.hstack([-np.array(inequalities), np.eye(count)]),
        b_ub=np.zeros(count),
        A_eq=np.pad(np.reshape(equalities, (-1, parameter_count)), ((0, 0), (0, count))),
        b_eq=np.zeros(len(equalities)),
        bounds=[(None, None)] * parameter_count + [(0, 1)] * count,
    )
    assert result.success
    return np.unique(np.array(owners)[result.x[parameter_count:] > 0.5])
