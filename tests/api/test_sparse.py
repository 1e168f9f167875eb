import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import OneHotEncoder

import jaxlr
from benchmarks.workloads import make_text_data
from jaxlr.core.solvers.solver_selection import Algorithm
from jaxlr.host.fitting import step_chunks
from tests import analytic_reference
from tests.analytic_reference import compute_kkt_residual
from tests.data import draw_labels

rng = np.random.default_rng(0)
X = rng.integers(1, 5, (400, 6)) * (rng.random((400, 6)) < 0.4)
X[:, 0] = 10**6 + rng.integers(0, 9, 400)  # No zeros and a huge mean, like a year.
y = draw_labels(rng, X[:, 1] - X[:, 2] + 0.2 * (X[:, 0] - 10**6 - 4))


def build_csr_with_duplicates(X):
    half = sp.csr_array(X / 2)
    return sp.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr), X.shape)


FORMATS = [
    sp.csr_array,
    sp.csr_matrix,
    sp.csc_array,
    sp.coo_array,
    sp.lil_array,
    sp.dok_array,
    sp.bsr_array,
]
FORMATS += [build_csr_with_duplicates, lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0))]


@pytest.mark.parametrize("convert", FORMATS)
def test_each_sparse_format_matches_reference(convert):
    converted, centered = convert(X), X - [10**6, 0, 0, 0, 0, 0]
    model = jaxlr.fit(converted, y)
    theta = analytic_reference.compute_optimum(centered, y)
    assert_allclose(
        model.decision_function(converted),
        analytic_reference.add_intercept_column(centered) @ theta,
        atol=1e-7,
    )
    assert_array_equal(np.asarray(converted.toarray() if sp.issparse(converted) else converted), X)


def test_solve_matches_reference(x64):
    solution = jaxlr.solve(sp.csr_array(X[:, 1:] * 1.0), y, l2=2.0)
    assert_allclose(solution.theta, analytic_reference.compute_optimum(X[:, 1:], y, 2.0), atol=1e-8)


@pytest.mark.default_stride(5)
@pytest.mark.parametrize(
    ("column_count", "word_count", "l1", "class_count", "expected_algorithm"),
    [
        (60, 3, 0, 2, Algorithm.QUASI_NEWTON),
        (60, 30, 0, 2, Algorithm.SUBSAMPLED_NEWTON),
        (1500, 20, 0, 3, Algorithm.NEWTON_CG),
        (6000, 20, 0.3, 2, Algorithm.NEWTON_CG),
    ],
)
def test_each_solver_satisfies_kkt_conditions(
    monkeypatch, column_count, word_count, l1, class_count, expected_algorithm
):
    algorithms, start_fit = [], step_chunks.start_fit

    def record_algorithm(data, start, family, config, *arguments, **options):
        algorithms.append(config.algorithm)
        return start_fit(data, start, family, config, *arguments, **options)

    monkeypatch.setattr(step_chunks, "start_fit", record_algorithm)
    X, y = make_text_data(9000, column_count, word_count)
    y = y if class_count == 2 else y.astype(int) + (np.arange(9000) % 4 == 0)
    weights = np.arange(9000) % 3
    model = jaxlr.fit(X, y, l2=0.5, l1=l1, weights=weights)
    assert algorithms[-1] == expected_algorithm  # Screening can fit some columns before it.
    assert compute_kkt_residual(model.theta, X, y, 0.5, l1, weights) < 1e-7


@pytest.mark.extended
def test_million_columns_stay_sparse():
    X, y = make_text_data(3000, 10**6, 10)
    tracemalloc.start()
    model = jaxlr.fit(X, y, l2=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e8  # Dense, X would take 2.4e10 bytes.
    assert compute_kkt_residual(model.theta, X, y, 1) < 1e-8
    with pytest.raises(MemoryError, match="l2 > 0"):
        jaxlr.fit(X, y)


def test_separation_aliasing_and_nan_name_their_column():
    modified = X.astype(float)
    modified[:, 5] = (np.arange(400) < 20) & (y == 1)
    with pytest.raises(jaxlr.SeparationError, match="column 5"):
        jaxlr.fit(sp.csr_array(modified), y)
    modified[:, 5] = 2 * modified[:, 4]
    with pytest.warns(jaxlr.AliasingWarning, match="column 5"):
        model = jaxlr.fit(sp.csr_array(modified), y)
    modified[7, 3] = np.nan
    for call in (lambda X: jaxlr.fit(X, y), model.predict):
        with pytest.raises(ValueError, match="row 7, column 3"):
            call(sp.csc_array(modified))


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"l2": 1e-3}])
def test_nested_factors_with_thousands_of_levels_match_reference(options):
    rng = np.random.default_rng(0)
    codes = rng.integers([1500, 900], size=(20_000, 2))
    codes = np.c_[codes, codes[:, 0] % 7]
    X = sp.hstack(
        [OneHotEncoder().fit_transform(codes), rng.normal(50, 9, (len(codes), 1))]
    ).tocsr()
    y = (rng.logistic(size=len(codes)) < np.sin(codes).sum(axis=1) / 3).astype(float)
    model = jaxlr.fit(X, y, **{"l2": 1.0} | options)
    # The Newton step of the hand-derived gradient and Hessian measures the error.
    has_intercept, p = options.get("intercept", True), model.predict_proba(X)[:, 1]
    design = sp.hstack([np.ones((len(y), 1)), X]).tocsr()[:, 1 - has_intercept :]
    l2 = np.append(0, np.full(X.shape[1], options.get("l2", 1.0)))[1 - has_intercept :]
    hessian = (design.T @ design.multiply((p * (1 - p))[:, None])).toarray() + np.diag(l2)
    step = np.linalg.solve(hessian, design.T @ (p - y) + l2 * model.theta[1 - has_intercept :])
    assert np.abs(p * (1 - p) * (design @ step)).max() < 1e-6
