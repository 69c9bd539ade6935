"""WebGPU, within its default limits. The library holds WGSL."""

from __future__ import annotations

from pathlib import Path

import tvm

from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.backends.portable import wgsl
from tensorkiln_compiler.backends.portable.shader import Shader
from tensorkiln_compiler.backends.serialization import DeviceModule, Reader


class WebGpu(Gpu):
    dialect = Shader("webgpu", assumes_finite=True)
    device = "A WebGPU device with the default limits"
    has_float64 = False
    source_file = "kernels.wgsl"

    @property
    def most_buffers(self) -> int:
        return wgsl.MOST_BUFFERS

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return _ToValidWgsl(self.dialect)

    def source_of(self, module: DeviceModule) -> str:
        reader = Reader(module.data)
        reader.items(reader.function)
        return "".join(reader.sources().values())

    def runtime_need(self) -> str:
        return " with a native WebGPU back end; TVM's own runs only in a browser"


class _ToValidWgsl(DeviceCompiler):
    def generate(self, module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
        return wgsl.generate(module, target)
