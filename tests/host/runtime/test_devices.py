"""Data on an accelerator. Each test runs on any GPU, and on a CPU that emulates one."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlr
from jaxlr.core import platform_config
from jaxlr.core.solvers import solver_selection
from jaxlr.host.datasets import in_memory
from jaxlr.host.runtime import device_selection, device_transfer, devices
from jaxlr.host.runtime.devices import enable_float64
from tests import (
    analytic_reference,
    extended_precision_reference,
    ill_conditioned_problems,
    large_ill_conditioned_problems,
)
from tests.data import get_theta, make_multiclass_data, make_well_conditioned_data
from tests.penalized_reference import Regression, compute_optimal_means


@pytest.fixture(params=["emulated", "gpu"])
def to_device(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
        monkeypatch.setenv("JAXLR_SOLVER_CONFIG", "gpu")
    elif jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")

    def transfer_values(values):
        with enable_float64():
            return jax.device_put(values)

    return transfer_values


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [300, 60_000])
def test_device_resident_x_is_not_copied(to_device, monkeypatch, dtype, row_count):
    X, y = make_well_conditioned_data(0, row_count, 8)
    X, datasets, build_dataset = X.astype(dtype), [], in_memory.build_device_dataset

    def record_dataset(*arguments):
        datasets.append(build_dataset(*arguments))
        return datasets[-1]

    monkeypatch.setattr(in_memory, "build_device_dataset", record_dataset)
    device_X = to_device(X)
    model = jaxlr.fit(device_X, to_device(y))
    assert datasets[0].X.values.unsafe_buffer_pointer() == device_X.unsafe_buffer_pointer()
    assert_allclose(get_theta(model), analytic_reference.compute_optimum(X, y), atol=1e-6)
    assert_allclose(model.decision_function(device_X), model.decision_function(X), atol=1e-12)


@pytest.mark.parametrize("order", "CF")
def test_host_data_is_transferred_in_chunks(to_device, monkeypatch, order):
    monkeypatch.setattr(device_transfer, "_CHUNK_BYTES", 7001 * 64)
    X, y = make_well_conditioned_data(0, 60_000, 8)
    model = jaxlr.fit(np.asarray(X, order=order), y)
    assert_allclose(get_theta(model), analytic_reference.compute_optimum(X, y), atol=1e-6)


def test_small_host_data_is_fitted_on_the_cpu(monkeypatch):
    gpu, cpu = SimpleNamespace(platform="gpu"), jax.devices("cpu")[0]
    monkeypatch.setattr(devices, "get_default_device", lambda: gpu)
    assert device_selection.select_device(gpu, 1000, 10_000, (11,)) == cpu
    assert device_selection.select_device(gpu, 10**5, 2 * 10**6, (21,)) is gpu
    with jax.default_device(cpu):  # An explicit device is never replaced.
        assert device_selection.select_device(gpu, 1000, 10_000, (11,)) is gpu


def test_data_beyond_the_device_memory_is_refused():
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 16e9, "bytes_in_use": 1e9})
    device_selection.check_device_memory(np.broadcast_to(0.0, (10**7, 100)), 1, device)
    with pytest.raises(MemoryError, match=r"15 GB are free.*fit_batches"):
        device_selection.check_device_memory(np.broadcast_to(0.0, (2 * 10**7, 100)), 1, device)


@pytest.mark.extended
def test_row_values_stay_on_the_device_and_serve_inference(to_device):
    X, y = make_well_conditioned_data()
    options = {"weights": np.linspace(0.5, 2, 300), "offset": np.linspace(-1, 1, 300)}
    on_device = {name: to_device(values) for name, values in options.items()}
    model = jaxlr.fit(to_device(X), to_device(y > 0), **on_device)
    assert isinstance(model._training.dataset.row_values.y, jax.Array)
    assert model.classes.tolist() == [False, True]
    assert_allclose(model.theta, analytic_reference.compute_optimum(X, y, **options), atol=1e-8)
    expected = jaxlr.fit(X, y, **options)
    assert_allclose(model.inference().cov, expected.inference().cov, atol=1e-10)
    probabilities = model.predict_proba(to_device(X), offset=on_device["offset"])
    assert isinstance(probabilities, jax.Array)
    z = analytic_reference.add_intercept_column(X) @ model.theta + options["offset"]
    assert_allclose(probabilities, expit(np.column_stack([-z, z])), rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("y", np.nan, "y has a missing value .* row 7"),
        ("y", 2.5, "y is continuous"),
        ("weights", -1, "weights is negative at position 7"),
        ("offset", np.inf, "offset has an infinite value"),
    ],
)
def test_invalid_row_values_on_the_device_are_named(to_device, name, value, message):
    X, y = make_well_conditioned_data()
    arguments = {"y": y, "weights": np.ones(300), "offset": np.zeros(300)}
    arguments[name][7] = value
    with pytest.raises(ValueError, match=message):
        jaxlr.fit(to_device(X), **{name: to_device(values) for name, values in arguments.items()})


@pytest.mark.extended
@pytest.mark.full_optimization
def test_subsample_and_tf32_hessians_meet_the_tolerance(to_device, monkeypatch):
    config = replace(platform_config.GPU_CONFIG, small_hessian_threshold=0)
    monkeypatch.setattr(platform_config, "GPU_CONFIG", config)
    cases = [generate(0) for generate in large_ill_conditioned_problems.GENERATORS]
    X, y = make_well_conditioned_data(0, *cases[0].X.shape)
    X[:, 1] = X[:, 0] + 3e-4 * X[:, 1]  # TF32 cannot resolve this difference.
    for case in [ill_conditioned_problems.Case(X=X, y=y, description=""), *cases]:
        if case.X.shape == X.shape and case.sample_weight is None and case.offset is None:
            model = jaxlr.fit(to_device(case.X), to_device(case.y), l2=case.l2)
            expected = extended_precision_reference.compute_optimal_probabilities(case)
            assert np.abs(np.asarray(model.predict_proba(case.X))[:, 1] - expected).max() < 1e-6


@pytest.mark.extended
@pytest.mark.parametrize("perturbation", [1, 1e-4])
def test_float32_products_with_many_classes_meet_the_tolerance(
    to_device, monkeypatch, perturbation
):
    monkeypatch.setattr(solver_selection, "MAX_AUTO_HESSIAN_SIZE", 50)
    monkeypatch.setattr(solver_selection, "MAX_HESSIAN_SIZE", 50)
    X, y = make_multiclass_data(0, 1000, 12, 10)
    X[:, 1] = X[:, 0] + perturbation * X[:, 1]
    model = jaxlr.fit(to_device(X), to_device(y), l2=1e-7)
    expected = compute_optimal_means(Regression("multinomial", X, y, l2=1e-7), model.theta)
    assert np.abs(np.asarray(model.predict_proba(to_device(X))) - expected).max() < 1e-6


def test_float32_solve_has_float32_accuracy(to_device):
    X, y = make_well_conditioned_data(0, 60_000, 64)
    solution = jaxlr.solve(to_device(X.astype(np.float32)), y)
    assert_allclose(solution.theta, analytic_reference.compute_optimum(X, y), atol=2e-5)


@pytest.mark.extended
def test_separation_aliasing_and_nan_on_the_device_are_reported(to_device):
    case = ill_conditioned_problems.make_quasi_separation_case(0)
    with pytest.raises(jaxlr.SeparationError, match="8 of 1000 rows"):
        jaxlr.fit(to_device(case.X), to_device(case.y))
    case = ill_conditioned_problems.make_dummy_trap_case(0)
    with pytest.warns(jaxlr.AliasingWarning, match="column 5"):
        jaxlr.fit(to_device(case.X), case.y)
    case.X[700, 1] = np.nan
    with pytest.raises(ValueError, match="row 700, column 1"):
        jaxlr.fit(to_device(case.X), case.y, l2=1)


def test_fit_many_on_the_device_gives_the_optima(to_device):
    problems = [make_well_conditioned_data(seed) for seed in range(5)]
    X, y = map(np.stack, zip(*problems, strict=True))
    models = jaxlr.fit_many(to_device(X[..., :3]), to_device(y), scan=to_device(X[..., 3]))
    assert_allclose(
        models.coef,
        [analytic_reference.compute_optimum(*problem)[1:] for problem in problems],
        atol=1e-9,
    )
