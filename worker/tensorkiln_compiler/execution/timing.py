"""Times calls of a function that gives a device work."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import tvm

_SAMPLES = 5


def time_calls(
    call: Callable[[], object], device: tvm.runtime.Device, budget: float, most: int = 200
) -> list[float]:
    """Seconds for each of some calls, waiting for the result of each."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < most):
        times.append(_repeat(call, device, 1))
    return times


def median(call: Callable[[], object], device: tvm.runtime.Device, budget: float) -> float:
    """Seconds for one call, from about `budget` seconds of calls made back to back."""
    once = _repeat(call, device, 1)
    if once > budget:
        return min(once, _repeat(call, device, 1)) if once < 20 * budget else once
    count = max(1, min(1000, int(budget / _SAMPLES / once)))
    return statistics.median(_repeat(call, device, count) for _ in range(_SAMPLES))


def _repeat(call: Callable[[], object], device: tvm.runtime.Device, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    device.sync()
    return (time.perf_counter() - start) / count
