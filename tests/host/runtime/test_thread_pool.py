"""The limit on the threads of a fit."""

import threading
import time

import pytest

import jaxlr
from jaxlr.host.runtime import thread_pool
from tests.data import make_well_conditioned_data


@pytest.fixture(autouse=True)
def reset_limits(monkeypatch):
    monkeypatch.delenv("JAXLR_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(thread_pool, "_count_schedulable_cpus", lambda: 64)
    thread_pool._count_usable_cpus.cache_clear()
    yield
    thread_pool._count_usable_cpus.cache_clear()


@pytest.mark.parametrize(
    ("cpu_quota", "variables", "expected_count", "is_restricted"),
    [
        (64, {}, 16, False),
        (3, {}, 3, True),
        (64, {"OMP_NUM_THREADS": "4,2"}, 4, True),
        (3, {"OMP_NUM_THREADS": "8"}, 3, True),
        (3, {"OMP_NUM_THREADS": "none"}, 3, True),
        (64, {"OMP_NUM_THREADS": "1", "JAXLR_THREADS": "20"}, 20, True),
    ],
)
def test_thread_count_follows_quota_and_environment(
    monkeypatch, cpu_quota, variables, expected_count, is_restricted
):
    monkeypatch.setattr("joblib.cpu_count", lambda: cpu_quota)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert thread_pool.get_thread_count() == expected_count
    assert thread_pool.is_thread_count_restricted() == is_restricted


@pytest.mark.parametrize("limit", [1, 3])
def test_pool_uses_at_most_the_limit(monkeypatch, limit):
    monkeypatch.setenv("JAXLR_THREADS", str(limit))
    results = thread_pool.map_in_threads(
        lambda index: time.sleep(0.005) or threading.get_ident(), range(12)
    )
    assert len(set(results)) <= limit


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_invalid_limit_is_named(monkeypatch, value):
    monkeypatch.setenv("JAXLR_THREADS", value)
    with pytest.raises(ValueError, match=f"positive integer, but JAXLR_THREADS='{value}'"):
        jaxlr.fit(*make_well_conditioned_data())
