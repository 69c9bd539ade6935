"""Asks NVIDIA's driver for the visible GPUs. This starts CUDA, so it also runs as a script."""

from __future__ import annotations

import ctypes
import json
from typing import Any

LIBRARY = "libcuda.so.1"
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


def query_gpus() -> list[dict[str, Any]]:
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError:
        return []
    if cuda.cuInit(0) != 0:
        return []

    def ask(function: Any, *arguments: int) -> int:
        answer = ctypes.c_int()
        function(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask(cuda.cuDriverGetVersion)
    gpus = []
    for index in range(ask(cuda.cuDeviceGetCount)):
        device = ask(cuda.cuDeviceGet, index)
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        major, minor, multiprocessors = (
            ask(cuda.cuDeviceGetAttribute, attribute, device)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSORS)
        )
        gpus.append(
            {
                "name": name.value.decode(),
                "arch": f"sm_{major}{minor}",
                "multiprocessors": multiprocessors,
                "memory_bytes": memory.value,
                "driver_cuda": f"{version // 1000}.{version % 1000 // 10}",
            }
        )
    return gpus


if __name__ == "__main__":
    print(json.dumps(query_gpus()))
