"""The inputs and outputs of `tk_run`. Each keeps what the last call worked out."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.contract.element_types import DLPACK_TYPES
from tensorkiln.loading.dlpack import CPU, CUDA, DLTensor, dtype_named, dtype_of
from tensorkiln.loading.gpu_tensors import GpuTensor
from tensorkiln.loading.host_memory import Recycler

Tensor = np.ndarray | GpuTensor
# A smaller output is copied out sooner than an aligned array is made for it.
_LEAST_BYTES_IN_PLACE = 64 << 10
# For a type that no library takes, so that the library refuses it.
_OPAQUE = 3, 8
_first_byte: Any = ctypes.c_char.from_buffer
# The length is nominal: a type for each real length would be made, and slowly.
_MEMORY: Any = ctypes.c_char * (1 << 56)


class Argument:
    def __init__(self, tensor: DLTensor) -> None:
        self._tensor = tensor
        self._dtype: np.dtype[Any] | None = None
        self._shape: tuple[int, ...] | None = None
        # Keeps the memory alive. Its owner drops it after the call.
        self.array: Any = None
        self._card: int | None = None

    def forget(self) -> None:
        """Its DLTensor is about to be changed by another."""
        self._dtype = None

    def point_at(self, array: Any) -> bool:
        """At a `Tensor`. Gives whether its shape or type differs from the last one's."""
        tensor, card = self._tensor, None
        if isinstance(array, GpuTensor):
            # An empty one may have no address, which would ask the library for memory.
            tensor.data, card = array.data or 1, array.card
        else:
            try:
                # Several times as quick as `array.ctypes`, but only if writable and contiguous.
                tensor.data = ctypes.addressof(_first_byte(array))
            except (TypeError, ValueError, BufferError):
                array = np.asarray(array, order="C")
                tensor.data = array.ctypes.data
        if card != self._card or self._dtype is None:
            tensor.device_type, tensor.device_id = (CPU, 0) if card is None else (CUDA, card)
            self._card = card
        self.array = array
        if array.shape == self._shape and array.dtype is self._dtype:
            return False
        if array.dtype is not self._dtype:
            tensor.code, tensor.bits = DLPACK_TYPES.get(str(array.dtype), _OPAQUE)
            tensor.lanes = 1
        tensor.ndim = len(array.shape)
        tensor.shape = (ctypes.c_int64 * tensor.ndim)(*array.shape)
        self._shape, self._dtype = array.shape, array.dtype
        return True


class Result:
    """The library computes it into an array that is supplied, or else into its own memory."""

    def __init__(self, tensor: DLTensor, info: Mapping[str, Any]) -> None:
        self._tensor, self._declared = tensor, info.get("shape")
        self._dtype = dtype_named(info["dtype"]) if info else dtype_of(tensor)
        self._is_fixed = self._declared is not None and not any(
            isinstance(size, str) for size in self._declared
        )
        self._argument: Argument | None = None
        self._given: np.ndarray | None = None
        self._memory = Recycler()
        self._shape: tuple[int, ...] = ()
        self._place: tuple[int, list[int] | None] | None = None

    def plan(self, sizes: Mapping[Any, int], given: np.ndarray | None) -> bool:
        """Whether the next calls need `supply`. `sizes` are those of the inputs' symbols."""
        self._given, shape = given, shape_at(self._declared, sizes)
        size = 0 if shape is None else math.prod(shape) * self._dtype.itemsize
        if given is not None or size >= _LEAST_BYTES_IN_PLACE:
            self._argument, self._shape = self._argument or Argument(self._tensor), shape or ()
            return True
        if self._argument:
            self._argument = self._tensor.data = None
        return False

    def supply(self) -> None:
        assert self._argument is not None
        given, self._given = self._given, None
        array = self._memory.empty(self._shape, self._dtype) if given is None else given
        self._argument.point_at(array)

    def take(self) -> Any:
        """An array that no later call writes while anything refers to it."""
        if self._argument:
            array, self._argument.array = self._argument.array, None
            return array
        tensor = self._tensor
        place = tensor.data, None if self._is_fixed else tensor.shape[: tensor.ndim]
        if place != self._place:
            shape = tensor.shape[: tensor.ndim]
            memory = _MEMORY.from_address(tensor.data)
            self._view, self._place = np.ndarray(shape, dtype_of(tensor), memory), place
        return self._memory.copy(self._view)


def shape_at(declared: Sequence[Any] | None, sizes: Mapping[Any, int]) -> tuple[int, ...] | None:
    """None unless the symbols' `sizes` settle it."""
    shape = tuple(sizes.get(x, -1) if isinstance(x, str) else x for x in declared or ())
    return None if declared is None or -1 in shape else shape
