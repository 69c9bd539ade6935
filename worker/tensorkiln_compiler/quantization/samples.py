"""Reads calibration samples one call at a time, and holds some of them out."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.loading.samples import converted, fit_shape, within_ranges
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.samples import given_samples
from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.request import Request

_SAVE = (
    "Save one array for each input, with the samples along its first axis: "
    "numpy.savez(path, name=array, ...)."
)
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_HELD_OUT_SHARE, _MOST_HELD_OUT = 4, 256


class Call(NamedTuple):
    """The model's inputs. A last batch is filled up with its own samples again."""

    arrays: list[np.ndarray]
    samples: int
    batch: int


@dataclass(frozen=True)
class Samples:
    """Those that ranges are taken from, and those that accuracy is measured on."""

    calibration: Callable[[], Iterator[Call]]
    held_out: Callable[[], Iterator[Call]]
    calibration_count: int
    held_out_count: int


def samples_for(signature: Signature, request: Request, calibrates: bool) -> Samples:
    """Without a calibration file, the sample inputs serve for both."""
    if request.calibration is None:

        def given() -> Iterator[Call]:
            return (Call(each.arrays, 1, 1) for each in given_samples(signature, request))

        return Samples(given, given, 0, sum(1 for _ in given()))
    file = CalibrationFile(request.calibration, signature, Limiter(request.limits))
    if calibrates and file.count < 2:
        detail = f"The array {file.arrays[0].name!r} holds 1 sample, and at least 2 are needed."
        raise refusal(detail, "Give 100 or so. A quarter is held out, to measure accuracy on.")
    count = min(-(-file.count // _HELD_OUT_SHARE) if calibrates else file.count, _MOST_HELD_OUT)
    # Spread evenly, as files are often sorted by class or by length.
    held = {(2 * place + 1) * file.count // (2 * count) for place in range(count)}
    return Samples(
        partial(file.calls, lambda number: not calibrates or number not in held),
        partial(file.calls, held.__contains__),
        file.count - count * calibrates,
        count,
    )


def refusal(detail: str, fix: str = _SAVE) -> KilnError:
    return KilnError("invalid_calibration", detail, fix)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise refusal(f"{what} cannot be read: {str(error).rstrip('.')}.") from error
    except KilnError as error:
        if error.problem.code != "inputs_mismatch":
            raise
        raise refusal(f"{what} does not fit. {error.problem.detail}") from error


@dataclass
class _Array:
    """Its samples are whole inputs if it has an axis more than the input, and else its rows."""

    name: str
    member: str
    tensor: TensorInfo
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def is_stacked(self) -> bool:
        return len(self.shape) == len(self.tensor.shape or []) + 1

    @property
    def label(self) -> str:
        return f"The calibration array {self.name!r}"


class CalibrationFile:
    """An .npz file, or an .npy file for a model with one input. Opening it checks every sample."""

    def __init__(self, path: Path, signature: Signature, limiter: Limiter) -> None:
        self._path, self.arrays = path, list[_Array]()
        with _reading("The calibration file"), self._opened() as members:
            limiter.check_members(len(members))
            for tensor, member in _paired(signature.inputs, list(members)):
                name = member.removesuffix(".npy")
                with _reading(f"The calibration array {name!r}"), members[member]() as file:
                    shape, _, dtype = _header(file)
                self.arrays.append(_Array(name, member, tensor, shape, dtype))
        limiter.check_unpacked(sum(math.prod(x.shape) * x.dtype.itemsize for x in self.arrays))
        self.count = self._count()
        self._batch = self._fit(signature, limiter)
        for _ in self._samples():
            pass

    def calls(self, wanted: Callable[[int], bool]) -> Iterator[Call]:
        """Of the samples with such a number."""
        rows: list[list[np.ndarray]] = []
        for number, sample in enumerate(self._samples()):
            rows += [sample] * wanted(number)
            if len(rows) == self._batch or (rows and number == self.count - 1):
                filled = [rows[place % len(rows)] for place in range(self._batch)]
                columns = zip(self.arrays, zip(*filled, strict=True), strict=True)
                arrays = [each[0] if x.is_stacked else np.stack(each) for x, each in columns]
                yield Call(arrays, len(rows), self._batch)
                rows = []

    @contextmanager
    def _opened(self) -> Iterator[dict[str, Callable[[], IO[bytes]]]]:
        with self._path.open("rb") as file:
            start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            yield {"arr_0.npy": lambda: self._path.open("rb")}
            return
        if not start.startswith(b"PK"):
            raise ValueError("it is not an .npz file" if start else "it is empty")
        with zipfile.ZipFile(self._path) as archive:
            yield {name: partial(archive.open, name) for name in archive.namelist()}

    def _count(self) -> int:
        first = self.arrays[0]
        for array in self.arrays:
            if not array.shape or 0 in array.shape:
                raise refusal(f"{array.label} has the shape {[*array.shape]}, so holds no sample.")
            if array.shape[0] != first.shape[0]:
                raise refusal(
                    f"{array.label} holds {array.shape[0]} samples, "
                    f"but {first.name!r} holds {first.shape[0]}."
                )
        return first.shape[0]

    def _fit(self, signature: Signature, limiter: Limiter) -> int:
        """How many samples one call takes."""
        firsts = [(x.tensor.shape or [1])[0] for x in self.arrays if not x.is_stacked]
        least = (n if isinstance(n, int) else signature.dims[n].min or 1 for n in firsts)
        batch, sizes = max(least, default=1), dict[str, int]()
        for array in self.arrays:
            shape = [*array.shape[1:]] if array.is_stacked else [batch, *array.shape[1:]]
            with _reading(f"{array.label}, of shape {[*array.shape]},"):
                fit_shape(shape, array.tensor, sizes)
                within_ranges(sizes, signature)
            limiter.check_tensor(array.name, shape, array.dtype)
        return batch

    def _samples(self) -> Iterator[list[np.ndarray]]:
        with self._opened() as members, ExitStack() as stack:
            streams = [_items(x, stack.enter_context(members[x.member]())) for x in self.arrays]
            yield from map(list, zip(*streams, strict=True))


def _paired(inputs: Sequence[TensorInfo], members: list[str]) -> list[tuple[TensorInfo, str]]:
    """By name, or in order if no array has an input's name."""
    named = {member.removesuffix(".npy"): member for member in members}
    missing = [tensor.name for tensor in inputs if tensor.name not in named]
    if not inputs:
        raise refusal("The model has no inputs to calibrate.", "Leave the samples out.")
    if not missing:
        return [(tensor, named[tensor.name]) for tensor in inputs]
    if len(missing) == len(inputs) == len(members):
        return list(zip(inputs, members, strict=True))
    given = f"{list(named)[:20]}{' and more' * (len(named) > 20)}"
    raise refusal(f"The calibration file has no array {missing[0]!r}. It holds {given}.")


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_first = npy.read_magic(file) == (1, 0)
    shape, by_columns, dtype = (
        npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    )(file)
    # An .npz file cannot name bfloat16, and calls it two bytes.
    if dtype.kind not in "biuf" and dtype != np.dtype("V2"):
        raise ValueError(f"it holds values of type {dtype}, which are not real numbers")
    if min(shape, default=0) < 0:
        raise ValueError(f"it claims the shape {[*shape]}")
    return shape, by_columns, dtype


def _items(array: _Array, file: IO[bytes]) -> Iterator[np.ndarray]:
    def read(shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * array.dtype.itemsize
        if len(data := file.read(size)) < size:
            raise ValueError("it is cut off")
        return np.frombuffer(data, array.dtype).reshape(shape)

    with _reading(array.label):
        # In Fortran's order a sample's values lie all over the array, so that is read whole.
        whole = read(array.shape[::-1]).T if _header(file)[1] else None
    for number in range(array.shape[0]):
        with _reading(array.label), np.errstate(over="ignore"):
            stored = read(array.shape[1:]) if whole is None else np.asarray(whole[number])
            item = converted(stored.copy(), array.tensor)
        if is_float(item.dtype) and not np.isfinite(item).all():
            detail = f"{array.label} has NaN or infinity in sample {number}, as {item.dtype}."
            raise refusal(detail, "Remove that sample, or mend how the samples are prepared.")
        yield item
