"""Executables that are stored on disk, and kept in memory."""

import json
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlr
from jaxlr.host.runtime import compilation, executable_key, executable_store
from jaxlr.host.runtime.compilation import CompiledFunction
from tests import analytic_reference
from tests.data import make_well_conditioned_data


@pytest.fixture(autouse=True)
def store_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXLR_CACHE_DIR", str(tmp_path))
    # An executable from JAX's own cache is not stored.
    monkeypatch.setattr("jax._src.compilation_cache.is_cache_used", lambda backend: False)
    return tmp_path / "executables"


def run_as_new_process(values, constant=2):
    """Return the result of a program with an empty in-memory cache, and whether it was traced."""
    traces = []

    def add_length(values, constant):
        traces.append(constant)
        return values + len(str(constant))

    result = CompiledFunction(add_length, (1,))(jnp.asarray(values), constant)
    return np.asarray(result), bool(traces)


def test_later_process_does_not_trace_and_reads_new_values():
    assert run_as_new_process([1.0, 2.0])[1]
    result, was_traced = run_as_new_process([5.0, 6.0])
    assert (result.tolist(), was_traced) == ([6, 7], False)


def test_shape_dtype_constants_flags_and_source_are_in_the_key(monkeypatch):
    run_as_new_process([1.0, 2.0])
    assert run_as_new_process([1.0, 2.0, 3.0])[1]
    assert run_as_new_process([1, 2])[1]
    assert run_as_new_process([1.0, 2.0], 30)[0].tolist() == [3, 4]
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_as_text")
    assert run_as_new_process([1.0, 2.0])[1]
    monkeypatch.setattr(executable_key, "_source_hash", "edited")
    assert run_as_new_process([1.0, 2.0])[1]
    monkeypatch.setattr(executable_key, "_describe_device", lambda device: "another CPU")
    assert run_as_new_process([1.0, 2.0])[1]


def test_nothing_is_stored_after_the_source_has_changed(monkeypatch, store_directory):
    monkeypatch.setattr(executable_key, "_hash_source", lambda: "upgraded")
    assert run_as_new_process([1.0]) == ([2], True)
    assert not list(store_directory.glob("*"))


def test_program_with_an_optimizer_is_not_stored(store_directory):
    run_as_new_process([1.0], optax.sgd(0.1))
    assert not list(store_directory.glob("*"))


def evaluate_mean_as_new_process(mean):
    """Return mean'(1) from a program with an empty in-memory cache, and whether it was traced."""
    traces = []

    def differentiate_mean(z, family):
        traces.append(family)
        return jax.grad(family.compute_mean)(z)

    family = jaxlr.Family(loss=lambda z, y: (z - y) ** 2, mean=mean).freeze(np.float32)
    return float(CompiledFunction(differentiate_mean, (1,))(np.float32(1), family)), bool(traces)


def test_family_is_identified_by_its_values_and_derivative_rules():
    def make_mean(factor, derivative):
        mean = jax.custom_jvp(lambda z: z)
        mean.defjvps(lambda tangent, *_: derivative * tangent)
        return lambda z: factor * mean(z)

    results = [
        evaluate_mean_as_new_process(make_mean(*values))
        for values in [(2.0, 1.0), (2.0, 1.0), (3.0, 1.0), (2.0, 5.0)]
    ]
    assert results == [(2, True), (2, False), (3, True), (10, True)]


def capture_directly(table):
    return lambda z: z * jnp.max(table)


def capture_in_derivative_rule(table):
    mean = jax.custom_jvp(lambda z: z)
    mean.defjvps(lambda tangent, *_: tangent * jnp.max(table))
    return mean


@pytest.mark.parametrize("shape", [(), (3,), (300,)])
@pytest.mark.parametrize(
    "capture",
    [capture_directly, lambda table: jax.jit(capture_directly(table)), capture_in_derivative_rule],
)
def test_captured_values_are_current_and_arrays_are_not_stored(store_directory, capture, shape):
    current = []
    family = jaxlr.Family(loss=jnp.subtract, mean=lambda z: current[-1](z))
    program = CompiledFunction(lambda z, family: jax.grad(family.compute_mean)(z), (1,))
    for value in (2, 3):
        current.append(capture(jnp.full(shape, value, np.float32)))
        assert program(np.float32(1), family.freeze(np.float32)) == value
    assert not (shape and list(store_directory.glob("*")))


