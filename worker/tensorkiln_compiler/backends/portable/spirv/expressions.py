"""TIR's expressions, as SPIR-V."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln_compiler.backends.portable.spirv import functions, memory
from tensorkiln_compiler.backends.portable.spirv.bounds import Bounds
from tensorkiln_compiler.backends.portable.spirv.builder import Builder
from tensorkiln_compiler.backends.portable.spirv.memory import Words
from tensorkiln_compiler.backends.portable.spirv.pairs import Pair, either, select
from tensorkiln_compiler.backends.portable.spirv.scalars import Scalar
from tensorkiln_compiler.lowering.opaque import Expr

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: lambda a, b: functions.divide(a, b) if getattr(a, "is_real", False) else a / b,
    tirx.Mod: operator.mod,
    tirx.Min: lambda a, b: select(b < a, b, a),
    tirx.Max: lambda a, b: select(a < b, b, a),
    tirx.And: operator.and_,
    tirx.Or: operator.or_,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: lambda a, b: a << b.to("uint"),
    tirx.RShift: lambda a, b: a >> b.to("uint"),
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: lambda a, b: b < a,
    tirx.GE: lambda a, b: b <= a,
    tirx.EQ: lambda a, b: a.equals(b),
    tirx.NE: lambda a, b: a.differs(b),
}
_OVERFLOWING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.LShift)


class Expressions:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self.values: dict[tirx.Var, Any] = {}
        self.buffers: dict[tirx.Var, Words] = {}
        self.bounds = Bounds()

    def name(self, variable: tirx.Var, value: Expr) -> None:
        self.values[variable], self.bounds.known[variable] = self(value), self.bounds(value)

    def index(self, access: Any) -> Scalar:
        """No buffer has more elements than a word counts."""
        (position,) = access.indices
        index: Scalar = self(position).to("uint")
        return index

    def __call__(self, node: Expr) -> Any:
        """A `Scalar` or a `Pair`."""
        kind, dtype = type(node), str(node.ty.dtype)
        memory.bits_of(dtype)
        if kind is tirx.Var:
            return self.values[node]
        if kind in (tirx.IntImm, tirx.FloatImm):
            return memory.constant(self._builder, dtype, node.value)
        if kind is tvm.ir.TensorLoad:
            return self.buffers[node.source].load(self.index(node), dtype)
        if kind is tirx.Cast:
            return memory.cast(self(node.value), dtype)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return memory.wrapped(~self(node.a), dtype)
        if kind is tirx.Select:
            return self._choice(node.condition, node.true_value, node.false_value)
        if kind is tirx.Let:
            self.name(node.var, node.value)
            return self(node.body)
        if kind is tvm.ir.Call:
            return self._call(node, dtype)
        return self._binary(node, dtype)

    def _binary(self, node: Expr, dtype: str) -> Any:
        kind = type(node)
        if kind not in _BINARY:
            raise ValueError(f"Vulkan kernels have no {kind.__name__}")
        if kind in (tirx.And, tirx.Or) and _loads(node.b):
            settled = tirx.const(kind is tirx.Or, "bool")
            return self._choice(node.a, *[node.b, settled][:: 1 if kind is tirx.And else -1])
        if kind is tirx.Add and dtype == "float32":
            for product, addend in ((node.a, node.b), (node.b, node.a)):
                if type(product) is tirx.Mul:
                    return self(product.a).call("fma", self(product.b), self(addend))
        if kind in (tirx.Div, tirx.Mod) and dtype == "int64" and self.bounds.fits_word(node.a):
            dividend, divisor = self(node.a), self(node.b)
            quotient = dividend.short_quotient(divisor)
            return quotient if kind is tirx.Div else dividend - quotient * divisor
        result = _BINARY[kind](self(node.a), self(node.b))
        return memory.wrapped(result, dtype) if kind in _OVERFLOWING else result

    def _choice(self, condition: Expr, then: Expr, otherwise: Expr) -> Any:
        """As in C, a load that is not chosen is not made."""
        if _loads(then) or _loads(otherwise):
            return either(self(condition), lambda: self(then), lambda: self(otherwise))
        return select(self(condition), self(then), self(otherwise))

    def _call(self, node: tvm.ir.Call, dtype: str) -> Any:
        name, operands = str(node.op.name).rpartition(".")[2], list(node.args)
        if name == "if_then_else":
            return self._choice(*operands)
        if name == "large_uint_imm":
            return Pair.of(self._builder, operands[0].value + (operands[1].value << 32), False)
        if name == "call_pure_extern":
            name = operands.pop(0).value
            name = name if name == "erf" else name.removesuffix("f")
        first, *others = map(self, operands)
        if name == "likely":
            return first
        if name == "reinterpret":
            return memory.from_words(memory.to_words(first, str(operands[0].ty.dtype)), dtype)
        if name == "isnan":
            return functions.is_nan(first)
        if name in functions.EXACT:
            return first.call(name, *others)
        if name not in functions.IN_FLOAT32 or dtype == "float64":
            raise ValueError(f"Vulkan has no {name} in {dtype}")
        return functions.IN_FLOAT32[name](first, *others)


def _loads(node: Expr) -> bool:
    found: list[Expr] = []
    tvm_ffi.structural_walk(node, (tvm.ir.TensorLoad, found.append))
    return bool(found)
