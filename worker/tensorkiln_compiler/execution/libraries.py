"""A model's library as the verifier and the profiler see it, through the entry that users run."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tvm
from safetensors import safe_open

from tensorkiln.contract.manifest import WEIGHTS_FILE, read_manifest
from tensorkiln.loading.c_entry import CEntry, Library
from tensorkiln.loading.c_tensors import aligned_empty
from tensorkiln.loading.seeding import REFERENCE_KEY
from tensorkiln.loading.tvm_entry import TvmEntry, open_library
from tensorkiln_compiler.backends.base import Call
from tensorkiln_compiler.execution import timing
from tensorkiln_compiler.request import FILES_FOLDER

Arrays = Sequence[np.ndarray]
_KERNEL_SECONDS, _ALL_KERNELS_SECONDS = 0.003, 0.2


class LoadedLibrary(Protocol):
    def run(self, arrays: Arrays) -> list[np.ndarray]:
        """With the random numbers that the references get, and state as inputs and outputs."""

    def time_calls(self, arrays: Arrays, seconds: float) -> list[float]:
        """Seconds for each of some calls, with the inputs on the device."""

    def time_kernels(self, arrays: Arrays, wanted: Callable[[str], bool]) -> dict[str, float]:
        """Seconds for one run of each kernel that a call runs, on the tensors that it gets."""


class CLibrary:
    def __init__(self, path: Path) -> None:
        library, weights = Library(path), path.parent / FILES_FOLDER / WEIGHTS_FILE
        signature = library.fields["signature"]
        self._state: dict[str, str] = signature["state"]
        self._inputs, self._outputs = (
            [each["name"] for each in signature[side]] for side in ("inputs", "outputs")
        )
        file = weights if signature["weights"] else None
        self._open = partial(CEntry, library, weights_file=file, key=REFERENCE_KEY)
        self._entry = self._open()

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        returned = iter(self._call(self._entry, arrays)())
        kept = {output: self._entry.get(name) for name, output in self._state.items()}
        return [kept[name] if name in kept else next(returned) for name in self._outputs]

    def time_calls(self, arrays: Arrays, seconds: float) -> list[float]:
        return self._time(self._entry, arrays, seconds)

    def time_kernels(self, arrays: Arrays, wanted: Callable[[str], bool]) -> dict[str, float]:
        times: dict[str, list[float]] = defaultdict(list)
        entry = self._open(on_kernel=lambda name, seconds: times[name].append(seconds))
        self._time(entry, arrays, _ALL_KERNELS_SECONDS, warmed=times.clear)
        return {name: statistics.median(each) for name, each in times.items() if wanted(name)}

    def _time(
        self, entry: CEntry, arrays: Arrays, seconds: float, warmed: Call = lambda: None
    ) -> list[float]:
        placed = [aligned_empty(array.shape, array.dtype) for array in arrays]
        for copy, array in zip(placed, arrays, strict=True):
            copy[...] = array
        call, times = self._call(entry, placed), list[float]()
        call()
        warmed()
        while not times or (sum(times) < seconds and len(times) < timing.MOST_CALLS):
            # State that went on from call to call could outgrow its bounds.
            times.append(timing.once(self._call(entry, placed) if self._state else call))
        return times

    def _call(self, entry: CEntry, arrays: Arrays) -> Callable[[], list[np.ndarray]]:
        named = dict(zip(self._inputs, map(np.asarray, arrays), strict=True))
        for name in self._state:
            entry.set(name, named.pop(name))
        return partial(entry.run, list(named.values()))


class TvmLibrary:
    def __init__(
        self, path: Path, device: tvm.runtime.Device, time_kernel: Callable[[Call, float], float]
    ) -> None:
        self._module, self._device, self._time_kernel = open_library(path), device, time_kernel
        self._weights = [tvm.runtime.tensor(array, device) for array in _weights_of(path)]
        self._entry = TvmEntry(self._module, device)

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        self._entry.set_key(REFERENCE_KEY)
        return [tensor.numpy() for tensor in self._entry.run(self._operands(arrays))]

    def time_calls(self, arrays: Arrays, seconds: float) -> list[float]:
        call = partial(self._entry.main, *self._operands(arrays))
        call()
        self._device.sync()
        return timing.time_calls(call, self._device, seconds)

    def time_kernels(self, arrays: Arrays, wanted: Callable[[str], bool]) -> dict[str, float]:
        times: dict[str, float] = {}

        def watch(name: str, again: Call) -> None:
            if name not in times and wanted(name):
                times[name] = self._time_kernel(again, _KERNEL_SECONDS)

        # A new entry, as a used one replays its CUDA graph without calling the kernels.
        TvmEntry(self._module, self._device, watch).run(self._operands(arrays))
        return times

    def _operands(self, arrays: Arrays) -> list[Any]:
        return [*(tvm.runtime.tensor(array, self._device) for array in arrays), *self._weights]


def _weights_of(library: Path) -> Iterator[np.ndarray]:
    """The separate weights of a build, if it has any, one at a time in the order of `main`."""
    path = library.parent / FILES_FOLDER / WEIGHTS_FILE
    if path.exists() and (signature := read_manifest(library).signature):
        for weight in signature.weights:
            # Opened anew for each, or every page that was read would stay in memory.
            with safe_open(path, framework="np") as file:
                yield file.get_tensor(weight.name)
