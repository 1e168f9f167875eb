"""Columns that depend on earlier ones."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr import AliasingWarning
from tests import analytic_reference, extended_precision_reference, ill_conditioned_problems
from tests.data import get_theta, make_well_conditioned_data

pytestmark = pytest.mark.full_optimization


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(
    ("generator", "column"),
    [
        (ill_conditioned_problems.make_dummy_trap_case, 5),
        (ill_conditioned_problems.make_constant_column_case, 3),
    ],
)
@pytest.mark.parametrize("method", ["auto", "newton", "lbfgs"])
def test_last_dependent_column_gets_zero_coefficient(generator, column, method):
    case = generator(0)
    with pytest.warns(AliasingWarning, match=f"column {column}"):
        model = jaxlr.fit(case.X, case.y, method=method, init=np.ones(case.X.shape[1] + 1))
    assert model.converged
    assert model.aliased == [column]
    assert model.coef[column] == 0
    assert_allclose(
        get_theta(model), np.append(*extended_precision_reference.solve_case(case)), atol=1e-8
    )


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("row_count", [300, 60_000])
def test_several_dependent_columns_are_all_reported(row_count):
    X, y = make_well_conditioned_data(0, row_count, 3)
    a, b, c = X.T
    rare = np.isin(np.arange(row_count), [*np.flatnonzero(y)[40:42], np.flatnonzero(y == 0)[40]])
    frame = pd.DataFrame(
        {"a": a, "zero": 0.0, "copy": a, "b": b, "sum": 0.1 * a + 7 * b, "shifted": b + 1e8}
        | {"rare": rare * 1e-14, "common": ~rare, "c": c}
    )
    with pytest.warns(AliasingWarning, match="'zero', 'copy', 'sum', 'shifted', 'common'"):
        model = jaxlr.fit(frame, y)
    assert model.aliased == ["zero", "copy", "sum", "shifted", "common"]
    kept = np.column_stack([a, b, rare, c])
    expected = analytic_reference.add_intercept_column(kept) @ analytic_reference.compute_optimum(
        kept, y
    )
    assert_allclose(model.decision_function(frame), expected, atol=1e-6)


def test_penalty_intercept_and_weights_change_aliased_columns():
    case = ill_conditioned_problems.make_dummy_trap_case(0)
    assert jaxlr.fit(case.X, case.y, intercept=False).aliased == []
    assert jaxlr.fit(case.X, case.y, l2=[0, 0, 1, 0, 0, 0]).aliased == []
    with pytest.warns(AliasingWarning, match="column 4"):
        jaxlr.fit(case.X[:, :5], case.y, weights=case.X[:, 5] == 0)


def test_wide_gaussian_fit_aliases_last_columns_and_interpolates():
    X, y = make_well_conditioned_data(0, 5, 8)
    with pytest.warns(AliasingWarning, match="columns 4, 5, 6, 7"):
        model = jaxlr.fit(X, y, family="gaussian")
    assert_allclose(model.predict(X), y, atol=1e-12)
