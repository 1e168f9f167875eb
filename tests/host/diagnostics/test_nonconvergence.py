"""Fits that stop before they converge."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlr
from jaxlr import ConvergenceWarning, Status
from tests.data import make_well_conditioned_data
from tests.host.diagnostics.separation_reference import find_separated_rows, make_problem

pytestmark = pytest.mark.full_optimization

LOGISTIC = jaxlr.Family(loss=lambda z, y: jnp.logaddexp(0, z) - y * z, mean=jax.nn.sigmoid)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("row_count", [300, 60_000])
@pytest.mark.parametrize("max_steps", [0, 1])
def test_reaching_max_steps_warns_with_remedy(row_count, max_steps):
    with pytest.warns(ConvergenceWarning, match="step limit. Raise max_steps"):
        model = jaxlr.fit(*make_well_conditioned_data(0, row_count, 8), max_steps=max_steps)
    assert (model.converged, model.status, model.steps) == (False, Status.MAX_STEPS, max_steps)


def test_tiny_learning_rate_does_not_converge():
    with pytest.warns(ConvergenceWarning, match='method="auto"'):
        assert not jaxlr.fit(*make_well_conditioned_data(), method=optax.sgd(1e-12)).converged


def test_huge_learning_rate_gives_nonfinite_status():
    with pytest.warns(ConvergenceWarning, match="learning rate"):
        model = jaxlr.fit(*make_well_conditioned_data(), family="gaussian", method=optax.sgd(1e9))
    assert model.status == Status.NONFINITE


def test_catastrophic_cancellation_warns_of_rounding_error():
    X, y = make_well_conditioned_data()
    X[:, 0] = 1e12 + 10 * y + 10 * X[:, 0]
    with pytest.warns(ConvergenceWarning, match="rounding error"):
        assert not jaxlr.fit(X, y, l2=1).converged


@pytest.mark.parametrize("options", [{"method": "newton", "l2": 1}, {}])
def test_oversized_hessian_raises_with_its_size(options):
    with pytest.raises(MemoryError, match=r"100000 .*columns needs about .* GB"):
        jaxlr.fit(np.ones((4, 100_000)), [0, 1, 0, 1], **options)


@pytest.mark.default_stride(3)
@pytest.mark.parametrize("options", [{}, {"tol": 1e-3, "max_steps": 1000}])
def test_custom_family_on_separated_data_warns_that_optimum_may_not_exist(options):
    for seed in range(20):
        X, y, weights, offset = make_problem(seed, "binomial")
        if len(find_separated_rows(X, y, "binomial", weights)) == 0:
            continue
        with pytest.warns() as records:
            model = jaxlr.fit(X, y, family=LOGISTIC, weights=weights, offset=offset, **options)
        assert not model.converged
        assert records[-1].category is ConvergenceWarning
        assert "optimum may not exist" in str(records[-1].message)
