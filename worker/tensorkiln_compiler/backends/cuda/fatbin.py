"""Packs machine code for several architectures, and PTX, into one image for the driver."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from functools import cache

from tensorkiln.targets import toolchain


def pack(major: int, cubins: Mapping[str, bytes], ptx: Mapping[str, bytes]) -> bytes:
    """Both maps are by architecture, such as sm_90a."""
    library, handle = _load(major), ctypes.c_void_p()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, f"nvFatbin{name}")(*arguments):
            raise RuntimeError(f"nvFatbin{name} ended with status {status}")

    # Drivers before CUDA 12.4 cannot read what nvFatbin compresses.
    options = (ctypes.c_char_p * 1)(b"-compress=false")
    call("Create", ctypes.byref(handle), options, ctypes.c_size_t(len(options)))
    try:
        for arch, code in cubins.items():
            call("AddCubin", handle, code, ctypes.c_size_t(len(code)), arch[3:].encode(), b"")
        for arch, code in ptx.items():
            call("AddPTX", handle, code, ctypes.c_size_t(len(code)), arch[3:].encode(), b"", b"")
        size = ctypes.c_size_t()
        call("Size", handle, ctypes.byref(size))
        image = ctypes.create_string_buffer(size.value)
        call("Get", handle, image)
        return image.raw
    finally:
        call("Destroy", ctypes.byref(handle))


@cache
def _load(major: int) -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.nvfatbin_library(major)))
