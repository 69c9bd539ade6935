"""Our targets as TVM's. Importing this loads no TVM."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tensorkiln.contract.hardware import Target
from tensorkiln.targets.tvm_import import import_tvm

if TYPE_CHECKING:
    import tvm


def import_tvm_without_cuda() -> None:
    """Call this before anything else imports TVM, and forked children can use the GPU."""
    # Makes any later `torch.cuda.is_available()` ask NVML, which survives a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import_tvm()


def to_tvm(target: Target) -> tvm.target.Target:
    """The target with its host, which for a CPU is the target itself."""
    import tvm

    config = dict(target.resolved)
    host = config.pop("host", config)
    return tvm.target.Target(config, host=tvm.target.Target(host))
