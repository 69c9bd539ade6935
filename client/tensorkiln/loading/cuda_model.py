"""A model on an NVIDIA GPU, which also takes and gives tensors that are there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.loading.c_entry import EntryError, Library
from tensorkiln.loading.c_model import CModel, explained, writable
from tensorkiln.loading.dlpack import CUDA, is_dlpack
from tensorkiln.loading.gpu_call import GpuCall, LateOutputs
from tensorkiln.loading.gpu_tensors import GpuMemory, GpuTensor, TorchMemory, is_torch_tensor
from tensorkiln.loading.model import Opening


class CudaModel(CModel):
    def __init__(self, path: Path, library: Library, opening: Opening) -> None:
        if files := library.fields["libraries"]:
            from tensorkiln.targets import vendor

            for file in files:
                vendor.load(file)
        late = LateOutputs()
        super().__init__(path, library, opening, late.allocate)
        self._gpu_call = GpuCall(self._entry, late)
        # That of the call that is running, unless all its tensors are NumPy's.
        self._memory: GpuMemory | None = None

    @cached_property
    def _own_memory(self) -> GpuMemory:
        return GpuMemory(self._opening.device)

    @cached_property
    def _torch_memory(self) -> TorchMemory:
        return TorchMemory(self._opening.device)

    def wait(self) -> None:
        with self._lock:
            self._check_open()
            explained(self._entry.wait)

    def _run(self, given: Mapping[str, Any], out: Mapping[str, Any] | None) -> list[Any]:
        values = [*given.values(), *out.values()] if out else given.values()
        self._memory = memory = self._memory_for(values)
        if memory is None:
            return super()._run(given, out)
        placed = {name: self._borrow(name, x, "invalid_input") for name, x in given.items()}
        if self._reshaped or out or len(given) != len(self._input_names):
            return self._run_any(placed, out or {})
        tensors = [placed[name] for name in self._input_names]
        for tensor in tensors:
            if not isinstance(tensor, GpuTensor):
                return self._run_any(placed, {})
        try:
            return self._compute(tensors, None)
        except EntryError as error:
            raise self._explain(error, placed) from None

    def _memory_for(self, values: Any) -> GpuMemory | None:
        found = None
        for value in values:
            if is_torch_tensor(value) and self._is_here(value):
                return self._torch_memory.begin()
            if is_dlpack(value):
                found = self._own_memory
        return found

    def _is_here(self, value: Any) -> bool:
        if hasattr(value, "is_cuda"):  # PyTorch's own word comes much sooner than DLPack's.
            return bool(value.is_cuda and value.get_device() == self._opening.device)
        return is_dlpack(value) and value.__dlpack_device__() == (CUDA, self._opening.device)

    def _borrow(self, name: str, value: Any, code: str) -> Any:
        """What is on this card as a `GpuTensor`, and anything else as it is, or as an array."""
        if self._memory is None or not self._is_here(value):
            return value.numpy() if isinstance(value, GpuTensor) else value
        try:
            return self._memory.borrow(value)
        except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
            detail = f"The tensor for {name!r} cannot be read through DLPack ({error})."
            raise kiln_error(
                code, detail, "Pass a contiguous tensor of the model's type."
            ) from error

    def _target(self, name: str, value: Any) -> Any:
        is_scattered = hasattr(value, "is_contiguous") and not value.is_contiguous()
        if is_scattered or not self._is_here(value):
            return writable(name, value)
        return self._borrow(name, value, "invalid_output")

    def _replace_state(self, name: str, value: Any) -> None:
        if self._memory and not isinstance(value, np.ndarray):
            self._memory.synchronize()
        super()._replace_state(name, value)

    def _compute(self, tensors: Sequence[Any], targets: Sequence[Any] | None) -> list[Any]:
        if (memory := self._memory) is None:
            return super()._compute(tensors, targets)
        results = self._gpu_call.run(tensors, targets, memory)
        if self._opening.wait or memory.must_wait:
            self._entry.wait()
        else:
            memory.mark_unfinished(results)
        return results

    def _close(self) -> None:
        self._memory = None
        del self._gpu_call
        self.__dict__.pop("_own_memory", None)
        super()._close()
