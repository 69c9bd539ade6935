"""Apple's GPUs. The library holds Metal source, which is compiled where it runs."""

from __future__ import annotations

from tensorkiln_compiler.backends.gpu import Gpu
from tensorkiln_compiler.backends.portable.shader import Shader
from tensorkiln_compiler.backends.serialization import DeviceModule, Reader


class Metal(Gpu):
    dialect = Shader("metal", assumes_finite=True)
    device = "A GPU with Metal 2.3"
    most_buffers = 30  # It binds 31, one of which holds the scalars.
    has_float64 = False
    source_file = "kernels.metal"
    # DLight's Metal path imports tensor intrinsics for half a minute, and cannot be switched off.
    dlight_kind = "opencl"

    def source_of(self, module: DeviceModule) -> str:
        reader = Reader(module.data)
        reader.string()
        reader.items(reader.function)
        return "".join(reader.sources().values())
