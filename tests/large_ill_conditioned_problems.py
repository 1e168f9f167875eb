"""Large problems for which a subsample of the rows is not representative."""

import numpy as np

from tests.data import draw_labels
from tests.ill_conditioned_problems import Case

ROW_COUNT, COLUMN_COUNT = 60_000, 8  # Other test files compile programs for this shape too.


def _draw_base_data(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((ROW_COUNT, COLUMN_COUNT))
    z = X @ rng.standard_normal(COLUMN_COUNT) / 2 - 0.5
    return rng, X, z, draw_labels(rng, z)


def make_periodic_rows_case(seed):
    rng, X, z, _ = _draw_base_data(seed)
    X[:, 0], X[:, 1] = np.arange(ROW_COUNT) % 40 == 0, np.arange(ROW_COUNT) % 6 == 1
    y = draw_labels(rng, z + 3 * X[:, 0])
    return Case(X=X, y=y, description="A strided subsample has only one phase.")


def make_scaled_rare_levels_case(seed):
    rng, X, _, y = _draw_base_data(seed)
    for column, scale in enumerate([1, 1e-15, 1e25]):
        rows = rng.choice(ROW_COUNT, rng.integers(2, 9), replace=False)
        X[:, column] = 0
        X[rows, column], y[rows[:2]] = scale, (0, 1)
    return Case(X=X, y=y, description="A subsample misses the curvature and scale of columns 0-2.")


def make_concentrated_weights_case(seed):
    rng, X, _, y = _draw_base_data(seed)
    weight = np.ones(ROW_COUNT)
    weight[rng.choice(ROW_COUNT, 20)] = 1e7
    return Case(X=X, y=y, sample_weight=weight, description="20 rows have nearly all the weight.")


def make_mostly_zero_weights_case(seed):
    rng, X, _, y = _draw_base_data(seed)
    weight = (rng.random(ROW_COUNT) < 0.01).astype(float)
    X[weight == 0] = 1e300
    return Case(X=X, y=y, sample_weight=weight, description="99% of the rows have weight 0.")


def make_rare_events_case(seed):
    rng, X, _, _ = _draw_base_data(seed)
    y = np.zeros(ROW_COUNT)
    y[rng.choice(ROW_COUNT, ROW_COUNT // 10_000)] = 1
    return Case(X=X, y=y, description="A subsample can contain no event.")


def make_heavy_tails_case(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_cauchy((ROW_COUNT, COLUMN_COUNT))
    y = draw_labels(rng, X.sum(axis=1) / 5)
    return Case(X=X, y=y, description="A few rows dominate X'X.")


def make_aliased_subsample_case(seed):
    rng, X, _, y = _draw_base_data(seed)
    rows = rng.choice(ROW_COUNT, 4, replace=False)
    X[:, 1] = X[:, 0]
    X[rows, 1] += 1
    y[rows[:2]] = 0, 1
    return Case(X=X, y=y, description="Columns 0 and 1 are aliased in a subsample.")


def make_nearly_collinear_case(seed):
    _, X, _, y = _draw_base_data(seed)
    X[:, 1] = X[:, 0] + 1e-8 * X[:, 1]
    return Case(X=X, y=y, description="X'X is singular in float64, although X has full rank.")


def make_raw_polynomial_case(seed):
    rng, X, _, _ = _draw_base_data(seed)
    year = rng.uniform(1990, 2020, ROW_COUNT)
    X[:, :3] = year[:, None] ** [1, 2, 3]
    y = draw_labels(rng, np.sin(year / 5))
    return Case(X=X, y=y, description="Columns 0-2 have large means and are nearly dependent.")


def make_unsampled_outliers_case(seed):
    rng, X, _, y = _draw_base_data(seed)
    X[rng.choice(ROW_COUNT, 3), [0, 1, 2]] = 1e6, 1e9, 1e12
    return Case(X=X, y=y, description="The subsample's optimum has a much higher cost than 0.")


GENERATORS = (
    make_periodic_rows_case,
    make_scaled_rare_levels_case,
    make_concentrated_weights_case,
    make_mostly_zero_weights_case,
    make_rare_events_case,
    make_heavy_tails_case,
    make_aliased_subsample_case,
    make_nearly_collinear_case,
    make_raw_polynomial_case,
    make_unsampled_outliers_case,
)
