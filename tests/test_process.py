"""Process-wide behavior: global state, devices, memory use and signals. Each uses a subprocess."""

import signal
import subprocess
import sys

import pytest

from tests.subprocesses import build_python_command, run_python_script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets rlimits")


@pytest.fixture(autouse=True)
def inherit_optimization_level(monkeypatch, request):
    """Give subprocesses the test's optimization level, so that they share its compiled programs."""
    is_disabled = request.node.get_closest_marker("full_optimization") is None
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_disabled))


def test_import_and_fit_leave_global_state_unchanged(pytestconfig):
    script = """
        import os, warnings
        from tests.data import make_well_conditioned_data
        def get_global_state():
            return dict(jax.config.values), {**os.environ}, np.geterr(), warnings.filters[:]
        before = get_global_state()
        import jaxlr
        assert get_global_state() == before
        lazy_modules = {"optax", "matplotlib", "pandas", "sklearn", "scipy.optimize", "tqdm"}
        assert not lazy_modules & set(sys.modules)
        jax.config.update("jax_num_cpu_devices", 2)  # Raises once a backend has started.
        before = dict(jax.config.values)
        X, y = make_well_conditioned_data()
        model = jaxlr.fit(X.astype(int).tolist(), y.astype(int).tolist())
        assert dict(jax.config.values) == before
        print(model.coef.dtype, jax.numpy.ones(1).dtype)
    """
    assert run_python_script(script, pytestconfig.rootpath) == "float64 float32"


def test_thread_pool_runs_after_main_thread_exits(pytestconfig):
    script = """
        import threading
        from jaxlr.host.runtime.thread_pool import map_in_threads
        def run_after_main_thread():
            threading.main_thread().join()
            print(*map_in_threads(str, range(3)))
        threading.Thread(target=run_after_main_thread).start()
    """
    assert run_python_script(script, pytestconfig.rootpath) == "0 1 2"


def test_fit_runs_on_input_device_or_default_device(pytestconfig):
    script = """
        jax.config.update("jax_num_cpu_devices", 2)
        import jaxlr
        from jaxlr.host.fitting import step_chunks
        from tests.data import make_well_conditioned_data
        start_fit = step_chunks.start_fit
        def print_device_id(*args, **options):
            constants, state = start_fit(*args, **options)
            print(state.theta.device.id)
            return constants, state
        step_chunks.start_fit = print_device_id
        X, y = make_well_conditioned_data()
        jaxlr.fit(X, y)
        jaxlr.fit(jax.device_put(X, jax.devices("cpu")[1]), y)
        with jax.default_device(jax.devices("cpu")[1]):
            jaxlr.fit(X, y)
    """
    assert run_python_script(script, pytestconfig.rootpath).split() == ["0", "1", "1"]


@pytest.mark.default_stride(3)
@linux_only
@pytest.mark.full_optimization
@pytest.mark.parametrize("order", "CF")
def test_large_matrix_is_not_copied(pytestconfig, order):
    script = f"""
        import jaxlr
        from benchmarks.measurement import measure_peak_extra_bytes
        X = np.empty((500_000, 80), order="{order}")
        np.random.default_rng(0).standard_normal(out=X)
        y = np.random.default_rng(1).logistic(size=len(X)) < X[:, 0]
        jaxlr.fit(X, y)
        print(measure_peak_extra_bytes(lambda: jaxlr.fit(X, y)) / X.nbytes)
    """
    assert float(run_python_script(script, pytestconfig.rootpath)) < 0.25


@linux_only
def test_wide_fit_under_memory_limit_converges_or_raises_memory_error(pytestconfig):
    script = """
        import resource, jaxlr
        from tests.data import make_well_conditioned_data
        X, y = np.random.default_rng(0).standard_normal((40, 50_000)), np.arange(40) % 2
        jaxlr.fit(*make_well_conditioned_data())  # Start the backend before setting the limit.
        page_count = int(open("/proc/self/statm").read().split()[0])
        limit = page_count * resource.getpagesize() + 10**9
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print(jaxlr.fit(X, y, l2=1).converged)
        try:
            jaxlr.fit(X[:, :4000], y, l2=1, method="newton")
        except MemoryError as error:
            print(error)
    """
    converged, message = run_python_script(script, pytestconfig.rootpath).splitlines()
    assert converged == "True"
    assert "4000 columns needs about 1.54 GB" in message


@linux_only
def test_sigint_interrupts_fit_and_next_fit_converges(pytestconfig):
    script = """
        import jaxlr, optax, signal
        from tests.data import make_well_conditioned_data
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X, y = make_well_conditioned_data(0, 200_000, 20)
        try:
            jaxlr.fit(X, y, method=optax.sgd(1e-12), max_steps=10**9, progress=True)
        except KeyboardInterrupt:
            model = jaxlr.fit(*make_well_conditioned_data())
            print("stopped", jax.config.jax_enable_x64, model.converged)
    """
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        build_python_command(script), cwd=pytestconfig.rootpath, **pipe_options
    ) as process:
        try:
            assert any("cost=" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "stopped False True\n"
        finally:
            process.kill()
