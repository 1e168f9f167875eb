"""The number of threads that a fit may use, and the pool that runs them."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

lazy import joblib

_MAX_DEFAULT_THREAD_COUNT = 16  # Memory bandwidth limits a pass before this count does.


def get_thread_count() -> int:
    """Return JAXLR_THREADS, or else the number of CPUs that this process may use."""
    return _read_thread_limit() or min(_count_usable_cpus(), _MAX_DEFAULT_THREAD_COUNT)


def is_thread_count_restricted() -> bool:
    """Return whether XLA's own pool, which has a thread for each CPU, would exceed the limit."""
    return (_read_thread_limit() or _count_usable_cpus()) < _count_schedulable_cpus()


def map_in_threads[T](function: Callable[[int], T], indices: range) -> Iterator[T]:
    """Yield the results in order. Closing the iterator cancels the calls that have not started."""
    try:
        return _get_pool(get_thread_count()).map(function, indices)
    except RuntimeError:  # The pool shuts down with the main thread, while other threads continue.
        return map(function, indices)


def _read_thread_limit() -> int | None:
    if not (value := os.environ.get("JAXLR_THREADS")):
        return None
    if not (value.strip().isdecimal() and int(value) > 0):
        raise ValueError(
            f"JAXLR_THREADS must be a positive integer, but JAXLR_THREADS={value!r:.50}. Unset it "
            "to use every CPU."
        )
    return int(value)


@functools.cache
def _count_usable_cpus() -> int:
    """Apply the affinity, the container's quota, and the limit that joblib gives each worker."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cpu_count = int(joblib.cpu_count())
    return min(int(limit) or cpu_count, cpu_count) if limit.isdecimal() else cpu_count


@functools.cache
def _count_schedulable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.lru_cache(1)
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "jaxlr")
