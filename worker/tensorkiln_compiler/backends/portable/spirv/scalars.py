"""Values of one word, or doubles, with Python's operators. Each operation emits its instruction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkiln_compiler.backends.portable.spirv.builder import Builder

# The instruction for a signed integer, an unsigned one, a float and a truth value.
_OPERATIONS = {
    "add": ("IAdd", "IAdd", "FAdd", "LogicalOr"),
    "subtract": ("ISub", "ISub", "FSub", "LogicalNotEqual"),
    "multiply": ("IMul", "IMul", "FMul", "LogicalAnd"),
    "divide": ("SDiv", "UDiv", "FDiv", ""),
    "and": ("BitwiseAnd", "BitwiseAnd", "", "LogicalAnd"),
    "or": ("BitwiseOr", "BitwiseOr", "", "LogicalOr"),
    "xor": ("BitwiseXor", "BitwiseXor", "", "LogicalNotEqual"),
    "left": ("ShiftLeftLogical", "ShiftLeftLogical", "", ""),
    "right": ("ShiftRightArithmetic", "ShiftRightLogical", "", ""),
    "less": ("SLessThan", "ULessThan", "FOrdLessThan", ""),
    "at most": ("SLessThanEqual", "ULessThanEqual", "FOrdLessThanEqual", ""),
    "equal": ("IEqual", "IEqual", "FOrdEqual", "LogicalEqual"),
    "unequal": ("INotEqual", "INotEqual", "FUnordNotEqual", "LogicalNotEqual"),
}
_COLUMNS = {"int": 0, "uint": 1, "float": 2, "double": 2, "bool": 3}
_CONVERSIONS = {
    **{("int", to): "ConvertSToF" for to in ("float", "double")},
    **{("uint", to): "ConvertUToF" for to in ("float", "double")},
    **{(kind, "int"): "ConvertFToS" for kind in ("float", "double")},
    **{(kind, "uint"): "ConvertFToU" for kind in ("float", "double")},
    **dict.fromkeys([("float", "double"), ("double", "float")], "FConvert"),
}
# Of the instruction set GLSL.std.450.
_FUNCTIONS = {
    "nearbyint": 2, "trunc": 3, "fabs": 4, "floor": 8, "ceil": 9, "exp": 27, "log": 28, "exp2": 29,
    "log2": 30, "sqrt": 31, "fma": 50, "unpack_halves": 62,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Scalar:
    builder: Builder
    id: int
    kind: str

    @staticmethod
    def of(builder: Builder, kind: str, number: float) -> Scalar:
        return Scalar(builder, builder.constant(kind, number), kind)

    @property
    def is_real(self) -> bool:
        return self.kind in ("float", "double")

    def like(self, other: Any) -> Scalar:
        return other if isinstance(other, Scalar) else Scalar.of(self.builder, self.kind, other)

    def emit(self, name: str, kind: str, *operands: int) -> Scalar:
        return Scalar(
            self.builder, self.builder.get(name, self.builder.type(kind), *operands), kind
        )

    def emit_anew(self, name: str, kind: str, *operands: int) -> Scalar:
        result = self.builder.get_anew(name, self.builder.type(kind), *operands)
        return Scalar(self.builder, result, kind)

    def call(self, name: str, *more: Any) -> Scalar:
        operands = [self.id, *(self.like(each).id for each in more)]
        return self.emit("ExtInst", self.kind, self.builder.glsl, _FUNCTIONS[name], *operands)

    def to(self, kind: str) -> Scalar:
        """The same number."""
        if kind == "bool":
            return self if self.kind == "bool" else self.differs(0)
        if self.kind == "bool":
            return self.choose(Scalar.of(self.builder, kind, 1), 0)
        name = _CONVERSIONS.get((self.kind, kind))
        return self.emit(name, kind, self.id) if name else Scalar(self.builder, self.id, kind)

    def bits_as(self, kind: str) -> Scalar:
        if self.is_real == (kind == "float"):
            return Scalar(self.builder, self.id, kind)
        return self.emit("Bitcast", kind, self.id)

    def half_of_word(self) -> Scalar:
        """The float16 in the low bits."""
        builder = self.builder
        pair = builder.type("TypeVector", builder.type("float"), 2)
        both = builder.get("ExtInst", pair, builder.glsl, _FUNCTIONS["unpack_halves"], self.id)
        return self.emit("CompositeExtract", "float", both, 0)

    def choose(self, then: Any, otherwise: Any) -> Scalar:
        """For a truth value. Both are computed. One of them may be a Python number."""
        known = then if isinstance(then, Scalar) else otherwise
        return self.emit(
            "Select", known.kind, self.id, known.like(then).id, known.like(otherwise).id
        )

    def _binary(self, operation: str, other: Any, kind: str = "") -> Scalar:
        left, right = self, self.like(other)
        if not _OPERATIONS[operation][_COLUMNS[self.kind]] and self.kind == "bool":
            return left.to("uint")._binary(operation, right.to("uint"), kind).to("bool")
        name = _OPERATIONS[operation][_COLUMNS[self.kind]]
        return self.emit(name, kind or self.kind, left.id, right.id)

    def __add__(self, other: Any) -> Scalar:
        return self._binary("add", other)

    def __sub__(self, other: Any) -> Scalar:
        return self._binary("subtract", other)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Scalar:
        return self._binary("multiply", other)

    def __truediv__(self, other: Any) -> Scalar:
        """Integers round towards zero."""
        return self._binary("divide", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def __mod__(self, other: Any) -> Scalar:
        """Vulkan leaves its own instruction undefined for negative operands."""
        return self - self / other * other

    def __neg__(self) -> Scalar:
        return self.emit("FNegate", self.kind, self.id) if self.is_real else 0 - self

    def __and__(self, other: Any) -> Scalar:
        return self._binary("and", other)

    def __or__(self, other: Any) -> Scalar:
        return self._binary("or", other)

    def __xor__(self, other: Any) -> Scalar:
        return self._binary("xor", other)

    def __invert__(self) -> Scalar:
        return self.emit("LogicalNot" if self.kind == "bool" else "Not", self.kind, self.id)

    def __lshift__(self, other: Any) -> Scalar:
        return self._binary("left", other)

    def __rshift__(self, other: Any) -> Scalar:
        return self._binary("right", other)

    def __lt__(self, other: Any) -> Scalar:
        return self._binary("less", other, "bool")

    def __le__(self, other: Any) -> Scalar:
        return self._binary("at most", other, "bool")

    def __gt__(self, other: Any) -> Scalar:
        return self.like(other) < self

    def __ge__(self, other: Any) -> Scalar:
        return self.like(other) <= self

    def equals(self, other: Any) -> Scalar:
        return self._binary("equal", other, "bool")

    def differs(self, other: Any) -> Scalar:
        return self._binary("unequal", other, "bool")
