"""A SPIR-V module of one function, instruction by instruction."""

from __future__ import annotations

import itertools
import re
import struct
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar

Result = TypeVar("Result")

_INSTRUCTIONS = """
    ExtInstImport:11 ExtInst:12 MemoryModel:14 EntryPoint:15 ExecutionMode:16 Capability:17
    TypeVoid:19 TypeBool:20 TypeInt:21 TypeFloat:22 TypeVector:23 TypeArray:28
    TypeRuntimeArray:29 TypeStruct:30 TypePointer:32 TypeFunction:33 ConstantTrue:41
    ConstantFalse:42 Constant:43 Function:54 FunctionEnd:56 Variable:59 Load:61 Store:62
    AccessChain:65 Decorate:71 MemberDecorate:72 CompositeConstruct:80 CompositeExtract:81
    ConvertFToU:109 ConvertFToS:110 ConvertSToF:111 ConvertUToF:112 FConvert:115 Bitcast:124
    FNegate:127 IAdd:128 FAdd:129 ISub:130 FSub:131 IMul:132 FMul:133 UDiv:134 SDiv:135 FDiv:136
    UMulExtended:151 LogicalEqual:164 LogicalNotEqual:165 LogicalOr:166 LogicalAnd:167
    LogicalNot:168 Select:169 IEqual:170 INotEqual:171 ULessThan:176 SLessThan:177
    ULessThanEqual:178 SLessThanEqual:179 FOrdEqual:180 FUnordNotEqual:183 FOrdLessThan:184
    FOrdLessThanEqual:188 ShiftRightLogical:194 ShiftRightArithmetic:195 ShiftLeftLogical:196
    BitwiseOr:197 BitwiseXor:198 BitwiseAnd:199 Not:200 ControlBarrier:224
    AtomicAnd:240 AtomicOr:241 LoopMerge:246 SelectionMerge:247 Label:248 Branch:249
    BranchConditional:250 Return:253
"""
_OPCODES = {name: int(number) for name, number in re.findall(r"(\w+):(\d+)", _INSTRUCTIONS)}


class Storage(IntEnum):
    INPUT = 1
    WORKGROUP = 4
    FUNCTION = 7
    PUSH_CONSTANT = 9
    BUFFER = 12


class Decoration(IntEnum):
    BLOCK = 2
    ARRAY_STRIDE = 6
    BUILT_IN = 11
    COHERENT = 23
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35
    NO_CONTRACTION = 42


_MAGIC, _VERSION_1_3 = 0x07230203, 0x10300
_SHADER, _FLOAT64, _COMPUTE, _LOCAL_SIZE, _LOGICAL, _GLSL = 1, 10, 5, 17, 0, 1
# Signs are in the instructions, so all integers have one type.
_TYPES = {
    "bool": ("TypeBool",),
    "int": ("TypeInt", 32, 0),
    "uint": ("TypeInt", 32, 0),
    "float": ("TypeFloat", 32),
    "double": ("TypeFloat", 64),
}


