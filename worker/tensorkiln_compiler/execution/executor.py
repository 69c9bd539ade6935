"""The one way in which the verifier, the profiler and the tuner load, run and time a library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from safetensors import safe_open

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import WEIGHTS_FILE, read_manifest
from tensorkiln.loading.entry import Entry, open_library
from tensorkiln.loading.seeding import REFERENCE_KEY
from tensorkiln.targets.devices import device_of
from tensorkiln_compiler.backends.base import Call
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.execution import timing
from tensorkiln_compiler.request import FILES_FOLDER


class Executor:
    """For a target that this machine can run."""

    def __init__(self, target: Target) -> None:
        self.backend, self.device = backend_for(target), device_of(target)

    def tensor(self, array: np.ndarray) -> tvm.runtime.Tensor:
        return tvm.runtime.tensor(array, self.device)

    def load(self, path: Path) -> LoadedLibrary:
        """A model's library, where a build has left it."""
        return LoadedLibrary(self, open_library(path), list(map(self.tensor, _weights_of(path))))

    def load_kernel(self, path: Path) -> Callable[..., object]:
        """A library of one kernel, which takes its outputs too."""
        kernel: Callable[..., object] = open_library(path)["main"]
        return kernel

    def time_kernel(self, call: Call, seconds: float) -> float:
        """Seconds for one call, from about that many seconds of them, without the host's share."""
        call()
        self.device.sync()
        with self.backend.repeated(call, seconds) as (repeat, count):
            return timing.median(repeat, self.device, seconds) / count


class LoadedLibrary:
    def __init__(self, executor: Executor, module: Any, weights: list[tvm.runtime.Tensor]) -> None:
        self._executor, self._module, self._weights = executor, module, weights
        self._entry = Entry(module, executor.device)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """With the random numbers that the references get, and state as inputs and outputs."""
        self._entry.set_key(REFERENCE_KEY)
        return [tensor.numpy() for tensor in self._entry.run(self._operands(arrays))]

    def time_calls(self, arrays: Sequence[np.ndarray], seconds: float) -> list[float]:
        """Seconds for each of some calls, with the inputs on the device."""
        call, device = partial(self._entry.main, *self._operands(arrays)), self._executor.device
        call()
        device.sync()
        return timing.time_calls(call, device, seconds)

    def observe(self, arrays: Sequence[np.ndarray], watch: Callable[[str, Call], None]) -> None:
        """One call. After each kernel, `watch` gets its name and a way to run it again."""
        # A new entry, as a used one replays its CUDA graph without calling the kernels.
        Entry(self._module, self._executor.device, watch).run(self._operands(arrays))

    def _operands(self, arrays: Sequence[np.ndarray]) -> list[tvm.runtime.Tensor]:
        return [*map(self._executor.tensor, arrays), *self._weights]


def _weights_of(library: Path) -> Iterator[np.ndarray]:
    """The separate weights of a build, if it has any, one at a time in the order of `main`."""
    path = library.parent / FILES_FOLDER / WEIGHTS_FILE
    if path.exists() and (signature := read_manifest(library).signature):
        for weight in signature.weights:
            # Opened anew for each, or every page that was read would stay in memory.
            with safe_open(path, framework="np") as file:
                yield file.get_tensor(weight.name)
