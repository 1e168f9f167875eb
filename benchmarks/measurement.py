"""Measurement and formatting of wall-clock time and resident memory."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAX_COST_GAP = 1e-8  # The relative excess over the optimal cost at which a peer may stop.
COMPARISON_COLUMNS = "workload", "ratio", "jaxlr", "first call", "peer"

type TableRow = tuple[str, ...]


class Timing(NamedTuple):
    """jaxlr's times, in seconds."""

    first_call: float
    warm: float


class PeerTiming(NamedTuple):
    seconds: float
    name: str


def format_comparison(workload: str, timing: Timing, peer: PeerTiming) -> TableRow:
    """Return the cells of COMPARISON_COLUMNS."""
    return (
        workload,
        format_ratio(peer.seconds / timing.warm),
        format_duration(timing.warm),
        format_duration(timing.first_call),
        format_peer_timing(peer),
    )


def format_peer_timing(peer: PeerTiming) -> str:
    return f"{format_duration(peer.seconds)}, {peer.name}"


def format_ratio(ratio: float) -> str:
    """Return two significant digits, with no exponent."""
    return f"{float(f'{ratio:.2g}'):g}x"


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_fastest_call(function: Callable[[], object], min_total_seconds: float = 2.0) -> float:
    """Return the minimum time of at least two calls, repeated for `min_total_seconds`."""
    deadline = time.perf_counter() + min_total_seconds
    times = [time_call(function), time_call(function)]
    while time.perf_counter() < deadline:
        times.append(time_call(function))
    return min(times)


def time_first_and_warm_calls(function: Callable[[], object]) -> Timing:
    return Timing(time_call(function), time_fastest_call(function))


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the process's maximum resident memory during the call. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    function()
    return _read_status_bytes("VmHWM")


def measure_peak_extra_bytes(function: Callable[[], object]) -> int:
    initial_bytes = read_resident_bytes()
    return measure_peak_bytes(function) - initial_bytes


def read_resident_bytes() -> int:
    return _read_status_bytes("VmRSS")


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
