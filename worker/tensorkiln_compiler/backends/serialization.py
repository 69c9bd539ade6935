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
from typing import BinaryIO, NamedTuple, TypeVar

import tvm

SYMBOL = "__tvm_ffi__library_bin"
DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"  # TVM's spelling.
DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"
Piece = bytes | Path
Item = TypeVar("Item")
# DLPack's code, bits and lanes.
_TYPES = {
    "handle": (3, 64, 1),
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


class DeviceFunction(NamedTuple):
    name: str
    # The keys of `_TYPES`, or "tensormap".
    argument_types: Sequence[str]
    launch_tags: Sequence[str]

    def pack(self) -> bytes:
        maps = [each == "tensormap" for each in self.argument_types]
        types = [_TYPES[each.replace("tensormap", "handle")] for each in self.argument_types]
        return (
            _string(self.name) * 2
            + _list(struct.pack("<BBH", *each) for each in types)
            + _list(map(_string, self.launch_tags))
            + _list(struct.pack("<i", each) for each in maps)
        )


@dataclass(frozen=True)
class CodeModule:
    """A module whose code a driver loads in one piece, which comes last."""

    format: str
    functions: Sequence[DeviceFunction]
    code: bytes

    def pack(self, kind: str) -> DeviceModule:
        table = _list(each.pack() for each in self.functions)
        code = _string(self.code)
        if kind == "vulkan":  # A shader for each function: its flags, and a list of words.
            shader = bytes(4) + _number(len(self.code) // 4) + self.code
            code = _list(_string(each.name) + _string(shader) for each in self.functions)
        return DeviceModule(kind, _string(self.format) + table + code)

    @classmethod
    def parse(cls, module: DeviceModule) -> CodeModule:
        reader = Reader(module.data)
        code_format, functions = reader.string().decode(), reader.items(reader.function)
        if module.kind == "vulkan":
            reader.number(), reader.string()
            return cls(code_format, functions, reader.string()[12:])
        return cls(code_format, functions, reader.string())


class Reader:
    def __init__(self, data: bytes | BinaryIO) -> None:
        file = io.BytesIO(data) if isinstance(data, bytes) else data
        self.read, self.tell, self.seek = file.read, file.tell, file.seek

    def number(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def string(self) -> bytes:
        return self.read(self.number())

    def items(self, read_one: Callable[[], Item]) -> list[Item]:
        return [read_one() for _ in range(self.number())]

    def function(self) -> DeviceFunction:
        """One entry of a function table."""
        name, names = self.string().decode(), {code: name for name, code in _TYPES.items()}
        self.string()
        types = self.items(lambda: names[struct.unpack("<BBH", self.read(4))])
        tags = self.items(lambda: self.string().decode())
        for number, is_map in enumerate(self.items(lambda: any(self.read(4)))):
            types[number] = "tensormap" if is_map else types[number]
        return DeviceFunction(name, types, tags)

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


def source_table(sources: Mapping[str, str]) -> bytes:
    return _list(_string(name) + _string(text) for name, text in sources.items())


class Tree(NamedTuple):
    pieces: list[Piece]
    # Places in the pieces, once they are joined.
    program_start: int
    module_ends: list[int]


def pack_tree(program: Path | None, modules: Sequence[DeviceModule]) -> Tree:
    """The Relax program, if any, imports the library's own code, which imports the modules."""
    first = 2 if program else 1
    imports = [[1]] * (first - 1) + [list(range(first, first + len(modules)))] + [[]] * len(modules)
    rows = accumulate(map(len, imports), initial=0)
    head = _list(map(_number, rows)) + _list(_number(child) for row in imports for child in row)
    if program:
        head += _string("relax.VMExecutable") + _number(size([program]))
    before: list[Piece] = [head, *filter(None, [program]), _string("_lib")]
    packed = [_string(each.kind) + _string(each.data) for each in modules]
    _, *ends = accumulate(map(len, packed), initial=8 + size(before))
    return Tree([_number(size([*before, *packed])), *before, *packed], 8 + len(head), ends)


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
