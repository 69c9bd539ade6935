"""Vulkan. The library holds SPIR-V, which `spirv/` writes."""

from __future__ import annotations

from pathlib import Path

import tvm

from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.portable.backend import Portable, ShortNames
from tensorkiln_compiler.backends.portable.shader import Shader
from tensorkiln_compiler.backends.portable.spirv.kernel import is_pointer, to_spirv
from tensorkiln_compiler.backends.serialization import CodeModule, DeviceFunction, DeviceModule
from tensorkiln_compiler.lowering.lower import LoweredUnit


class Vulkan(Portable):
    dialect = Shader("vulkan")
    device = "A Vulkan 1.1 device, and Vulkan's loader"
    driver = "vulkan"

    @property
    def most_buffers(self) -> int:
        return int(self.target.resolved["max_per_stage_descriptor_storage_buffer"])

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return _ToSpirv(self.dialect)


class _ToSpirv(ShortNames):
    def lower(self, unit: tvm.IRModule, target: tvm.target.Target) -> LoweredUnit:
        """Into scalar code, and a module for each kernel."""
        with tvm.transform.PassContext(config={"tirx.disable_vectorize": True}):
            host, devices = super().lower(unit, target)
        kernels = [(x, on) for module, on in devices for x in module.functions_items()]
        kernels.sort(key=lambda each: each[0][0].name_hint)
        return host, [(tvm.IRModule(dict([kernel])), on) for kernel, on in kernels]

    def generate(self, module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
        (func,) = module.functions.values()
        code = to_spirv(func, int(target.attrs["max_shared_memory_per_block"]))
        types = ["handle" if is_pointer(each) else str(each.ty.dtype) for each in func.params]
        tags = list(map(str, func.attrs["tirx.kernel_launch_params"]))
        function = DeviceFunction(str(func.attrs["global_symbol"]), types, tags)
        return CodeModule("vulkan", [function], code).pack("vulkan")
