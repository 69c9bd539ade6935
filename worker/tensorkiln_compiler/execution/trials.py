"""A library of one kernel, which the tuner runs through `runtime/trial.c`."""

from __future__ import annotations

import ctypes
import statistics
from collections.abc import Sequence
from ctypes import byref
from pathlib import Path
from typing import Self

import numpy as np

from tensorkiln.loading.c_entry import SharedObject
from tensorkiln.loading.c_tensors import Argument
from tensorkiln.loading.dlpack import DLTensor

_SAMPLES, _MOST_RUNS = 5, 1000
# As in trial.c.
_RUNS_IN_GRAPH = 20
# tvm-ffi's numbers for the types of values.
_INT, _DLTENSOR = 1, 7


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int64), ("bits", ctypes.c_int64))


class Trial:
    """The arguments are the kernel's, its outputs too. Arrays must be aligned to 64 bytes."""

    def __init__(self, path: Path, arguments: Sequence[np.ndarray | int]) -> None:
        self._file, self._arguments = SharedObject(path), arguments
        self._file.functions.tensorkiln_trial_error.restype = ctypes.c_char_p
        self._tensors = (DLTensor * len(arguments))()
        self._values = (_Value * len(arguments))()
        for argument, tensor, value in zip(arguments, self._tensors, self._values, strict=True):
            if isinstance(argument, np.ndarray):
                Argument(tensor).point_at(argument)
                value.type, value.bits = _DLTENSOR, ctypes.addressof(tensor)
            else:
                value.type, value.bits = _INT, argument

    def __enter__(self) -> Self:
        self._call("open", 0)
        try:
            self._call("take", self._values, len(self._values))
        except RuntimeError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.functions.tensorkiln_trial_close()

    def run(self, times: int = 1) -> float:
        """Seconds for each."""
        self._call("run", times, byref(seconds := ctypes.c_double()))
        return seconds.value / times

    def time(self, budget: float) -> float:
        """Seconds for one run, from about `budget` seconds of runs made back to back."""
        self.run()
        first = self.run()
        if first > budget:
            return min(first, self.run()) if first < 20 * budget else first
        count = max(1, min(_MOST_RUNS, int(budget / _SAMPLES / first)))
        count -= count % _RUNS_IN_GRAPH * (count > _RUNS_IN_GRAPH)
        return statistics.median(self.run(count) for _ in range(_SAMPLES))

    def result(self, number: int) -> np.ndarray:
        """A copy of what an argument holds now."""
        self._call("fetch", number)
        return np.array(self._arguments[number])

    def _call(self, name: str, *arguments: object) -> None:
        functions = self._file.functions
        if getattr(functions, f"tensorkiln_trial_{name}")(*arguments):
            raise RuntimeError(functions.tensorkiln_trial_error().decode(errors="replace"))
