"""Calls of `tk_run` whose outputs stay on the GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np

from tensorkiln.loading.c_entry import CEntry
from tensorkiln.loading.c_tensors import Argument, Tensor, shape_at
from tensorkiln.loading.dlpack import CUDA, DLTensor, dtype_named
from tensorkiln.loading.gpu_tensors import GpuMemory, GpuTensor


class LateOutputs:
    """Gives a library the memory for outputs whose shape it finds only during a call."""

    def __init__(self) -> None:
        self.memory: GpuMemory | None = None
        self.types: Sequence[np.dtype[Any]] = ()
        self.made: dict[int, GpuTensor | BaseException] = {}

    def allocate(self, place: int, size: int) -> int | None:
        if self.memory is None:
            return None
        dtype = self.types[place]
        try:
            tensor = self.made[place] = self.memory.empty((-(-size // dtype.itemsize),), dtype)
        except BaseException as error:  # It cannot pass through C.
            self.made[place] = error
            return None
        return tensor.data

    def take(self, place: int, shape: tuple[int, ...], memory: GpuMemory) -> GpuTensor:
        made = self.made.get(place)
        if isinstance(made, BaseException):
            raise made
        return memory.empty(shape, self.types[place]) if made is None else made.start(shape)


class GpuCall:
    """It keeps what the last call worked out."""

    def __init__(self, entry: CEntry, late: LateOutputs | None = None) -> None:
        """`late` is the entry's allocator, which `run` needs."""
        self._entry, self._run = entry, entry.library.functions.tk_run
        self._late = late or LateOutputs()
        self._inputs = (DLTensor * len(entry.input_infos))()
        self._outputs = (DLTensor * len(entry.output_infos))()
        self._arguments = list(map(Argument, self._inputs))
        self._results = list(map(Argument, self._outputs))
        self._types = self._late.types = [dtype_named(each["dtype"]) for each in entry.output_infos]
        self._shapes: list[tuple[int, ...] | None] | None = None
        counts = ctypes.c_int(len(self._inputs)), ctypes.c_int(len(self._outputs))
        self._operands = entry.handle, self._inputs, counts[0], self._outputs, counts[1]

    def run(
        self, tensors: Sequence[Tensor], out: Sequence[Tensor | None] | None, memory: GpuMemory
    ) -> list[Any]:
        """Queues it. Gives new tensors, or those of `out`."""
        try:
            self._take(tensors)
            if self._shapes is None:
                self._shapes = self._output_shapes(tensors)
            results: list[Any] = list(out) if out else [None] * len(self._results)
            for place, shape in enumerate(self._shapes):
                if results[place] is None and shape is not None:
                    results[place] = memory.empty(shape, self._types[place])
                self._aim(place, results[place], memory.card)
            self._late.memory = memory
            self._queue(memory.stream)
            return [
                self._keep(place, memory) if result is None else result
                for place, result in enumerate(results)
            ]
        finally:
            self._late.memory = None
            self._late.made.clear()
            for argument in self._arguments + self._results:
                argument.array = None

    def run_in_place(self, tensors: Sequence[Tensor], memory: GpuMemory) -> None:
        """For timing: waits, and leaves the outputs in the model's memory."""
        self._take(tensors)
        for place in range(len(self._results)):
            self._aim(place, None, memory.card)
        self._queue(memory.stream)
        self._entry.wait()

    def _take(self, tensors: Sequence[Tensor]) -> None:
        for argument, tensor in zip(self._arguments, tensors, strict=True):
            if argument.point_at(tensor):
                self._shapes = None

    def _output_shapes(self, tensors: Sequence[Tensor]) -> list[tuple[int, ...] | None]:
        sizes = self._entry.symbol_sizes(tensors)
        return [shape_at(each["shape"], sizes) for each in self._entry.output_infos]

    def _aim(self, place: int, tensor: Tensor | None, card: int) -> None:
        if tensor is None:
            self._outputs[place] = DLTensor(device_type=CUDA, device_id=card)
            self._results[place].forget()
        else:
            self._results[place].point_at(tensor)

    def _queue(self, stream: int) -> None:
        if status := self._run(*self._operands, c_void_p(stream)):
            self._entry.library.check(status)

    def _keep(self, place: int, memory: GpuMemory) -> GpuTensor:
        filled = self._outputs[place]
        return self._late.take(place, tuple(filled.shape[: filled.ndim]), memory)
