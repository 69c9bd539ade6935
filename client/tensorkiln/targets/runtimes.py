"""What a program needs in order to run a target's libraries with TVM alone."""

from __future__ import annotations

from typing import NamedTuple

from tensorkiln.contract.hardware import Target

_TVM = ("tvm_runtime", "tvm_ffi")


class Runtime(NamedTuple):
    # DLPack's name for the device.
    device: str
    # To link with, and to install beside TVM.
    libraries: tuple[str, ...]
    packages: tuple[str, ...] = ()


_RUNTIMES = {
    "llvm": Runtime("kDLCPU", _TVM),
    # A library from 0.1.0 calls the extra one, for its CUDA graph.
    "cuda": Runtime(
        "kDLCUDA", (*_TVM, "tvm_runtime_cuda", "tvm_runtime_extra"), ("nvidia-cuda-runtime==13.*",)
    ),
    "opencl": Runtime("kDLOpenCL", (*_TVM, "tvm_runtime_opencl")),
    "rocm": Runtime("kDLROCM", (*_TVM, "tvm_runtime_rocm")),
    "metal": Runtime("kDLMetal", (*_TVM, "tvm_runtime_metal")),
    "vulkan": Runtime("kDLVulkan", (*_TVM, "tvm_runtime_vulkan")),
    "webgpu": Runtime("kDLWebGPU", (*_TVM, "tvm_runtime_webgpu")),
}


def runtime_of(target: Target) -> Runtime:
    return _RUNTIMES[target.kind]
