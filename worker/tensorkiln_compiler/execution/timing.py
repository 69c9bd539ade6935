"""Times calls of a function that gives a device work."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import tvm

_SAMPLES = 5
MOST_CALLS = 200


def once(call: Callable[[], object]) -> float:
    """Seconds for a call that has ended when it returns."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_calls(
    call: Callable[[], object], device: tvm.runtime.Device, budget: float
) -> list[float]:
    """Seconds for each of some calls, waiting for the result of each."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < MOST_CALLS):
        times.append(_repeat(call, device, 1))
    return times


def median(call: Callable[[], object], device: tvm.runtime.Device, budget: float) -> float:
    """Seconds for one call, from about `budget` seconds of calls made back to back."""
    first = _repeat(call, device, 1)
    if first > budget:
        return min(first, _repeat(call, device, 1)) if first < 20 * budget else first
    count = max(1, min(1000, int(budget / _SAMPLES / first)))
    return statistics.median(_repeat(call, device, count) for _ in range(_SAMPLES))


def _repeat(call: Callable[[], object], device: tvm.runtime.Device, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    device.sync()
    return (time.perf_counter() - start) / count
