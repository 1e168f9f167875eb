import gc
import os
from collections import Counter
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Splitting a program for parallel code generation only adds work when every core is busy.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
# The workers inherit this. Idle BLAS threads would spin on the other worker's core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# jaxlr must work under the strictest settings that a user might have.
jax.config.update("jax_numpy_rank_promotion", "raise")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)  # Before the selection by `-m`.
def pytest_collection_modifyitems(items):
    """Apply the `default_stride` marker, and order the tests."""
    case_counts = Counter()
    for item in items:
        if marker := item.get_closest_marker("default_stride"):
            if case_counts[item.function] % marker.args[0]:
                item.add_marker("extended")
            case_counts[item.function] += 1
    # Tests that clear JAX's caches run last, since later tests would trace again.
    items.sort(key=lambda item: "traces" in item.fixturenames)
    # Tracing allocates many objects, and each collection would visit all imported modules.
    gc.set_threshold(200_000, 50, 100)


def pytest_sessionstart(session):
    """Share compiled programs among the workers and their children: they are most of the time."""
    options = {
        "jax_compilation_cache_dir": str(session.config.rootpath / ".pytest_cache" / "jax"),
        "jax_traceback_in_locations_limit": 0,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    os.environ["JAXLR_CACHE_DIR"] = str(session.config.rootpath / ".pytest_cache" / "jaxlr")
    # The workers and their children share a GPU, if there is one.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(autouse=True)
def set_optimization_level(request):
    """Compile a third faster, except in tests that need the numerics of a user's programs."""
    is_marked = request.node.get_closest_marker("full_optimization") is not None
    jax.config.update("jax_disable_most_optimizations", not is_marked)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the exercise data in ../shared/data, which cannot be redistributed")
    return SHARED_DATA


@pytest.fixture
def traces(monkeypatch):
    """A list that grows each time JAX traces the solver's step."""
    from jaxlr.core.solvers import methods

    calls, step = [], methods.take_step
    monkeypatch.setattr(methods, "take_step", lambda *args: calls.append(1) or step(*args))
    monkeypatch.setenv("JAXLR_CACHE_DIR", "")
    jax.clear_caches()
    return calls
