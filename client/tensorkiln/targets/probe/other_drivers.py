"""Lists OpenCL's or Vulkan's devices, in the order in which a library numbers them.

A driver starts threads, and may crash, so this also runs as a script: other_drivers.py KIND.
"""

from __future__ import annotations

import ctypes
import json
import struct
import sys
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

_MOST = 64
_CL_CPU, _CL_CARDS, _CL_NAME = 2, 4 | 8, 0x102B
_VK_1_1, _VK_INTEGRATED, _VK_DISCRETE, _VK_CPU = 1 << 22 | 1 << 12, 1, 2, 4


def _handles(function: Any, *before: Any) -> list[c_void_p]:
    handles, count = (c_void_p * _MOST)(), c_uint32()
    failed = function(*before, _MOST, handles, byref(count))
    return [] if failed else list(map(c_void_p, handles[: count.value]))


def opencl() -> list[dict[str, Any]]:
    loader, found = ctypes.CDLL("libOpenCL.so.1"), []
    for kind in (_CL_CARDS, _CL_CPU):
        for platform in _handles(loader.clGetPlatformIDs):
            for device in _handles(loader.clGetDeviceIDs, platform, c_uint64(kind)):
                name = ctypes.create_string_buffer(256)
                loader.clGetDeviceInfo(device, _CL_NAME, ctypes.c_size_t(255), name, None)
                found.append(_device("opencl", name.value, kind == _CL_CPU))
    return found


def vulkan() -> list[dict[str, Any]]:
    loader, instance = ctypes.CDLL("libvulkan.so.1"), c_void_p()
    application = ctypes.create_string_buffer(struct.pack("44xI", _VK_1_1))
    info = struct.pack("i20xQ32x", 1, ctypes.addressof(application))
    handles, count, found = (c_void_p * _MOST)(), c_uint32(_MOST), []
    if loader.vkCreateInstance(info, None, byref(instance)):
        return []
    if loader.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
        return []
    for handle in handles[: count.value]:
        properties = ctypes.create_string_buffer(1024)
        loader.vkGetPhysicalDeviceProperties(c_void_p(handle), properties)
        kind, name = struct.unpack_from("16xi256s", properties)
        rank = {_VK_DISCRETE: 0, _VK_INTEGRATED: 1}.get(kind, 2)
        found.append((rank, _device("vulkan", name.partition(b"\0")[0], kind == _VK_CPU)))
    return [device for _, device in sorted(found, key=lambda each: each[0])]


def _device(kind: str, name: bytes, is_software: bool) -> dict[str, Any]:
    return {"kind": kind, "name": name.decode(errors="replace").strip(), "software": is_software}


if __name__ == "__main__":
    try:
        print(json.dumps({"opencl": opencl, "vulkan": vulkan}[sys.argv[1]]()))
    except OSError:  # The loader is not installed.
        print("[]")
