"""OpenCL. The library holds OpenCL C, which is compiled where it runs."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.portable.backend import Portable, ShortNames
from tensorkiln_compiler.backends.portable.shader import Shader
from tensorkiln_compiler.backends.serialization import CodeModule, DeviceModule
from tensorkiln_compiler.lowering.opaque import Expr, rewrite

# Our runtime gives each tensor as a buffer and an offset. TVM's gives a buffer alone.
_PRELUDE = """\
#ifdef WITH_OFFSETS
#define TENSOR(type, name) __global char* name##_buffer, ulong name##_offset
#define FIND(type, name) __global type* restrict name = \\
  (__global type*)(name##_buffer + name##_offset);
#else
#define TENSOR(type, name) __global type* restrict name
#define FIND(type, name)
#endif
#ifndef FLOORED
#define FLOORED
long floor_div(long a, long b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
long floor_mod(long a, long b) { return a - floor_div(a, b) * b; }
#endif
"""
_FLOORED = {tirx.FloorDiv: "floor_div", tirx.FloorMod: "floor_mod"}
_POINTER = re.compile(r"__global (\w+)\* (?:restrict )?(\w+)")
_MENDS = (
    # The threads of a team also talk through global memory.
    (r"barrier\(CLK_LOCAL_MEM_FENCE\)", "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"),
    # So that a compiler may read it in vectors.
    (r"(__local \w+ \w+\[\d+\]);", r"\1 __attribute__((aligned(16)));"),
)


class _OpenClC(Shader):
    def lower_math(self, module: tvm.IRModule) -> tvm.IRModule:
        """TVM writes out a division by a size with several copies of each operand."""

        def call(division: Any) -> Expr:
            if isinstance(division.b, tirx.IntImm) or str(division.ty.dtype) != "int64":
                return division
            return tirx.call_pure_extern("int64", _FLOORED[type(division)], division.a, division.b)

        return rewrite(super().lower_math(module), (tuple(_FLOORED), call))


class OpenCl(Portable):
    dialect = _OpenClC("opencl")
    device = "An OpenCL 1.2 device, and OpenCL's loader"
    driver = "opencl"
    source_file = "kernels.cl"

    @property
    def most_buffers(self) -> int:
        """Every device takes 1,024 bytes of arguments."""
        return 48

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return _ToOpenCl(self.dialect)

    def source_of(self, module: DeviceModule) -> str:
        return CodeModule.parse(module).code.decode()


class _ToOpenCl(ShortNames):
    def generate(self, module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
        parsed = CodeModule.parse(super().generate(module, target))
        source = re.sub(r"(?m)^__kernel void .*[{;]$", _with_offsets, parsed.code.decode())
        for pattern, replacement in _MENDS:
            source = re.sub(pattern, replacement, source)
        # TVM's runtime cuts the source before each of these comments.
        source = re.sub(r"(?m)^// Function: .*\n", lambda found: found[0] + _PRELUDE, source)
        return replace(parsed, code=source.encode()).pack("opencl")


def _with_offsets(signature: re.Match[str]) -> str:
    finds = "".join(f" FIND({kind}, {name})" for kind, name in _POINTER.findall(signature[0]))
    return _POINTER.sub(r"TENSOR(\1, \2)", signature[0]) + finds * signature[0].endswith("{")
