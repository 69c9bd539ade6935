"""The one way in which the verifier, the profiler and the tuner load, run and time a library."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tvm

from tensorkiln.contract.hardware import Target
from tensorkiln.loading.tvm_entry import open_library
from tensorkiln.targets.devices import device_of
from tensorkiln_compiler.backends.base import Call
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.execution import timing
from tensorkiln_compiler.execution.libraries import CLibrary, LoadedLibrary, TvmLibrary


class Executor:
    """For a target that this machine can run."""

    def __init__(self, target: Target) -> None:
        self.backend, self.device = backend_for(target), device_of(target)

    def tensor(self, array: np.ndarray) -> tvm.runtime.Tensor:
        return tvm.runtime.tensor(array, self.device)

    def load(self, path: Path) -> LoadedLibrary:
        """A model's library, where a build has left it."""
        if self.backend.has_c_entry:
            return CLibrary(path)
        return TvmLibrary(path, self.device, self.time_kernel)

    def load_kernel(self, path: Path) -> Callable[..., object]:
        """A library of one kernel, which takes its outputs too."""
        module = open_library(path)
        # With the threads and the memory that it would have in a model: see runtime/trial.c.
        kernel = partial(module["tensorkiln_trial" if self.backend.has_c_entry else "main"])
        if self.backend.has_c_entry:
            weakref.finalize(kernel, module["tensorkiln_end_trial"]).atexit = False
        return kernel

    def time_kernel(self, call: Call, seconds: float) -> float:
        """Seconds for one call, from about that many seconds of them, without the host's share."""
        call()
        self.device.sync()
        with self.backend.repeated(call, seconds) as (repeat, count):
            return timing.median(repeat, self.device, seconds) / count
