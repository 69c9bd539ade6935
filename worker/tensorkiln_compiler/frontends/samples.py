"""Reads the sample inputs that came with a model."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.request import Request

_SAVE = "Save one array for each input with numpy.savez(path, name=array, ...)."


@dataclass
class Sample:
    arrays: list[np.ndarray]
    dims: dict[str, int]
    origin: Literal["given", "example", "seeded"]


def given_sample(signature: Signature, request: Request) -> Sample | None:
    """Reads an .npz file, by name or else in order, and checks it against the signature."""
    if request.inputs is None:
        return None
    stored = _read_arrays(request.inputs, Limiter(request.limits))
    names = [tensor.name for tensor in signature.inputs]
    if not set(names) <= set(stored):
        misplaced = any(key in names and key != at for key, at in zip(stored, names, strict=False))
        if len(stored) != len(names) or misplaced:
            raise KilnError(
                "inputs_mismatch",
                f"The sample inputs are {list(stored)}, but the model takes {names}.",
                _SAVE,
            )
        stored = dict(zip(names, stored.values(), strict=True))
    dims: dict[str, int] = {}
    arrays = [_fit(stored[tensor.name], tensor, dims) for tensor in signature.inputs]
    for name, size in dims.items():
        allowed = signature.dims[name]
        low = 1 if allowed.min is None else allowed.min
        if size < low or size > (allowed.max or size):
            raise KilnError(
                "inputs_mismatch",
                f"The sample inputs have {name} = {size}, outside its range of "
                f"{low} to {allowed.max or 'any size'}.",
                "Give inputs within the range, or widen it in the spec's `dims`.",
            )
    return Sample(arrays, dims, "given")


def _read_arrays(path: Path, limiter: Limiter) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            limiter.check_unpacked(sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as stored:
            return {name: np.asarray(stored[name]) for name in stored.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        detail = f"The sample inputs are not an .npz file of numeric arrays: {error}."
        raise KilnError("inputs_unreadable", detail, _SAVE) from error


def _fit(array: np.ndarray, tensor: TensorInfo, dims: dict[str, int]) -> np.ndarray:
    shape = tensor.shape or []
    fits = array.ndim == len(shape) and all(
        size == (dims.setdefault(want, size) if isinstance(want, str) else want)
        for size, want in zip(array.shape, shape, strict=True)
    )
    if tensor.dtype == "bfloat16" and array.dtype == np.dtype("V2"):
        array = array.view(tensor.dtype)  # An .npz file cannot name this type.
    if fits and array.dtype.kind in "biuf" and array.dtype != tensor.dtype:
        converted = array.astype(tensor.dtype)
        if is_float(tensor.dtype) or np.array_equal(converted, array):
            array = converted
    if not fits or array.dtype != tensor.dtype:
        bound = "".join(f", with {name} = {dims[name]}" for name in dims if name in shape)
        raise KilnError(
            "inputs_mismatch",
            f"The sample for {tensor.name!r} is {array.dtype}{list(array.shape)}, but the model "
            f"takes {tensor.dtype}{shape}{bound}.",
            "Give an array of that type and shape.",
        )
    return np.asarray(array, order="C")
