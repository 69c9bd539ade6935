"""Moves weights between NumPy and TVM. A large model has gigabytes of them, mostly transposed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tvm

from tensorkiln.targets.probe.cpu import usable_cores

# So many rows and columns of a matrix stay in the cache while they are transposed.
_BAND = 256
_LARGE = 1 << 22


def as_array(tensor: tvm.runtime.Tensor) -> np.ndarray:
    """The same memory. DLPack would refuse bfloat16 and float8."""
    dtype, shape = np.dtype(str(tensor.dtype)), tuple(tensor.shape)
    if not all(shape):
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * int(np.prod(shape) * dtype.itemsize)).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def as_tensor(array: np.ndarray) -> tvm.runtime.Tensor:
    """A row-major copy."""
    if array.size < _LARGE or array.ndim != 2:
        return tvm.runtime.tensor(np.asarray(array, order="C"))
    tensor = tvm.runtime.empty(array.shape, str(array.dtype))
    source, target = (each.view(f"u{array.itemsize}") for each in (array, as_array(tensor)))

    def copy(rows: slice) -> None:
        target[rows] = source[rows]

    def transpose(rows: slice) -> None:
        # Rows whose distance is a power of two would push each other out of the cache.
        room = np.empty((_BAND, _BAND + 32), source.dtype)
        for first in range(0, array.shape[1], _BAND):
            part = source[rows, first : first + _BAND].T
            tile = room[: len(part), : part.shape[1]]
            tile[:] = part
            target[rows, first : first + _BAND] = tile.T

    in_bands(copy if array.strides[1] == array.itemsize else transpose, len(array))
    return tensor


def in_bands(work: Callable[[slice], None], length: int, band: int = _BAND) -> None:
    """On all cores, since NumPy releases the GIL."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(work, (slice(n, n + band) for n in range(0, length, band))))
