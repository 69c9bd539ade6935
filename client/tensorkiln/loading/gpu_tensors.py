"""Tensors on an NVIDIA GPU, and the stream that a call with them runs on.

With PyTorch's tensors, PyTorch gives the stream and the outputs' memory, so a call works inside its
graphs and costs no allocation. With any other, the driver does, and DLPack orders the two streams.
"""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from tensorkiln.loading.dlpack import CUDA, as_array, dtype_named, dtype_of, export, tensor_in

_NON_BLOCKING, _RELAXED = 1, 2


class GpuTensor:
    """Row-major elements at `data`, which `owner` keeps alive."""

    def __init__(
        self, data: int, shape: tuple[int, ...], dtype: np.dtype[Any], card: int, owner: Any
    ) -> None:
        self.data, self.shape, self.dtype, self.card, self.owner = data, shape, dtype, card, owner

    def reshape(self, shape: Sequence[int]) -> GpuTensor:
        return GpuTensor(self.data, tuple(shape), self.dtype, self.card, self.owner)

    def start(self, shape: tuple[int, ...]) -> GpuTensor:
        """The first elements of one that has a single axis."""
        return self.reshape(shape)

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        places = c_void_p(array.ctypes.data), c_void_p(self.data)
        _call(self.card, "cuMemcpyDtoH_v2", *places, c_size_t(array.nbytes))
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.card

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        """Its call has ended, so no stream need wait."""
        return export(self, self.data, self.shape, self.dtype, (CUDA, self.card), options)


class _TorchTensor(GpuTensor):
    # The stream of a call that was not waited for.
    written_on: Any = None

    def reshape(self, shape: Sequence[int]) -> GpuTensor:
        result = _TorchTensor(self.data, tuple(shape), self.dtype, self.card, self.owner)
        result.owner, result.written_on = self.owner.view(result.shape), self.written_on
        return result

    def start(self, shape: tuple[int, ...]) -> GpuTensor:
        count = math.prod(shape)
        elements = self.owner if count == self.shape[0] else self.owner[:count]
        return _TorchTensor(self.data, shape, self.dtype, self.card, elements.view(shape))

    def numpy(self) -> np.ndarray:
        return as_array(sys.modules["torch"].from_dlpack(self))

    def __dlpack__(self, **options: Any) -> Any:
        if self.written_on is None:
            return self.owner.__dlpack__(**options)
        with sys.modules["torch"].cuda.stream(self.written_on):
            return self.owner.__dlpack__(**options)


class GpuMemory:
    """For one model. Every call with it is waited for, as the producer may then reuse an input."""

    must_wait = True

    def __init__(self, card: int) -> None:
        self.card = card
        _call(card, "cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
        self.stream = stream.value or 0
        weakref.finalize(self, _release, card, "cuStreamDestroy_v2", stream).atexit = False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuTensor:
        size = c_size_t(math.prod(shape) * dtype.itemsize or 1)
        _call(self.card, "cuMemAlloc_v2", byref(data := c_void_p()), size)
        owner = _Owner()
        # This waits for the card, so a consumer on any stream has finished with it.
        weakref.finalize(owner, _release, self.card, "cuMemFree_v2", data).atexit = False
        return GpuTensor(data.value or 0, shape, dtype, self.card, owner)

    def copy_of(self, array: np.ndarray) -> GpuTensor:
        array, tensor = np.asarray(array, order="C"), self.empty(array.shape, array.dtype)
        operands = c_void_p(tensor.data), c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        _call(self.card, "cuMemcpyHtoDAsync_v2", *operands, c_void_p(self.stream))
        self.synchronize()
        return tensor

    def borrow(self, value: Any) -> GpuTensor:
        """A DLPack tensor of this card, which `stream` may read from now on."""
        if type(value) is GpuTensor:
            return value
        # DLPack calls the default stream 1.
        capsule = value.__dlpack__(stream=self.stream or 1)
        tensor = tensor_in(capsule)
        shape = tuple(tensor.shape[: tensor.ndim])
        if tensor.strides and not _is_row_major(shape, tensor.strides[: tensor.ndim]):
            raise BufferError("it is not contiguous")
        data = (tensor.data or 0) + tensor.byte_offset
        return GpuTensor(data, shape, dtype_of(tensor), self.card, capsule)

    def synchronize(self) -> None:
        _call(self.card, "cuStreamSynchronize", c_void_p(self.stream))

    def mark_unfinished(self, tensors: Sequence[Any]) -> None:
        """For the outputs of a call that was not waited for."""


class TorchMemory(GpuMemory):
    """On PyTorch's current stream, which `begin` looks up."""

    def __init__(self, card: int) -> None:
        self.card, self._torch = card, sys.modules["torch"]
        self._device = self._torch.device("cuda", card)
        # From NumPy's types to PyTorch's, and back.
        self._types: dict[Any, Any] = {}
        self._streams: dict[int, Any] = {}

    def begin(self) -> TorchMemory:
        # As Triton does: `torch.cuda.current_stream` takes several times as long.
        self.stream, self.must_wait = self._torch._C._cuda_getCurrentRawStream(self.card), False
        return self

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuTensor:
        if dtype not in self._types:
            self._types[dtype] = getattr(self._torch, dtype.name)
        tensor = self._torch.empty(shape, dtype=self._types[dtype], device=self._device)
        return _TorchTensor(tensor.data_ptr(), shape, dtype, self.card, tensor)

    def borrow(self, value: Any) -> GpuTensor:
        if type(value) is _TorchTensor:
            value = value.owner if value.written_on is None else self._torch.from_dlpack(value)
        if not isinstance(value, self._torch.Tensor):
            self.must_wait = True
            return super().borrow(value)
        if (dtype := self._types.get(value.dtype)) is None:
            dtype = self._types[value.dtype] = dtype_named(str(value.dtype).removeprefix("torch."))
        value = value.contiguous()
        return _TorchTensor(value.data_ptr(), value.shape, dtype, self.card, value)

    def mark_unfinished(self, tensors: Sequence[Any]) -> None:
        if self.stream not in self._streams:
            self._streams = {self.stream: self._torch.cuda.current_stream(self._device)}
        for tensor in tensors:
            if type(tensor) is _TorchTensor:
                tensor.written_on = self._streams[self.stream]


def is_torch_tensor(value: Any) -> bool:
    """Or an output in PyTorch's memory."""
    torch = sys.modules.get("torch")
    return type(value) is _TorchTensor or bool(torch and isinstance(value, torch.Tensor))


class _Owner:
    pass


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = enumerate(zip(shape, strides, strict=True))
    return 0 in shape or all(n == 1 or step == math.prod(shape[i + 1 :]) for i, (n, step) in axes)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _context(card: int) -> c_void_p:
    """A model has opened the card."""
    _driver().cuDeviceGet(byref(device := ctypes.c_int()), card)
    _driver().cuDevicePrimaryCtxRetain(byref(context := c_void_p()), device)
    return context


def _call(card: int, function: str, *arguments: Any) -> None:
    driver, mode = _driver(), ctypes.c_int(_RELAXED)
    driver.cuThreadExchangeStreamCaptureMode(byref(mode))
    driver.cuCtxPushCurrent_v2(_context(card))
    error = getattr(driver, function)(*arguments)
    driver.cuCtxPopCurrent_v2(byref(c_void_p()))
    driver.cuThreadExchangeStreamCaptureMode(byref(mode))
    if error:
        raise RuntimeError(f"{function} failed with CUDA error {error}")


def _release(card: int, function: str, handle: c_void_p) -> None:
    with suppress(RuntimeError):  # In a forked child there is nothing to give back.
        _call(card, function, handle)
