"""Arrays that kernels can read and write in place."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

_ALIGNMENT = 64
# The C library gives large blocks back to the system, and fresh pages can take longer to fault in
# than a model takes to fill them.
_LEAST_RECYCLED = 16 << 20


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    return _aligned_in(np.empty(_room(shape, dtype), "uint8"), shape, dtype)


class Recycler:
    """Keeps the memory of the last large array that nothing refers to any more, for the next."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
        if (size := _room(shape, dtype)) < _LEAST_RECYCLED:
            return aligned_empty(shape, dtype)
        memory = self._spare.pop() if self._spare else None
        if memory is None or not size <= memory.size <= 2 * size:
            memory = np.empty(size, "uint8")
        return _aligned_in(np.asarray(_Loan(memory, self._spare)), shape, dtype)

    def copy(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes < _LEAST_RECYCLED:
            return array.copy()
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy


class _Loan:
    """The base of an array and of all its views, which therefore outlives them."""

    def __init__(self, memory: np.ndarray, spare: deque[np.ndarray]) -> None:
        self._memory, self._spare = memory, weakref.ref(spare)
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        if (spare := self._spare()) is not None:
            spare.append(self._memory)


def _room(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * dtype.itemsize + _ALIGNMENT


def _aligned_in(memory: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)
