"""The functions of `tensorkiln.h`, for NumPy arrays. `load` and the compiler both use them."""

from __future__ import annotations

import _ctypes
import ctypes
import itertools
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.contract.late_error import kiln_error
from tensorkiln.loading.c_tensors import Argument, Result
from tensorkiln.loading.dlpack import DLTensor

# Gets each kernel's name and seconds.
OnKernel = Callable[[str, float], None]
_ON_KERNEL = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, ctypes.c_double)
_openings = itertools.count()


class Status(IntEnum):
    BAD_ARGUMENT = 1
    BAD_INPUT = 2
    BAD_OUTPUT = 3
    BAD_WEIGHTS = 4
    WRONG_HARDWARE = 5
    NO_MEMORY = 6
    FAULT = 7


class EntryError(RuntimeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = Status(status)


class Options(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("device", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("seed", ctypes.c_uint64),
        ("weights_file", c_char_p),
        ("on_kernel", _ON_KERNEL),
        ("context", c_void_p),
        ("key", ctypes.c_uint64),
    )


class Library:
    """The file as it was when it was opened. It is unloaded when nothing refers to this."""

    def __init__(self, path: Path) -> None:
        # Given a name that it has seen, dlopen returns the library that was there before. So the
        # same path is spelled differently each time.
        steps = f"{next(_openings):b}".replace("0", "./").replace("1", ".//")
        try:
            self.functions = functions = ctypes.CDLL(f"{path.absolute().parent}/{steps}{path.name}")
            weakref.finalize(self, _ctypes.dlclose, functions._handle).atexit = False
            functions.tk_manifest.restype = functions.tk_error.restype = c_char_p
            self.fields: dict[str, Any] = json.loads(functions.tk_manifest())
        except (OSError, AttributeError, ValueError) as error:
            raise kiln_error(
                "invalid_library",
                f"{path} does not load: {str(error).replace(f'/{steps}', '/').strip()[-500:]}",
                "Compare its SHA-256 with the report's, and see `tensorkiln inspect`.",
            ) from error

    def check(self, status: int) -> None:
        if status:
            raise EntryError(status, self.functions.tk_error().decode(errors="replace"))


class CEntry:
    """One TkModel, for one caller at a time. A call releases the GIL."""

    def __init__(
        self,
        library: Library,
        *,
        weights_file: Path | None = None,
        threads: int = 0,
        seed: int = 0,
        key: int = 0,
        on_kernel: OnKernel | None = None,
    ) -> None:
        self._library, self._handle, functions = library, c_void_p(), library.functions
        self._options = Options(ctypes.sizeof(Options), threads=threads, seed=seed, key=key)
        self._options.weights_file = os.fsencode(weights_file or "")
        if on_kernel:
            self._options.on_kernel = _ON_KERNEL(lambda _, name, x: on_kernel(name.decode(), x))
        library.check(functions.tk_create(byref(self._options), byref(self._handle)))
        # Not at exit, when a daemon thread may still be in a call.
        self._finalizer = weakref.finalize(self, _destroy, library, self._handle)
        self._finalizer.atexit = False
        self._prepare(library.fields["signature"])

    def _prepare(self, signature: Mapping[str, Any]) -> None:
        state = signature["state"]
        self._input_infos = [x for x in signature["inputs"] if x["name"] not in state]
        output_infos = [x for x in signature["outputs"] if x["name"] not in state.values()]
        inputs, outputs = (DLTensor * len(self._input_infos))(), (DLTensor * len(output_infos))()
        self._inputs = list(map(Argument, inputs))
        self._outputs = list(map(Result, outputs, output_infos))
        counts = c_int(len(inputs)), c_int(len(outputs))
        self._operands = self._handle, byref(inputs), counts[0], byref(outputs), counts[1], None
        self._run, self._planned = self._library.functions.tk_run, False

    def run(
        self, arrays: Sequence[np.ndarray], out: Sequence[np.ndarray | None] | None = None
    ) -> list[np.ndarray]:
        """New arrays, or those of `out`. State and separate weights are among neither."""
        inputs, outputs = self._inputs, self._outputs
        try:
            for place, array in enumerate(arrays):
                if inputs[place].point_at(array):
                    self._planned = False
            if out or not self._planned:
                self._plan(arrays, out)
            for each in self._supplied:
                each.supply()
            if status := self._run(*self._operands):
                self._library.check(status)
            return [each.take() for each in outputs]
        finally:
            for argument in inputs:
                argument.array = None

    def _plan(self, arrays: Sequence[np.ndarray], out: Sequence[np.ndarray | None] | None) -> None:
        sizes = {
            symbol: size
            for info, array in zip(self._input_infos, arrays, strict=True)
            for symbol, size in zip(info["shape"] or (), array.shape, strict=False)
        }
        pairs = zip(self._outputs, out or itertools.repeat(None), strict=False)
        self._supplied = [each for each, array in pairs if each.plan(sizes, array)]
        self._planned = not out

    def set(self, name: str, array: np.ndarray) -> None:
        argument = Argument(tensor := DLTensor())
        argument.point_at(array)
        self._call("tk_set", name.encode(), byref(tensor))

    def get(self, name: str) -> np.ndarray:
        self._call("tk_get", name.encode(), byref(tensor := DLTensor()))
        return Result(tensor, {}).take()

    def reset(self) -> None:
        self._call("tk_reset")

    def close(self) -> None:
        self._finalizer()
        del self._library, self._run

    def _call(self, function: str, *arguments: Any) -> None:
        self._library.check(getattr(self._library.functions, function)(self._handle, *arguments))


def _destroy(library: Library, handle: c_void_p) -> None:
    library.functions.tk_destroy(handle)
