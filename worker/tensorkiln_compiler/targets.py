"""Our targets as TVM's. Importing this loads no TVM."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorkiln.hardware import Target

if TYPE_CHECKING:
    import tvm


def import_tvm_without_cuda() -> None:
    """Import TVM so that children forked afterwards can use the GPU. Call it before anything else
    imports TVM.

    On import, tvm-ffi's optional bridge to PyTorch calls `torch.cuda.is_available()`, which starts
    the driver, and a started driver is unusable after a fork. DLPack works without the bridge.
    """
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
    # Makes any other `torch.cuda.is_available()` ask NVML, which survives a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import tvm  # noqa: F401


def to_tvm(target: Target) -> tvm.target.Target:
    """The target with its host, which for a CPU is the target itself."""
    import tvm

    config = dict(target.resolved)
    host = config.pop("host", config)
    return tvm.target.Target(config, host=tvm.target.Target(host))
