"""L1 fits on wide data, on a working set of columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.host.fitting import screening
from tests.host.fitting.loss_gradients import compute_loss_gradients


@pytest.mark.default_stride(3)
@pytest.mark.parametrize(("family", "l1"), [("poisson", 300.0), ("ordinal", 3.0)])
def test_screened_fit_satisfies_kkt_conditions_of_all_columns(monkeypatch, family, l1):
    column_counts, fit_path = [], screening.fit_warm_started_path

    def record_column_count(dataset, *arguments):
        column_counts.append(dataset.X.column_count)
        return fit_path(dataset, *arguments)

    monkeypatch.setattr(screening, "fit_warm_started_path", record_column_count)
    rng = np.random.default_rng(0)
    X, offset = rng.standard_normal((80, 900)), np.linspace(-1, 1, 80)
    z = X[:, 5] - X[:, 899] + offset
    if family == "poisson":
        y, offset = rng.poisson(np.exp(4 + z / 2)), offset + 30
    else:
        y = np.digitize(2 * z + rng.logistic(size=80), [-1, 1])
    model = jaxlr.fit(X, y, family=family, l1=l1, offset=offset)
    intercept_gradient, coef_gradient = compute_loss_gradients(model, X, y, offset)
    is_active = model.coef != 0
    assert is_active[[5, 899]].all()
    assert_allclose(intercept_gradient / l1, 0, atol=1e-6)
    assert_allclose(coef_gradient[is_active] / l1, -np.sign(model.coef[is_active]), atol=1e-6)
    assert np.abs(coef_gradient[~is_active]).max() <= l1
    assert max(column_counts) == 128
