"""TIR's types as values, and its buffers as arrays of words."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tensorkiln_compiler.backends.portable.spirv.builder import Builder, Storage
from tensorkiln_compiler.backends.portable.spirv.functions import half_bits
from tensorkiln_compiler.backends.portable.spirv.pairs import Pair, Value
from tensorkiln_compiler.backends.portable.spirv.scalars import Scalar

_DEVICE_SCOPE = 1
_KINDS = {"bool": "bool", "float16": "float", "float32": "float", "float64": "double"} | {
    f"{kind}{bits}": kind for kind in ("int", "uint") for bits in (8, 16, 32)
}
_WIDE = ("int64", "uint64")


def bits_of(dtype: str) -> int:
    if dtype not in _KINDS and dtype not in _WIDE:
        raise ValueError(f"Vulkan kernels have no {dtype}")
    return 8 * np.dtype(dtype).itemsize


def constant(builder: Builder, dtype: str, number: float) -> Value:
    if dtype in _WIDE:
        return Pair.of(builder, int(number), dtype == "int64")
    with np.errstate(over="ignore"):
        number = float(np.dtype(dtype).type(number)) if "float" in dtype else number
    return Scalar.of(builder, _KINDS[dtype], number)


def wrapped(value: Value, dtype: str) -> Value:
    """A narrow integer is kept in a word, with its sign extended."""
    spare = 32 - bits_of(dtype)
    if isinstance(value, Pair) or value.kind not in ("int", "uint") or not spare:
        return value
    return value << spare >> spare


def cast(value: Value, dtype: str) -> Value:
    if dtype in _WIDE:
        if isinstance(value, Pair):
            return Pair(value.low, value.high, dtype == "int64")
        return Pair.widened(value, dtype == "int64")
    if dtype == "float16":
        return half_bits(value.to("float")).half_of_word()
    if bits_of(dtype) < 32 and dtype != "bool":
        value = value.to("int")  # A negative float has no unsigned value.
    return wrapped(value.to(_KINDS[dtype]), dtype)


def to_words(value: Value, dtype: str) -> list[Scalar]:
    if isinstance(value, Pair):
        return [value.low, value.high]
    if dtype == "float64":
        both = value.builder.get("Bitcast", _two_words(value.builder), value.id)
        return [value.emit("CompositeExtract", "uint", both, part) for part in range(2)]
    if dtype == "float16":
        return [half_bits(value)]
    return [value.to("uint") if dtype == "bool" else value.bits_as("uint")]


def from_words(words: list[Scalar], dtype: str) -> Value:
    """A narrow value is in the low bits, whatever the others are."""
    first, builder = words[0], words[0].builder
    if dtype in _WIDE:
        return Pair(first, words[1], dtype == "int64")
    if dtype == "float64":
        both = builder.get("CompositeConstruct", _two_words(builder), first.id, words[1].id)
        return first.emit("Bitcast", "double", both)
    if dtype == "float16":
        return first.half_of_word()
    return (
        (first & 255).to("bool")
        if dtype == "bool"
        else wrapped(first.bits_as(_KINDS[dtype]), dtype)
    )


def _two_words(builder: Builder) -> int:
    return builder.type("TypeVector", builder.type("uint"), 2)


@dataclass(frozen=True)
class Words:
    """In a buffer, narrow elements share a word. In any other memory each has its own."""

    builder: Builder
    variable: int
    storage: Storage
    is_constant: bool = False

    @staticmethod
    def allocate(builder: Builder, storage: Storage, count: int) -> Words:
        array = builder.type("TypeArray", builder.type("uint"), builder.constant("uint", count))
        return Words(builder, builder.variable(array, storage), storage)

    def load(self, index: Scalar, dtype: str) -> Value:
        emit = index.emit if self.is_constant else index.emit_anew
        words = [emit("Load", "uint", place) for place in self._places(index, dtype)]
        if self._is_packed(dtype):
            words = [words[0] >> _shift(index, dtype)]
        return from_words(words, dtype)

    def store(self, index: Scalar, dtype: str, value: Value) -> None:
        pairs = zip(self._places(index, dtype), to_words(value, dtype), strict=True)
        for place, word in pairs:
            if not self._is_packed(dtype):
                self.builder.do("Store", place, word.id)
                continue
            # Other threads write the rest of the word meanwhile.
            shift, mask = _shift(index, dtype), index.like(2 ** bits_of(dtype) - 1)
            scope, relaxed = index.like(_DEVICE_SCOPE).id, index.like(0).id
            index.emit_anew("AtomicAnd", "uint", place, scope, relaxed, (~(mask << shift)).id)
            index.emit_anew("AtomicOr", "uint", place, scope, relaxed, ((word & mask) << shift).id)

    def _is_packed(self, dtype: str) -> bool:
        return self.storage == Storage.BUFFER and bits_of(dtype) < 32

    def _places(self, index: Scalar, dtype: str) -> list[int]:
        if self._is_packed(dtype):
            positions = [index >> int(math.log2(32 // bits_of(dtype)))]
        else:
            positions = [index * 2, index * 2 + 1] if bits_of(dtype) == 64 else [index]
        pointer = self.builder.type("TypePointer", self.storage, self.builder.type("uint"))
        is_block = self.storage in (Storage.BUFFER, Storage.PUSH_CONSTANT)
        path = [self.variable, *[index.like(0).id] * is_block]
        return [self.builder.get("AccessChain", pointer, *path, each.id) for each in positions]


def _shift(index: Scalar, dtype: str) -> Scalar:
    return index * bits_of(dtype) & 31
