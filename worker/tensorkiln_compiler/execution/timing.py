"""Times one call of a compiled function."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import tvm
import tvm_ffi

_SAMPLES = 5
_LAUNCHES_IN_GRAPH = 20


def time_kernel(call: Callable[[], object], device: tvm.runtime.Device, budget: float) -> float:
    """Seconds for one call, from about `budget` seconds of them, without the host's share."""
    call()
    device.sync()
    if device.type != "cuda":
        return _median(call, device, budget)
    # A small kernel takes less time than its launch, so launches are replayed from a graph.
    start = time.perf_counter()
    call()
    device.sync()
    launches = max(1, min(_LAUNCHES_IN_GRAPH, int(budget / (time.perf_counter() - start))))
    stream = ctypes.c_void_p()
    graph, replay = ctypes.c_void_p(), ctypes.c_void_p()
    _driver("cuStreamCreate", ctypes.byref(stream), 0)
    try:
        _driver("cuStreamBeginCapture_v2", stream, 2)  # relaxed: a workspace may be allocated
        try:
            with tvm_ffi.use_raw_stream(device, stream.value):
                for _ in range(launches):
                    call()
        finally:
            _driver("cuStreamEndCapture", stream, ctypes.byref(graph))
        _driver("cuGraphInstantiateWithFlags", ctypes.byref(replay), graph, ctypes.c_ulonglong(0))
        return _median(lambda: _driver("cuGraphLaunch", replay, None), device, budget) / launches
    finally:
        _library().cuGraphExecDestroy(replay)
        _library().cuGraphDestroy(graph)
        _library().cuStreamDestroy_v2(stream)


def time_calls(
    call: Callable[[], object], device: tvm.runtime.Device, budget: float, most: int = 200
) -> list[float]:
    """Seconds for each of some calls, waiting for the result of each."""
    times: list[float] = []
    while not times or (sum(times) < budget and len(times) < most):
        times.append(_repeat(call, device, 1))
    return times


def _median(call: Callable[[], object], device: tvm.runtime.Device, budget: float) -> float:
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


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: Any) -> None:
    status = getattr(_library(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
