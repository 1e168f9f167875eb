"""Separation in the probit, cloglog, Poisson and ordinal families."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxlr
from jaxlr import SeparationError, Status
from tests.host.diagnostics.separation_reference import find_separated_rows, make_problem

FAMILIES = ["probit", "cloglog", "poisson", "ordinal"]
ONES, ZEROS = np.ones(30), np.zeros(30)

pytestmark = pytest.mark.filterwarnings("ignore::jaxlr.AliasingWarning")


def get_separated_rows(fit, *arguments, **options):
    """Return the rows of the fit's SeparationError. If there is none, the fit must converge."""
    try:
        assert fit(*arguments, **options).converged
    except SeparationError as error:
        return error.rows
    return []


def catch_separation_error(X, y, family):
    with pytest.raises(SeparationError) as caught:
        jaxlr.fit(X, y, family=family, weights=ONES + np.arange(30) % 2, offset=ZEROS + 0.1)
    return caught.value


@pytest.mark.default_stride(8)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tol", [None, 0.1])
def test_random_problems_report_the_rows_of_reference_program(family, tol):
    separated_count = 0
    for seed in range(40):
        X, y, weights, offset = make_problem(seed, family)
        l2 = np.eye(4)[seed % 4] * (seed % 3 == 0)
        expected = find_separated_rows(X[:, l2 == 0], y, family, weights)
        options = {"family": family, "l2": l2, "weights": weights, "offset": offset, "tol": tol}
        assert_array_equal(get_separated_rows(jaxlr.fit, X, y, **options), expected, f"{seed=}")
        separated_count += len(expected) > 0
    assert 5 < separated_count < 35


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("family", ["poisson", "ordinal"])
def test_batches_report_the_rows_of_reference_program(family):
    for seed in range(12):
        X, y, weights, _ = make_problem(seed, family)
        batches = list(zip(*(np.split(values, 3) for values in (X, y, weights)), strict=True))
        rows = get_separated_rows(jaxlr.fit_batches, batches.copy, family=family)
        assert_array_equal(rows, find_separated_rows(X, y, family, weights), f"{seed=}")


@pytest.mark.extended
@pytest.mark.usefixtures("x64")
def test_cloglog_solve_diverges_only_on_separated_data():
    for seed in range(40):
        X, y, weights, _ = make_problem(seed, "cloglog")
        if np.linalg.matrix_rank(np.column_stack([ONES, X])[weights > 0]) < 5:
            continue
        is_separated = len(find_separated_rows(X, y, "cloglog", weights)) > 0
        status = jaxlr.solve(X, y, family="cloglog", weights=weights, tol=0.1).status
        assert status == (Status.DIVERGING if is_separated else Status.CONVERGED), f"{seed=}"


@pytest.mark.parametrize(
    ("family", "label", "effect"),
    [
        ("probit", 0, "y is predicted perfectly"),
        ("cloglog", 1, "y is predicted perfectly"),
        ("poisson", 0, "mean tends to 0"),
        ("ordinal", 2, "y is predicted perfectly"),
    ],
)
def test_level_with_one_outcome_is_named_without_firth_remedy(family, label, effect):
    X = np.random.default_rng(0).standard_normal((30, 4))
    y = np.arange(30) % (3 if family == "ordinal" else 2)
    X[:, 3] = (y == label) & (np.arange(30) < 6)
    error = catch_separation_error(X, y, family)
    assert error.columns == [3]
    assert f"{effect} in {int(X[:, 3].sum())} of 30 rows" in str(error)
    assert "l2 > 0" in str(error)
    assert "firth" not in str(error)


def test_ordinal_column_that_splits_one_cut_raises_only_if_other_rows_allow_it():
    X, y = np.random.default_rng(0).standard_normal((30, 4)), np.arange(30) % 3
    X[:, 3] = y == 2
    assert "some class is ruled out" in str(catch_separation_error(X, y, "ordinal"))
    X[0, 3] = 0.5  # A positive coefficient now moves this row of class 0 above those of class 1.
    assert jaxlr.fit(X, y, family="ordinal", weights=ONES + y, offset=ZEROS + 0.1).converged


@pytest.mark.parametrize("family", FAMILIES)
def test_outlier_with_saturated_mean_converges(family):
    X = np.random.default_rng(0).standard_normal((30, 4))
    y = np.arange(30) % (3 if family == "ordinal" else 2)
    X[:, 0] += y
    X[0, 0] = -1e6
    assert jaxlr.fit(X, y, family=family, weights=ONES + y, offset=ZEROS + 0.1).converged
