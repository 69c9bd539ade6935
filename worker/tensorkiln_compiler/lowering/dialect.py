"""How a code generator is told what TVM's own lowering would get wrong.

LLVM's is here, as every library has host code. A back end brings its device's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tensorkiln_compiler.lowering.opaque import Expr


class Dialect:
    """For a language that promises nothing about NaN in its `min` and `max`."""

    has_threads = True
    # TVM cannot write a choice between vectors in every shading language.
    selects_vectors = True

    def extreme(self, node: Any) -> Expr:
        """A `Min` or `Max` that gives NaN if either operand is."""
        a, b = _number_first(node)

        def choose(x: Expr, y: Expr) -> Expr:
            result = tirx.Select(self.is_nan(y), y, type(node)(x, y))
            return result if _is_number(x) else tirx.Select(self.is_nan(x), x, result)

        return _bound(lambda x: _bound(lambda y: choose(x, y), b), a)

    def quiet(self, value: Expr) -> Expr:
        """With the one NaN that rounding to bfloat16 cannot carry into the sign."""
        lanes, nan = tvm.DataType(str(value.ty.dtype)).lanes, tirx.FloatImm("float32", math.nan)
        nan = tirx.Broadcast(nan, lanes) if lanes > 1 else nan
        return _bound(lambda x: tirx.Select(self.is_nan(x), nan, x), value)

    def is_nan(self, value: Expr) -> Expr:
        return tirx.Not(tirx.EQ(value, value))

    def lower_math(self, module: tvm.IRModule) -> tvm.IRModule:
        """Kernels call C's functions by C's names. This gives device functions the language's."""
        return module


@dataclass(frozen=True)
class Llvm(Dialect):
    on_arm: bool = False
    has_threads = False

    @classmethod
    def of(cls, cpu: tvm.target.Target) -> Llvm:
        return cls(str(cpu.attrs.get("mtriple", "")).startswith(("aarch64", "arm64")))

    def extreme(self, node: Any) -> Expr:
        kind, dtype = type(node), str(node.ty.dtype)
        if self.on_arm and not dtype.startswith("float16"):
            name = "llvm.maximum" if kind is tirx.Max else "llvm.minimum"
            return tirx.call_llvm_pure_intrin(dtype, name, node.a, node.b)
        # These are x86's own instructions, which give their second operand if either is NaN.
        a, b = _number_first(node)
        if _is_number(a):
            return kind(a, b)
        return _bound(lambda x: tirx.Select(self.is_nan(x), x, kind(x, b)), a)


def _number_first(node: Any) -> tuple[Expr, Expr]:
    return (node.b, node.a) if _is_number(node.b) else (node.a, node.b)


def _bound(use: Callable[[Expr], Expr], value: Expr) -> Expr:
    if isinstance(value, tirx.Var | tirx.FloatImm):
        return use(value)
    name = tirx.Var("operand", value.ty)
    return tirx.Let(name, value, use(name))


def _is_number(value: Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and not math.isnan(value.value)
