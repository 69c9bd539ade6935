"""TVM's format for the modules inside a library.

TVM can only make a CUDA module with machine code where a driver is installed, and copies the
weights five times on their way to the linker. Writing its format here avoids both.

All numbers are little-endian; a string or list is a 64-bit count and then its items. The library
exports one symbol: the size, the tree of imports as two lists, then each module's kind and bytes.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import tvm

SYMBOL = "__tvm_ffi__library_bin"
Piece = bytes | Path
Item = TypeVar("Item")
# DLPack's code, bits and lanes.
_TYPES = {
    "handle": (3, 64, 1),
    "tensormap": (3, 64, 1),
    "int32": (0, 32, 1),
    "int64": (0, 64, 1),
    "uint32": (1, 32, 1),
    "float32": (2, 32, 1),
    "float64": (2, 64, 1),
}


@dataclass(frozen=True)
class DeviceModule:
    kind: str
    data: bytes


@dataclass(frozen=True)
class CudaModule:
    format: str
    functions: bytes  # Each kernel's name, argument types and launch tags, still serialized.
    code: bytes

    def pack(self) -> DeviceModule:
        return DeviceModule("cuda", _string(self.format) + self.functions + _string(self.code))

    @classmethod
    def parse(cls, module: DeviceModule) -> CudaModule:
        reader = Reader(module.data)
        code_format, start = reader.string().decode(), reader.tell()
        reader.items(reader.function)
        return cls(code_format, module.data[start : reader.tell()], reader.string())


class Reader(io.BytesIO):
    def number(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def string(self) -> bytes:
        return self.read(self.number())

    def items(self, read_one: Callable[[], Item]) -> list[Item]:
        return [read_one() for _ in range(self.number())]

    def function(self) -> tuple[str, list[tuple[int, ...]], list[str]]:
        """One entry of a function table: name, argument types and launch tags."""
        name = self.string().decode()
        self.string()
        types = self.items(lambda: struct.unpack("<BBH", self.read(4)))
        tags = self.items(lambda: self.string().decode())
        self.items(lambda: self.read(4))
        return name, types, tags

    def sources(self) -> dict[str, str]:
        """A table of source by kernel name."""
        return dict(self.items(lambda: (self.string().decode(), self.string().decode())))

    def tree(self) -> list[DeviceModule]:
        """The modules behind the library's symbol, less the place holder for its own code."""
        self.number()
        count = len(self.items(self.number)) - 1
        self.items(self.number)
        kinds = (self.string().decode() for _ in range(count))
        return [DeviceModule(kind, self.string()) for kind in kinds if kind != "_lib"]


def unpack(module: tvm.runtime.Module) -> DeviceModule:
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)
    (only,) = Reader(packed.numpy().tobytes()).tree()
    return only


def function_table(name: str, argument_types: Sequence[str], launch_tags: Sequence[str]) -> bytes:
    entry = (
        _string(name) * 2
        + _list(struct.pack("<BBH", *_TYPES[each]) for each in argument_types)
        + _list(map(_string, launch_tags))
        + _list(struct.pack("<i", each == "tensormap") for each in argument_types)
    )
    return _list([entry])


def source_table(sources: Mapping[str, str]) -> bytes:
    return _list(_string(name) + _string(text) for name, text in sources.items())


def pack_tree(program: Path | None, modules: Sequence[DeviceModule]) -> list[Piece]:
    """The Relax program, if any, imports the library's own code, which imports the modules."""
    first = 2 if program else 1
    imports = [[1]] * (first - 1) + [list(range(first, first + len(modules)))] + [[]] * len(modules)
    rows = accumulate(map(len, imports), initial=0)
    pieces: list[Piece] = [
        _list(map(_number, rows)) + _list(_number(child) for row in imports for child in row)
    ]
    if program:
        pieces += [_string("relax.VMExecutable") + _number(size([program])), program]
    pieces += [_string("_lib"), *(_string(each.kind) + _string(each.data) for each in modules)]
    return [_number(size(pieces)), *pieces]


def size(pieces: Iterable[Piece]) -> int:
    return sum(piece.stat().st_size if isinstance(piece, Path) else len(piece) for piece in pieces)


def _number(value: int) -> bytes:
    return struct.pack("<Q", value)


def _string(value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return _number(len(data)) + data


def _list(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return _number(len(listed)) + b"".join(listed)
