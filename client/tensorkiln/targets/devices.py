"""The device that runs a target's code in this process."""

from __future__ import annotations

from typing import Any

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.tvm_import import import_tvm


def device_of(target: Target, number: int = 0) -> Any:
    return import_tvm().cpu() if target.is_cpu else import_tvm().device(target.kind, number)


def is_probed(target: Target) -> bool:
    """Whether the hardware probe sees this kind of device, and so can tell that it fits."""
    return target.kind in ("llvm", "cuda", "opencl", "vulkan", "rocm")


def check_device_runtime(target: Target, tvm: Any) -> None:
    kind = target.kind
    if kind != "llvm" and not tvm.get_global_func(f"device_api.{kind}", allow_missing=True):
        raise KilnError(
            "runtime_mismatch",
            f"The installed TVM has no working {kind} runtime.",
            "PyPI's wheel has one for CUDA 13, which needs NVIDIA's driver 580 or newer, and no "
            f"other. Otherwise build TVM's runtime with USE_{kind.upper()}=ON.",
        )
