"""Times calls that have ended when they return."""

from __future__ import annotations

import time
from collections.abc import Callable

MOST_CALLS = 200


def once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_calls(call: Callable[[], object], budget: float) -> list[float]:
    """Seconds for each of some calls."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < MOST_CALLS):
        times.append(once(call))
    return times
