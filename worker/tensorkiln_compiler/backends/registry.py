"""The back end of each kind of target."""

from __future__ import annotations

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.base import Backend
from tensorkiln_compiler.backends.cpu.backend import Cpu
from tensorkiln_compiler.backends.cuda.backend import Cuda
from tensorkiln_compiler.backends.portable.metal import Metal
from tensorkiln_compiler.backends.portable.opencl import OpenCl
from tensorkiln_compiler.backends.portable.rocm import Rocm
from tensorkiln_compiler.backends.portable.vulkan import Vulkan
from tensorkiln_compiler.backends.portable.webgpu import WebGpu

BACKENDS: dict[str, type[Backend]] = {
    "llvm": Cpu,
    "cuda": Cuda,
    "metal": Metal,
    "opencl": OpenCl,
    "rocm": Rocm,
    "vulkan": Vulkan,
    "webgpu": WebGpu,
}


def backend_for(target: Target) -> Backend:
    return BACKENDS[target.kind](target)
