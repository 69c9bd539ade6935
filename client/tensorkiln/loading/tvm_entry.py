"""The way into a library that has no C entry: TVM's virtual machine."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorkiln.contract.problem import KilnError
from tensorkiln.loading.dlpack import CPU
from tensorkiln.targets.tvm_import import import_tvm

_KEY_SETTER = "tensorkiln_set_key"


def open_library(path: Path) -> Any:
    import_tvm()
    import tvm_ffi

    # Under a new name: given an old one, dlopen returns the library that was there before.
    # `tvm.runtime.load_module` would follow the link back to the old name.
    with tempfile.TemporaryDirectory() as folder:
        alias = Path(folder) / "model.so"
        alias.symlink_to(path.absolute())
        try:
            return tvm_ffi.load_module(str(alias))
        except RuntimeError as error:
            raise KilnError(
                "invalid_library",
                f"{path} does not load: {str(error).strip()[-500:]}",
                "Compare its SHA-256 with the report's, and see `tensorkiln inspect`.",
            ) from error


class TvmEntry:
    """One caller at a time."""

    def __init__(self, module: Any, device: Any) -> None:
        relax, self.device = import_tvm().relax, device
        # TVM's pool keeps a buffer of every size that it has seen. On a GPU, going without costs a
        # wait for the device at each allocation.
        on_cpu = device.dlpack_device_type() == CPU
        machine = relax.VirtualMachine(module, device, "naive" if on_cpu else "pooled")
        self.main = machine["main"]
        # A library with no random operator has no key to set.
        is_random = module.implements_function(_KEY_SETTER, query_imports=True)
        self._setter = module.get_function(_KEY_SETTER, query_imports=True) if is_random else None

    def set_key(self, key: int) -> None:
        """For the random numbers of this thread's next call."""
        if self._setter is not None:
            self._setter(key)

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        """The outputs, once the device has written them."""
        result = self.main(*tensors)
        self.device.sync()
        return [result] if hasattr(result, "__dlpack__") else list(result)
