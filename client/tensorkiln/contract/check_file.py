"""`check.bin`: small inputs and the original's outputs, by which a host can check a library.

It is laid out for C to read too, in little-endian words of 8 bytes: the mark, the key for random
numbers, the count of tensors, and then each one's `_HEAD`, shape, name and data. The last two are
padded to whole words, and the name ends in a zero. `check.h` of the bundle has the same rule.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module

import numpy as np

from tensorkiln.contract.element_types import DLPACK_TYPES, TYPE_NAMES
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import OutputCheck

# One value may be off by this many times the limit on the whole output.
OUTLIER = 8
_MARK = b"TKCHECK1"
_START = struct.Struct("<8sQq")
# The role, DLPack's code and bits, the rank, the name's bytes, and then `spare`, `limit`, `scale`.
_HEAD = struct.Struct("<6q2d")


class Role(IntEnum):
    INPUT = 0
    STATE = 1
    OUTPUT = 2
    NEXT_STATE = 3


@dataclass(frozen=True)
class Entry:
    """A tensor as the library's own entry takes or gives it. State goes by its input's name."""

    role: Role
    name: str
    array: np.ndarray
    # How many values may be far off, as at a tie.
    spare: int = 0
    # On the root mean square of the others' errors. 0 for integers.
    limit: float = 0
    scale: float = 1

    def errors(self, got: np.ndarray) -> np.ndarray:
        """Each over its value's size plus `scale`. Infinite where only equality will do."""
        want = self.array
        with np.errstate(all="ignore"):
            same = (got == want) | ((got != got) & (want != want))
            if "float" not in want.dtype.name:
                return np.where(same, 0, math.inf)
            ours, theirs = got.astype("float64"), want.astype("float64")
            errors = np.abs(ours - theirs) / (np.abs(theirs) + self.scale)
        return np.where(same, 0, np.where(np.isnan(errors), math.inf, errors))

    def judge(self, got: np.ndarray) -> OutputCheck:
        want, name, detail = self.array, self.name, None
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            detail = f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
            return OutputCheck(name=name, passed=False, detail=detail)
        errors = self.errors(got)
        far = errors > OUTLIER * self.limit
        overall = root_mean_square(errors[~far])
        if far.sum() > self.spare:
            first = far.argmax()
            detail = (
                f"differs in {far.sum()} of {want.size} values, first at {first}: "
                f"{got.flat[first]}, expected {want.flat[first]}"
            )
        elif overall > self.limit:
            detail = f"has a relative error of {overall:.2g}, above the limit of {self.limit:.2g}"
        return OutputCheck(
            name=name, passed=not detail, relative_l2=overall, limit=self.limit, detail=detail
        )


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


def pack(key: int, entries: Sequence[Entry]) -> Iterator[bytes]:
    yield _START.pack(_MARK, key, len(entries))
    for each in entries:
        array, name = each.array, _padded(each.name.encode() + b"\0")
        sizes = (*DLPACK_TYPES[array.dtype.name], array.ndim, len(name))
        yield _HEAD.pack(each.role, *sizes, each.spare, each.limit, each.scale)
        yield struct.pack(f"<{array.ndim}q", *array.shape) + name + _padded(array.tobytes())


def unpack(data: bytes) -> tuple[int, list[Entry]]:
    """The key and the entries."""
    try:
        mark, key, count = _START.unpack_from(data)
        if mark != _MARK:
            raise ValueError(f"it starts with {mark!r}")
        entries, place = [], _START.size
        for _ in range(count):
            entry, place = _entry_at(data, place)
            entries.append(entry)
        return key, entries
    except (struct.error, ValueError, KeyError) as error:
        fix = "Download the bundle again. If a newer service made it, upgrade tensorkiln."
        raise KilnError("invalid_bundle", f"Its check cannot be read: {error}.", fix) from None


def _entry_at(data: bytes, place: int) -> tuple[Entry, int]:
    role, code, bits, rank, length, *bounds = _HEAD.unpack_from(data, place)
    shape = struct.unpack_from(f"<{rank}q", data, place := place + _HEAD.size)
    name = data[(place := place + 8 * rank) : place + length].rstrip(b"\0").decode()
    if (dtype := TYPE_NAMES[code, bits]) == "bfloat16":
        import_module("ml_dtypes")  # Teaches NumPy the name.
    array = np.frombuffer(data, dtype, math.prod(shape), place := place + length).reshape(shape)
    return Entry(Role(role), name, array, *bounds), place + array.nbytes + -array.nbytes % 8


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
