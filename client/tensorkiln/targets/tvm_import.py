"""The one way in which TensorKiln imports TVM."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from typing import Any

from tensorkiln.targets.wheels import wheel_files


def import_tvm() -> Any:
    """Import TVM without PyTorch and without starting CUDA.

    tvm-ffi imports PyTorch if it is installed, which takes seconds, and then calls
    `torch.cuda.is_available()`. That starts the driver, which a forked child cannot use.
    """
    _choose_threads()
    if sys.modules.get("tvm"):
        return sys.modules["tvm"]
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
    # TVM's CUDA runtime does not look in the wheel for this, and is silently absent without it.
    for library in wheel_files("nvidia/cu13/lib/libcudart.so.13")[:1]:
        ctypes.CDLL(str(library))
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tvm
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return tvm


@cache
def _choose_threads() -> None:
    """By itself TVM starts a thread for every two logical CPUs, whatever a container's quota is."""
    from tensorkiln.targets.probe.cpu import physical_cores

    if "OMP_NUM_THREADS" not in os.environ and (cores := physical_cores()):
        os.environ.setdefault("TVM_NUM_THREADS", str(cores))