def test_in_memory_cache_is_bounded_and_cleared_with_jax_caches(traces):
    program = CompiledFunction(lambda value: -value)
    program(np.float32(1))
    jax.clear_caches()
    assert compilation._get_cache_entry.cache_info().currsize == 0
    entry = weakref.ref(compilation._get_cache_entry(program, 0))
    for index in range(compilation.MAX_LOADED_EXECUTABLES):
        assert entry() is not None
        compilation._get_cache_entry(program, index + 1)
    assert entry() is None


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", bytes.swapcase])
def test_damaged_entry_costs_one_compilation(store_directory, damage):
    run_as_new_process([1.0])
    (path,) = store_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert run_as_new_process([1.0]) == ([2], True)
    assert run_as_new_process([1.0]) == ([2], False)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_directory_is_private_or_else_unused(store_directory):
    run_as_new_process([1.0])
    assert store_directory.stat().st_mode & 0o777 == 0o700
    store_directory.chmod(0o777)
    assert run_as_new_process([1.0]) == ([2], True)


@pytest.mark.parametrize("name", ["", os.devnull, "~no-such-user/cache"])
def test_disabled_or_unusable_directory_costs_a_compilation(monkeypatch, name):
    monkeypatch.setenv("JAXLR_CACHE_DIR", name)
    assert [run_as_new_process([1.0]) for _ in range(2)] == [([2], True)] * 2


def test_least_recently_used_entry_is_evicted(monkeypatch, store_directory):
    monkeypatch.setattr(executable_store, "MAX_STORE_BYTES", 2500)
    for age, key in enumerate("ab"):
        executable_store.write_entry(key, bytes(1000))
        os.utime(next(store_directory.glob(f"{key}.*")), (age, age))
    abandoned, foreign = store_directory / ".jaxlr-0123", store_directory / "notes.txt"
    for path in (abandoned, foreign):
        path.write_bytes(bytes(1000))
        os.utime(path, (0, 0))
    executable_store.read_entry("a")
    executable_store.write_entry("c", bytes(1000))
    assert [executable_store.read_entry(key) is None for key in "abc"] == [False, True, False]
    assert (abandoned.exists(), foreign.exists()) == (False, True)


SCRIPT = """
import json, sys
import jax, jaxlr
from tests.data import make_well_conditioned_data

events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
settings = dict(jax.config.values)
seed, row_count, column_count = map(int, sys.argv[1:4])
X, y = make_well_conditioned_data(seed, row_count, column_count)
jaxlr.fit(X, y).save(sys.argv[4])
model = jaxlr.load(sys.argv[4])
model.predict_proba(X[:1])
assert settings == jax.config.values
print(json.dumps([model.theta.tolist(), sum("backend_compile" in name for name in events)]))
"""


@pytest.fixture
def fit_in_new_process(pytestconfig, tmp_path):
    def run_script(*data_arguments):
        """Check the optimum, and return the number of compilations."""
        command = [sys.executable, "-c", SCRIPT, *map(str, data_arguments), tmp_path / "model"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax")}
        result = subprocess.run(
            command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        theta, compilation_count = json.loads(result.stdout)
        expected = analytic_reference.compute_optimum(*make_well_conditioned_data(*data_arguments))
        assert_allclose(theta, expected, atol=1e-8 if data_arguments[1] < 1000 else 1e-6)
        return compilation_count

    return run_script


@pytest.mark.extended
def test_large_fit_compiles_each_program_once_and_a_later_process_none(
    fit_in_new_process, monkeypatch
):
    monkeypatch.setenv("JAXLR_THREADS", "2")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert fit_in_new_process(0, 100_000, 20) == 3  # The start, the loop and a partition's sums.
    assert fit_in_new_process(1, 101_000, 20) == 0


def test_later_process_compiles_nothing_for_other_data_of_the_bucket(
    fit_in_new_process, store_directory
):
    assert fit_in_new_process(0, 300, 4) == 1
    assert fit_in_new_process(1, 420, 9) == 0
    (path,) = store_directory.iterdir()
    assert make_well_conditioned_data(0, 300, 4)[0][0, 0].tobytes() not in path.read_bytes()
    # The next executable comes from JAX's cache, and a stored copy of it would have no code.
    path.unlink()
    fit_in_new_process(2, 300, 4)
    fit_in_new_process(3, 300, 4)
