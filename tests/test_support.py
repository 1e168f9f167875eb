"""Every combination of family, penalty, storage and entry point works, or raises with the reason.

Each working combination costs a compilation, so by default a subset runs in which every family
meets every entry point, penalty and storage. The others are marked `extended`.
`python -m tests.test_support` prints the table of docs/api.md.
"""

from itertools import product
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxlr
from tests import analytic_reference, family_reference
from tests.data import make_multiclass_data, make_well_conditioned_data
from tests.inference.test_firth import compute_modified_score

X, BINARY_LABELS = make_well_conditioned_data()
RESPONSES = {
    "binomial": BINARY_LABELS,
    "multinomial": make_multiclass_data()[1],
    "gaussian": X[:, 0] + BINARY_LABELS,
} | {
    family: family_reference.draw_response(np.random.default_rng(1), family, X[:, 0] - X[:, 1] / 2)
    for family in family_reference.FAMILY_NAMES
}
PENALTIES = {"none": {}, "L2": {"l2": 2.0}, "L1": {"l1": 2.0}, "Firth": {"firth": True}}
STORAGES = {"dense": np.asarray, "sparse": scipy.sparse.csr_array}
TABLE_ROWS = {
    "binomial": ["binomial"],
    "probit, cloglog, poisson, gaussian, `Family`": [
        "probit",
        "cloglog",
        "poisson",
        "gaussian",
        "gamma",
    ],
    "multinomial": ["multinomial"],
    "ordinal": ["ordinal"],
}


def run_solve(X, y, family, **options):
    with jax.enable_x64(True):
        y = np.eye(3)[y] if family == "multinomial" else y
        return np.asarray(jaxlr.solve(X, y, family=family, **options).theta)


def run_fit_formula(X, y, **options):
    data = X if scipy.sparse.issparse(X) else pd.DataFrame(X, columns=list("abcd")).assign(y=y)
    return jaxlr.fit_formula("y ~ .", data, **options).theta


def run_fit_many(X, y, **options):
    models = jaxlr.fit_many(X, y[None], **options)
    return np.append(models.intercept, models.coef)


def run_fit_path(X, y, l2=0, l1=0, **options):
    return jaxlr.fit_path(X, y, alphas=[l2 + l1], l1_ratio=float(l1 > 0), **options)[0].theta


def run_estimator(X, y, family, l2=0, l1=0, **options):
    estimator = jaxlr.LogisticRegression(l2 + l1, l1_ratio=float(l1 > 0), **options)
    if family not in ("binomial", "multinomial"):
        estimator = jaxlr.LogisticRegression(family=family)
    estimator.fit(X, y)
    return np.column_stack([estimator.intercept_, estimator.coef_]).squeeze()


ENTRY_POINTS = {
    "solve": run_solve,
    "fit": lambda X, y, **options: jaxlr.fit(X, y, **options).theta,
    "fit_formula": run_fit_formula,
    "fit_many": run_fit_many,
    "fit_path": run_fit_path,
    "fit_batches": lambda X, y, **options: jaxlr.fit_batches(lambda: [(X, y)], **options).theta,
    "LogisticRegression": run_estimator,
}


def get_expected_error(entry_point, family, penalty, storage):
    """Return the type and a pattern of the first error, or None if the combination works."""
    is_sparse, is_firth = storage == "sparse", penalty == "Firth"
    is_estimator = entry_point == "LogisticRegression"
    has_class_parameters = family in ("multinomial", "ordinal")
    if is_firth and entry_point in ("fit_path", "fit_batches", "LogisticRegression"):
        return TypeError, "unexpected keyword argument 'firth'"
    if is_estimator and family not in ("binomial", "multinomial"):
        return TypeError, "unexpected keyword argument 'family'"
    if is_sparse and entry_point == "fit_formula":
        return TypeError, "data frame"
    if entry_point == "fit_many" and has_class_parameters:
        return ValueError, f"fit_many .*{family}"
    if entry_point == "fit_many" and is_sparse:
        return TypeError, "X is sparse"
    if is_firth and family != "binomial":
        return ValueError, "firth=True is for the binomial family"
    if is_firth and is_sparse and entry_point == "solve":
        return ValueError, "firth=True needs a dense X"
    return None


def is_in_default_subset(entry_point, family, penalty, storage):
    """Select all refusals, the plain fit of each family, and the binomial fits of one storage."""
    if get_expected_error(entry_point, family, penalty, storage):
        return True
    has_l1, is_sparse = penalty == "L1", storage == "sparse"
    if family == "binomial":
        return has_l1 == is_sparse
    # The other entry points share their compiled programs.
    return entry_point not in ("solve", "fit_batches", "fit_many") and not (has_l1 or is_sparse)


COMBINATIONS = [
    pytest.param(
        *combination, marks=() if is_in_default_subset(*combination) else pytest.mark.extended
    )
    for combination in product(ENTRY_POINTS, RESPONSES, PENALTIES, STORAGES)
]


@pytest.mark.parametrize(("entry_point", "family", "penalty", "storage"), COMBINATIONS)
def test_combination_is_optimal_or_refused(entry_point, family, penalty, storage):
    y, options = RESPONSES[family], PENALTIES[penalty]
    family_argument = family_reference.get_family_argument(family)

    def fit_theta():
        return ENTRY_POINTS[entry_point](STORAGES[storage](X), y, family=family_argument, **options)

    if error := get_expected_error(entry_point, family, penalty, storage):
        with pytest.raises(error[0], match=error[1]):
            fit_theta()
    elif penalty == "Firth":
        assert_allclose(compute_modified_score(fit_theta(), X, y), 0, atol=1e-6)
    elif family in family_reference.FAMILY_NAMES:
        problem = family_reference.Regression(family, X, y, **options)
        assert problem.compute_kkt_residual(fit_theta()) < 1e-7
    else:
        is_linear = family == "gaussian"
        assert (
            analytic_reference.compute_kkt_residual(
                fit_theta(), X, y, is_gaussian=is_linear, **options
            )
            < 1e-7
        )


def format_support_table():
    rows = [["family", "penalty", *(f"`{entry_point}`" for entry_point in ENTRY_POINTS)]]
    for (label, families), penalty in product(TABLE_ROWS.items(), PENALTIES):
        cells = []
        for entry_point in ENTRY_POINTS:
            (storage_count,) = {
                sum(not get_expected_error(entry_point, family, penalty, each) for each in STORAGES)
                for family in families
            }
            cells.append(["no", "dense", "yes"][storage_count])
        rows.append([label, penalty, *cells])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def run_fit_batches(X, y, offset=None):
    return jaxlr.fit_batches(lambda: [(X, y, None, offset)])


INPUT_ENTRY_POINTS = {"fit": jaxlr.fit, "fit_batches": run_fit_batches}


@pytest.mark.extended
@pytest.mark.parametrize("entry_point", INPUT_ENTRY_POINTS)
def test_offset_and_categorical_column_are_optimal(entry_point):
    is_positive = X[:, 1] > 0
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Categorical(is_positive)})
    theta = INPUT_ENTRY_POINTS[entry_point](frame, BINARY_LABELS, offset=X[:, 2]).theta
    design = np.column_stack([X[:, 0], is_positive])
    assert (
        analytic_reference.compute_kkt_residual(theta, design, BINARY_LABELS, offset=X[:, 2]) < 1e-7
    )


def test_manual_contains_the_support_table():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert format_support_table() in page


if __name__ == "__main__":
    print(format_support_table())
