"""A small kernel takes less time than its launch, so it is timed in replays of a CUDA graph."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import tvm
import tvm_ffi

from tensorkiln_compiler.backends.base import Call

_MOST_LAUNCHES = 20


@contextmanager
def replayed(call: Call, seconds: float) -> Iterator[tuple[Call, int]]:
    """A graph of as many launches as fit in `seconds`, and their number."""
    device, start = tvm.cuda(), time.perf_counter()
    call()
    device.sync()
    launches = max(1, min(_MOST_LAUNCHES, int(seconds / (time.perf_counter() - start))))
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
        yield lambda: _driver("cuGraphLaunch", replay, None), launches
    finally:
        _library().cuGraphExecDestroy(replay)
        _library().cuGraphDestroy(graph)
        _library().cuStreamDestroy_v2(stream)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: Any) -> None:
    status = getattr(_library(), function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
