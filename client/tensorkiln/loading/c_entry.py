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
from tensorkiln.loading.c_tensors import Argument, Result, Tensor
from tensorkiln.loading.dlpack import DLTensor

# Gets each kernel's name and seconds.
OnKernel = Callable[[str, float], None]
_ON_KERNEL = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, ctypes.c_double)
# Gets an output's number and bytes, and gives an address.
Allocate = Callable[[int, int], int | None]
_ALLOCATE = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_int32, ctypes.c_size_t)
_openings = itertools.count()


class Status(IntEnum):
    BAD_ARGUMENT = 1
    BAD_INPUT = 2
    BAD_OUTPUT = 3
    BAD_WEIGHTS = 4
    WRONG_HARDWARE = 5
    NO_MEMORY = 6
    FAULT = 7
    DEVICE_ERROR = 8
    BAD_LOGITS = 9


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
        ("host_tensors", ctypes.c_int32),
        ("level", ctypes.c_int32),
        ("allocate_output", _ALLOCATE),
    )


class SharedObject:
    """The file as it was when it was opened. It is unloaded when nothing refers to this."""

    def __init__(self, path: Path) -> None:
        # Given a name that it has seen, dlopen returns the library that was there before. So the
        # same path is spelled differently each time.
        steps = f"{next(_openings):b}".replace("0", "./").replace("1", ".//")
        try:
            self.functions = ctypes.CDLL(f"{path.absolute().parent}/{steps}{path.name}")
        except OSError as error:
            raise OSError(str(error).replace(f"/{steps}", "/")) from None
        weakref.finalize(self, _ctypes.dlclose, self.functions._handle).atexit = False


class Library(SharedObject):
    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path)
            self.functions.tk_manifest.restype = self.functions.tk_error.restype = c_char_p
            self.fields: dict[str, Any] = json.loads(self.functions.tk_manifest())
        except (OSError, AttributeError, ValueError) as error:
            raise kiln_error(
                "invalid_library",
                f"{path} does not load: {str(error).strip()[-500:]}",
                "Compare its SHA-256 with the report's, and see `tensorkiln inspect`.",
            ) from error
        self.kind: str = self.fields["target"]["resolved"]["kind"]
        self.takes_gpu_tensors = self.kind == "cuda"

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
        device: int = 0,
        threads: int = 0,
        seed: int = 0,
        key: int = 0,
        level: int = 0,
        on_kernel: OnKernel | None = None,
        allocate: Allocate | None = None,
    ) -> None:
        self.library, self.handle, functions = library, c_void_p(), library.functions
        self._options = Options(ctypes.sizeof(Options), device, threads, seed, key=key, level=level)
        self._options.host_tensors = library.kind != "llvm"
        self._options.weights_file = os.fsencode(weights_file or "")
        if on_kernel:
            self._options.on_kernel = _ON_KERNEL(lambda _, name, x: on_kernel(name.decode(), x))
        if allocate:
            self._options.allocate_output = _ALLOCATE(lambda _, x, size: allocate(x, size))
        library.check(functions.tk_create(byref(self._options), byref(self.handle)))
        # Not at exit, when a daemon thread may still be in a call.
        self._finalizer = weakref.finalize(self, _destroy, library, self.handle)
        self._finalizer.atexit = False
        self._prepare(library.fields["signature"])

    def _prepare(self, signature: Mapping[str, Any]) -> None:
        state = signature["state"]
        self.input_infos = [x for x in signature["inputs"] if x["name"] not in state]
        self.output_infos = [x for x in signature["outputs"] if x["name"] not in state.values()]
        inputs, outputs = (
            (DLTensor * len(self.input_infos))(),
            (DLTensor * len(self.output_infos))(),
        )
        self._inputs = list(map(Argument, inputs))
        self._outputs = list(map(Result, outputs, self.output_infos))
        counts = c_int(len(inputs)), c_int(len(outputs))
        self._operands = self.handle, byref(inputs), counts[0], byref(outputs), counts[1], None
        self._run, self._planned = self.library.functions.tk_run, False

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
                self.library.check(status)
            return [each.take() for each in outputs]
        finally:
            for argument in inputs:
                argument.array = None

    def symbol_sizes(self, tensors: Sequence[Tensor]) -> dict[Any, int]:
        return {
            symbol: size
            for info, tensor in zip(self.input_infos, tensors, strict=True)
            for symbol, size in zip(info["shape"] or (), tensor.shape, strict=False)
        }

    def _plan(self, arrays: Sequence[np.ndarray], out: Sequence[np.ndarray | None] | None) -> None:
        sizes = self.symbol_sizes(arrays)
        pairs = zip(self._outputs, out or itertools.repeat(None), strict=False)
        self._supplied = [each for each, array in pairs if each.plan(sizes, array)]
        self._planned = not out

    def set(self, name: str, array: Tensor) -> None:
        argument = Argument(tensor := DLTensor())
        argument.point_at(array)
        self.call("tk_set", name.encode(), byref(tensor))

    def get(self, name: str) -> np.ndarray:
        self.call("tk_get", name.encode(), byref(tensor := DLTensor()))
        array: np.ndarray = Result(tensor, {}).take()
        return array

    def wait(self) -> None:
        if status := self.library.functions.tk_wait(self.handle):
            self.library.check(status)

    def reset(self) -> None:
        self.call("tk_reset")

    def close(self) -> None:
        self._finalizer()
        self._outputs, self._supplied = [], []
        del self.library, self._run

    def call(self, function: str, *arguments: Any) -> None:
        self.library.check(getattr(self.library.functions, function)(self.handle, *arguments))


def _destroy(library: Library, handle: c_void_p) -> None:
    library.functions.tk_destroy(handle)