class Builder:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self.glsl = self.new_id()
        self._known: dict[tuple[str | int, ...], int] = {}
        self._inputs: list[int] = []
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        # What has been computed in this block, and in each one around it.
        self._computed: ChainMap[Hashable, Any] = ChainMap()

    def new_id(self) -> int:
        return next(self._ids)

    def type(self, name: str, *operands: int) -> int:
        """A kind of scalar, or the instruction that declares any other type."""
        key = _TYPES.get(name, (name, *operands))
        if key not in self._known:
            self._known[key] = self.new_id()
            self._declarations += _words(str(key[0]), self._known[key], *map(int, key[1:]))
        return self._known[key]

    def constant(self, kind: str, value: float) -> int:
        words: tuple[int, ...]
        if kind == "bool":
            name, words = "ConstantTrue" if value else "ConstantFalse", ()
        elif kind in ("float", "double"):
            name, words = "Constant", _unpack(struct.pack("<" + kind[0], value))
        else:
            name, words = "Constant", (int(value) % 2**32,)
        key: tuple[str | int, ...] = (name, self.type(kind), *words)
        if key not in self._known:
            self._known[key] = self.new_id()
            self._declarations += _words(name, self.type(kind), self._known[key], *words)
        return self._known[key]

    def variable(self, element: int, storage: Storage) -> int:
        pointer, result = self.type("TypePointer", storage, element), self.new_id()
        section = self._locals if storage == Storage.FUNCTION else self._declarations
        section += _words("Variable", pointer, result, storage)
        self._inputs += [result] * (storage == Storage.INPUT)
        return result

    def words_block(self, count: int | None) -> int:
        """A structure of nothing but words, as buffers and pushed constants must be."""
        if (key := ("block", count or 0)) not in self._known:
            array, self._known[key] = self.new_id(), self.new_id()
            length = [self.constant("uint", count)] if count else []
            kind = "TypeArray" if count else "TypeRuntimeArray"
            word = self.type("uint")
            self._declarations += _words(kind, array, word, *length)
            self._declarations += _words("TypeStruct", self._known[key], array)
            self.decorate(array, Decoration.ARRAY_STRIDE, 4)
            self.decorate(self._known[key], Decoration.BLOCK)
            self._decorations += _words("MemberDecorate", self._known[key], 0, Decoration.OFFSET, 0)
        return self._known[key]

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += _words("Decorate", target, decoration, *operands)

    def do(self, name: str, *operands: int) -> None:
        self._code += _words(name, *operands)

    def get_anew(self, name: str, result_type: int, *operands: int) -> int:
        self.do(name, result_type, result := self.new_id(), *operands)
        if name in ("FAdd", "FSub", "FMul"):
            # Or a driver may reorder sums, and take `x - x` for 0.
            self.decorate(result, Decoration.NO_CONTRACTION)
        return result

    def get(self, name: str, *operands: int) -> int:
        """For an instruction whose result depends on its operands alone."""
        return self.once((name, *operands), lambda: self.get_anew(name, *operands))

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """TIR repeats an index wherever it is used, in some kernels hundreds of times."""
        if key not in self._computed:
            self._computed[key] = compute()
        result: Result = self._computed[key]
        return result

    @contextmanager
    def _block(self, label: int, then: int) -> Iterator[None]:
        self.do("Label", label)
        self._computed = self._computed.new_child()
        yield
        self._computed = self._computed.parents
        self.do("Branch", then)

    def branch(
        self, condition: int, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        first, second, end = self.new_id(), self.new_id(), self.new_id()
        self.do("SelectionMerge", end, 0)
        self.do("BranchConditional", condition, first, second)
        for label, body in ((first, then), (second, otherwise)):
            with self._block(label, end):
                body()
        self.do("Label", end)

    @contextmanager
    def loop(self, condition: Callable[[], int]) -> Iterator[None]:
        head, test, body, again, end = (self.new_id() for _ in range(5))
        self.do("Branch", head)
        self.do("Label", head)
        self.do("LoopMerge", end, again, 0)
        self.do("Branch", test)
        self.do("Label", test)
        self.do("BranchConditional", condition(), body, end)
        with self._block(body, again):
            yield
        self.do("Label", again)
        self.do("Branch", head)
        self.do("Label", end)

    def finish(self, name: str, threads: list[int]) -> bytes:
        void, main = self.type("TypeVoid"), self.new_id()
        signature = self.type("TypeFunction", void)
        has_doubles = _TYPES["double"] in self._known
        words = [
            *_words("Capability", _SHADER),
            *_words("Capability", _FLOAT64) * has_doubles,
            *_words("ExtInstImport", self.glsl, *_text("GLSL.std.450")),
            *_words("MemoryModel", _LOGICAL, _GLSL),
            *_words("EntryPoint", _COMPUTE, main, *_text(name), *self._inputs),
            *_words("ExecutionMode", main, _LOCAL_SIZE, *threads),
            *self._decorations,
            *self._declarations,
            *_words("Function", void, main, 0, signature),
            *_words("Label", self.new_id()),
            *self._locals,
            *self._code,
            *_words("Return"),
            *_words("FunctionEnd"),
        ]
        head = (_MAGIC, _VERSION_1_3, 0, self.new_id(), 0)
        return struct.pack(f"<{len(head) + len(words)}I", *head, *words)


def _words(name: str, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | _OPCODES[name], *operands]


def _unpack(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 4}I", data)


def _text(text: str) -> tuple[int, ...]:
    data = text.encode()
    return _unpack(data + bytes(4 - len(data) % 4))
