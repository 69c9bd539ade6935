"""DLPack's tensor, and its exchange with NumPy. NumPy alone lacks bfloat16."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorkiln.contract.element_types import BFLOAT, DLPACK_TYPES, TYPE_NAMES, UINT

CPU, CUDA = 1, 2
# Where the tensor starts in what each kind of capsule holds.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  Teaches NumPy the name.
    return np.dtype(name)


def dtype_of(tensor: DLTensor) -> np.dtype[Any]:
    return dtype_named(TYPE_NAMES[tensor.code, tensor.bits])


def is_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def tensor_in(capsule: Any) -> DLTensor:
    name = _capsule_name(capsule)
    return DLTensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def export(
    owner: Any,
    data: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: tuple[int, int],
    options: dict[str, Any],
) -> Any:
    """A capsule for a device's memory. NumPy makes it, of an array that nothing reads."""
    if options.get("copy") or options.get("dl_device") not in (None, device):
        raise BufferError("Use `numpy()` for a copy.")
    interface = {
        "version": 3,
        "data": (data, False),
        "shape": shape,
        "typestr": f"<u{dtype.itemsize}",
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = array.__dlpack__(max_version=options.get("max_version"))
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = DLPACK_TYPES[dtype.name]
    return capsule


def as_array(tensor: Any) -> np.ndarray:
    """The same memory, or a copy if the tensor is on another device."""
    if tensor.__dlpack_device__()[0] != CPU and hasattr(tensor, "cpu"):
        tensor = tensor.cpu()  # PyTorch's DLPack crosses devices only since 2.9.
    source = _Retyped(tensor, BFLOAT, UINT)
    array = np.from_dlpack(source, device="cpu")
    return array.view(dtype_named("bfloat16")) if source.changed else array


class HostTensor:
    """An output for a caller that speaks DLPack."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def numpy(self) -> np.ndarray:
        return self._array.copy()

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        if self.dtype.name != "bfloat16":
            return self._array.__dlpack__(**options)
        return _Retyped(self._array.view("uint16"), UINT, BFLOAT).__dlpack__(**options)


class _Retyped:
    """The same tensor, with one type's code changed for another's."""

    def __init__(self, source: Any, old: int, new: int) -> None:
        self._source, self._old, self._new, self.changed = source, old, new, False
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        try:
            capsule = self._source.__dlpack__(**options)
        except TypeError:  # A producer from before DLPack 1.0 takes no options.
            capsule = self._source.__dlpack__()
        tensor = tensor_in(capsule)
        if tensor.code == self._old:
            tensor.code, self.changed = self._new, True
        return capsule
