"""The statuses that the host revises, and the switch to a fallback solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.host.fitting import step_chunks
from tests.data import make_well_conditioned_data
from tests.family_reference import Regression


@pytest.mark.extended
def test_probit_level_with_only_saturated_rows_converges():
    X, y = make_well_conditioned_data()
    X[:, 3] = np.arange(300) < 2
    X[:2, 0] = np.array([2000, -50]) * np.sign(y @ X[:, 0])
    y[:2] = 1, 0
    X[2:, 0] += np.sign(X[0, 0]) * y[2:]
    model = jaxlr.fit(X, y, family="probit")
    assert model.converged
    assert Regression("probit", X[2:, :3], y[2:]).compute_error(model.theta[:4]) < 1e-6
    assert_allclose(model.predict_proba(X[:2])[:, 1], [1, 0], atol=1e-12)


def test_ill_conditioned_l1_fit_falls_back_to_the_qr_step(monkeypatch):
    configs, start_fit = [], step_chunks.start_fit

    def record_config(data, start, family, config, *arguments, **options):
        configs.append(config)
        return start_fit(data, start, family, config, *arguments, **options)

    monkeypatch.setattr(step_chunks, "start_fit", record_config)
    X, y = make_well_conditioned_data()
    X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    assert jaxlr.fit(X, y, l1=1e-9).converged
    assert [config.has_qr_step for config in configs] == [False, True]
