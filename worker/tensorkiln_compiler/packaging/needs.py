"""What a library needs where it runs, in words."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.targets import cpus, nvidia
from tensorkiln.targets.tools import host_of
from tensorkiln.targets.vendor import LIBRARIES
from tensorkiln_compiler import versions

_OLDEST_DRIVERS = {"11.0": "450.80.02", "12.0": "525.60.13", "13.0": "580.65.06"}
# The newest function of libm that LLVM calls, roundeven, came with this release.
GLIBC_FLOOR = "2.25"
_DEVICES = {
    "opencl": "An OpenCL 1.2 device",
    "metal": "A GPU with Metal 2.3",
    "vulkan": "A Vulkan device",
    "webgpu": "A WebGPU device with the default limits, and int64 values that fit in 32 bits",
    "rocm": "An AMD GPU of architecture {mcpu}, and a ROCm that loads code object version 5",
}


def describe(target: Target, cuda: CudaCode | None, libraries: Sequence[str] = ()) -> list[str]:
    host = host_of(target)
    features = ", ".join(sorted(cpus.required_features(host)))
    needs = [
        _runtime(target),
        "macOS 11 or newer" if cpus.is_macos(host) else f"Linux with glibc {GLIBC_FLOOR} or newer",
        f"An {cpus.architecture(host)} CPU" + (f" with {features}" if features else ""),
    ]
    if cuda:
        needs += _nvidia(cuda)
    elif target.kind in _DEVICES:
        needs.append(_DEVICES[target.kind].format_map(target.resolved))
    return needs + [f"{LIBRARIES[file].name} ({file})" for file in libraries]


def _runtime(target: Target) -> str:
    version = ".".join(versions.toolchain()["apache-tvm"].split(".")[:2])
    runtime = f"The runtime of Apache TVM {version}"
    if target.kind == "webgpu":
        return f"{runtime} with a native WebGPU back end; TVM's own runs only in a browser"
    if target.kind == "llvm" or (
        target.kind == "cuda" and nvidia.cuda_major(target.architectures) == 13
    ):
        return runtime
    return f"{runtime}, built with USE_{target.kind.upper()}=ON"


def _nvidia(cuda: CudaCode) -> list[str]:
    gpu = f"An NVIDIA GPU of architecture {' or '.join(cuda.architectures)}"
    if cuda.ptx:
        gpu += f", or a newer one whose driver is for CUDA {cuda.compiler_cuda} or later"
    driver = f"An NVIDIA driver for CUDA {cuda.driver_cuda} or later"
    if cuda.architectures[0] not in nvidia.BOARD_CPUS:
        driver += f" (version {_OLDEST_DRIVERS[cuda.driver_cuda]})"
    return [gpu, driver]
