"""NVIDIA's run-time compiler, through ctypes: several CUDA generations must load side by side."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorkiln.targets import toolchain
from tensorkiln_compiler import versions


class Output(NamedTuple):
    cubin: bytes
    ptx: bytes


class CompileError(Exception):
    """NVRTC's log."""


class Nvrtc:
    def __init__(self, major: int) -> None:
        path = toolchain.nvrtc_library(major)
        # NVRTC opens this by name, and in a wheel it is on no search path.
        self._builtins = [
            ctypes.CDLL(str(each)) for each in path.parent.glob(f"libnvrtc-builtins.so.{major}.*")
        ]
        self._library = ctypes.CDLL(str(path))
        numbers = ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(*map(ctypes.byref, numbers))
        self.version = f"{numbers[0].value}.{numbers[1].value}"
        # Patch releases report the same version.
        headers = versions.toolchain().get("cuda-headers")
        self.identity = f"{self.version}/{path.stat().st_size}/{headers}"
        self._options = [f"-I{folder}" for folder in toolchain.cuda_headers(major)]
        # NVRTC's own cache lives in the driver, so using it would start CUDA in every builder.
        if (numbers[0].value, numbers[1].value) >= (12, 9):
            self._options.append("--no-cache")

    def compile(self, source: str, options: Sequence[str]) -> Output:
        program = ctypes.c_void_p()
        words = [word.encode() for word in (*options, *self._options)]
        self._library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
        )
        try:
            array = (ctypes.c_char_p * len(words))(*words)
            if status := self._library.nvrtcCompileProgram(program, len(words), array):
                log = self._get(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(log or f"NVRTC ended with status {status}")
            return Output(self._get(program, "CUBIN"), self._get(program, "PTX"))
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _get(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{what}")(program, data)
        return data.raw


@cache
def load_nvrtc(major: int) -> Nvrtc:
    return Nvrtc(major)
