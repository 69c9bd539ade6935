"""Reads a file of inputs for a model, the same way for `compile` and for `run`."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo

_SAVE = "Save one array for each input with numpy.savez(path, name=array, ...)."
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, MemoryError, TypeError)
_DAMAGE_OF_FORMATS = (zipfile.BadZipFile, zlib.error, SafetensorError)
# Is told how many arrays the file has, and the bytes of those that will be read. It may raise.
Admit = Callable[[int, int], None]


class _Stored(NamedTuple):
    """An array that has not been read. Its shape can be asked for without reading it."""

    shape: Callable[[], Sequence[int]]
    read: Callable[[], np.ndarray]


def read_samples(
    path: Path,
    signature: Signature,
    optional: Collection[str] = (),
    admit: Admit = lambda members, size: None,
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The inputs in the signature's order and types, and the size that they give each symbol.

    The file is an .npz, .npy or safetensors file. Its arrays go to the inputs by name, or else in
    order. One that no input takes is never read.
    """
    dims: dict[str, int] = {}
    with ExitStack() as cleanup:
        with _reading("The sample inputs"):
            stored = _open(path, cleanup)
        admit(len(stored), 0)
        inputs = list(map(signature.as_called, signature.inputs))
        pairs, size = _pair(stored, inputs, [*optional, *signature.optional]), 0
        for tensor, array in pairs:
            with _reading(f"The sample for {tensor.name!r}"):
                shape = list(array.shape())
            fit_shape(shape, tensor, dims)
            size += math.prod(shape) * np.dtype(tensor.dtype).itemsize
        within_ranges(dims, signature)
        admit(len(stored), size)
        arrays = {}
        for tensor, array in pairs:
            with _reading(f"The sample for {tensor.name!r}"):
                arrays[tensor.name] = converted(array.read(), tensor)
    return arrays, dims


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, *_DAMAGE_OF_FORMATS) as error:
        detail = f"{what} cannot be read: {str(error).rstrip('.')}."
        raise KilnError("inputs_unreadable", detail, _SAVE) from error


def _open(path: Path, cleanup: ExitStack) -> dict[str, _Stored]:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(npy.MAGIC_PREFIX):
        return {"arr_0": _stored_npy(lambda: path.open("rb"))}
    if start.startswith(b"PK"):
        archive = cleanup.enter_context(zipfile.ZipFile(path))
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            raise ValueError("the file is from torch.save, and reading it could run code")
        return {
            name.removesuffix(".npy"): _stored_npy(partial(archive.open, name))
            for name in archive.namelist()
        }
    if start[8:] != b"{":
        raise ValueError("the file is not an .npz, .npy or safetensors file")
    tensors = cleanup.enter_context(safe_open(path, framework="np"))
    return {
        name: _Stored(tensors.get_slice(name).get_shape, partial(tensors.get_tensor, name))
        for name in tensors.keys()  # noqa: SIM118  It is no dict.
    }


def _stored_npy(opened: Callable[[], IO[bytes]]) -> _Stored:
    def shape() -> Sequence[int]:
        with opened() as file:
            is_first = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = header(file)
        # An .npz file cannot name bfloat16, and calls it two bytes.
        if dtype.kind not in "biuf" and dtype != np.dtype("V2"):
            raise ValueError(f"it holds values of type {dtype}, which are not real numbers")
        return shape

    def read() -> np.ndarray:
        with opened() as file:
            return npy.read_array(file, allow_pickle=False)

    return _Stored(shape, read)


def _pair(
    stored: dict[str, _Stored], inputs: list[TensorInfo], optional: Collection[str]
) -> list[tuple[TensorInfo, _Stored]]:
    required = [tensor for tensor in inputs if tensor.name not in optional]
    if all(tensor.name in stored for tensor in required or inputs[: len(stored)]):
        return [(tensor, stored[tensor.name]) for tensor in inputs if tensor.name in stored]
    known = {tensor.name for tensor in inputs}
    for tensors in (inputs, required):
        names = [tensor.name for tensor in tensors]
        misplaced = any(key in known and key != at for key, at in zip(stored, names, strict=False))
        if len(stored) == len(names) and not misplaced:
            return list(zip(tensors, stored.values(), strict=True))
    given = f"{list(stored)[:20]}{' and more' * (len(stored) > 20)}"
    detail = f"The sample inputs are {given}, but the model takes {[t.name for t in required]}."
    raise KilnError("inputs_mismatch", detail, _SAVE)


def fit_shape(shape: list[int], tensor: TensorInfo, dims: dict[str, int]) -> None:
    wanted = shape if tensor.shape is None else tensor.shape
    if len(shape) != len(wanted) or any(
        size != (dims.setdefault(want, size) if isinstance(want, str) else want)
        for size, want in zip(shape, wanted, strict=True)
    ):
        bound = "".join(f", with {name} = {dims[name]}" for name in dims if name in wanted)
        detail = f"The sample for {tensor.name!r} has the shape {shape}, but the model takes "
        fix = "Give an array of that shape."
        raise KilnError("inputs_mismatch", f"{detail}{tensor.spell()}{bound}.", fix)


def within_ranges(dims: dict[str, int], signature: Signature) -> None:
    for name, allowed in signature.dims.items():
        low = 1 if allowed.min is None else allowed.min
        size = dims.get(name, low)
        if size < low or size > (allowed.max or size):
            raise KilnError(
                "inputs_mismatch",
                f"The sample inputs have {name} = {size}, outside its range of "
                f"{low} to {allowed.max or 'any size'}.",
                f"Give inputs within the range, or {signature.way_to(name, size)}.",
            )


def converted(array: np.ndarray, tensor: TensorInfo) -> np.ndarray:
    """A float may be rounded to the input's type. An integer must keep its value."""
    if array.dtype == np.dtype("V2"):
        array = array.view("bfloat16")
    with np.errstate(invalid="ignore"):
        result = np.asarray(array, tensor.dtype, order="C")
    if "float" not in tensor.dtype and not np.array_equal(result, array):
        detail = f"The sample for {tensor.name!r} is {array.dtype}, with values that do not fit "
        fix = "Give an array of that type."
        raise KilnError("inputs_mismatch", f"{detail}the model's {tensor.dtype}.", fix)
    return result
