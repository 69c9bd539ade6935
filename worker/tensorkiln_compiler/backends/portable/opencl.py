"""OpenCL. The library holds OpenCL C, which is compiled where it runs."""

from __future__ import annotations

import hashlib
from pathlib import Path

import tvm

from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.backends.portable.shader import Shader
from tensorkiln_compiler.backends.serialization import DeviceModule, Reader
from tensorkiln_compiler.lowering.lower import LoweredUnit


class OpenCl(Gpu):
    dialect = Shader("opencl")
    device = "An OpenCL 1.2 device"
    source_file = "kernels.cl"

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return _WithShortNames(self.dialect)

    def source_of(self, module: DeviceModule) -> str:
        reader = Reader(module.data)
        reader.string()
        reader.items(reader.function)
        return reader.string().decode()


class _WithShortNames(DeviceCompiler):
    """A fused kernel's name lists its operators. PoCL makes a file name of it, and aborts."""

    def lower(self, unit: tvm.IRModule, target: tvm.target.Target) -> LoweredUnit:
        (variable, func), *others = unit.functions_items()
        name = variable.name_hint
        if others or len(name) <= 100:
            return super().lower(unit, target)
        short = f"{name[:80]}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"
        renamed = tvm.IRModule({short: func.with_attr("global_symbol", short)})
        host, devices = super().lower(renamed, target)
        # The program still calls the host function by its full name.
        symbol = str(host[short].attrs["global_symbol"]).replace(short, name)
        return tvm.IRModule({name: host[short].with_attr("global_symbol", symbol)}), devices
