"""Reads the program that TVM has written for its virtual machine. Both entries run this one."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tensorkiln.contract.element_types import TYPE_NAMES
from tensorkiln_compiler.backends.serialization import Reader

_RELAX_FUNCTION = 1
# Registers from here on are no registers: one takes a result that is unused, one is the machine.
_SPECIAL = 1 << 54
# tvm-ffi's numbers for the types of constants.
_INT, _FLOAT, _DTYPE, _STRING, _SHAPE, _TENSOR = 1, 3, 5, 65, 69, 70


class Opcode(IntEnum):
    CALL = 1
    RETURN = 2
    GOTO = 3
    IF = 4


@dataclass(frozen=True)
class Register:
    number: int


@dataclass(frozen=True)
class Dtype:
    """DLPack's code, bits and lanes, as one little-endian number."""

    packed: int


@dataclass(frozen=True)
class Pooled:
    """A constant tensor, whose elements lie in the program's file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str


Operand = Register | int | float | Dtype | bytes | tuple[int, ...] | Pooled | None
_TableEntry = tuple[int, str, tuple[int, ...]]


class Instruction(NamedTuple):
    opcode: Opcode
    operands: list[Operand]
    callee: str = ""
    target: Register | None = None
    # For GOTO, and for an IF that fails: how many instructions further.
    distance: int = 0


class Function(NamedTuple):
    parameters: int
    registers: int
    code: list[Instruction]


def read_program(path: Path) -> dict[str, Function]:
    with path.open("rb") as file:
        reader = Reader(file)
        table, constants = _head(reader, path)
        starts, words = _numbers(reader), _numbers(reader)
    names = [name for _, name, _ in table]
    code = [_instruction(words[a:b], names, constants) for a, b in pairwise([*starts, len(words)])]
    return {
        name: Function(parameters, registers, code[first:end])
        for kind, name, (first, end, parameters, registers) in table
        if kind == _RELAX_FUNCTION
    }


def pooled_tensors(path: Path) -> list[Pooled]:
    """In the order of the file."""
    with path.open("rb") as file:
        return [each for each in _head(Reader(file), path)[1] if isinstance(each, Pooled)]


def _head(reader: Reader, path: Path) -> tuple[list[_TableEntry], list[Operand]]:
    reader.number(), reader.string()  # The format's mark and version.
    table = reader.items(lambda: _table_entry(reader))
    reader.items(lambda: (reader.number(), reader.string()))  # Memory scopes.
    return table, reader.items(lambda: _constant(reader, path))


def _table_entry(reader: Reader) -> _TableEntry:
    (kind,), name = struct.unpack("<i", reader.read(4)), reader.string().decode()
    numbers = _numbers(reader, 4)
    reader.items(reader.string)  # The names of its parameters.
    return kind, name, numbers


def _numbers(reader: Reader, count: int | None = None) -> tuple[int, ...]:
    count = reader.number() if count is None else count
    return struct.unpack(f"<{count}q", reader.read(8 * count))


def _constant(reader: Reader, path: Path) -> Operand:
    (kind,) = struct.unpack("<i", reader.read(4))
    if kind == _TENSOR:
        rank, code, bits = struct.unpack("<24xiBB2x", reader.read(32))
        shape, length, offset = _numbers(reader, rank), reader.number(), reader.tell()
        reader.seek(offset + length)
        return Pooled(path, offset, shape, TYPE_NAMES[code, bits])
    if kind == _SHAPE:
        return _numbers(reader)
    if kind == _STRING:
        return reader.string()
    if kind == _DTYPE:
        return Dtype(int.from_bytes(reader.read(4), "little"))
    number: int | float = struct.unpack({_INT: "<q", _FLOAT: "<d"}[kind], reader.read(8))[0]
    return number


def _instruction(words: tuple[int, ...], names: list[str], constants: list[Operand]) -> Instruction:
    opcode = Opcode(words[0])
    if opcode == Opcode.GOTO:
        return Instruction(opcode, [], distance=words[1])
    if opcode == Opcode.IF:
        return Instruction(opcode, [Register(words[1])], distance=words[2])
    if opcode == Opcode.RETURN:
        return Instruction(opcode, [Register(words[1])])
    operands = [_operand(word, constants) for word in words[4:]]
    target = Register(words[1]) if words[1] < _SPECIAL else None
    return Instruction(opcode, operands, names[words[2]], target)


def _operand(word: int, constants: list[Operand]) -> Operand:
    """Its kind is the top byte, and the rest is a signed number."""
    kind, number = word >> 56, (word + (1 << 55)) % (1 << 56) - (1 << 55)
    if kind == 0:
        return Register(number) if number < _SPECIAL else None
    if kind == 3:
        raise ValueError("The C entry takes no function as a value.")
    return number if kind == 1 else constants[number]
