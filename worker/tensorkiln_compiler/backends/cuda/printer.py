"""Prints TIR expressions as CUDA, following loads of a fused kernel's own buffers to their source.

16-bit arithmetic is printed in fp32; a value is rounded where the model casts it, and when stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import BYTES, FLOAT8, HALVES, SINGLE_AND_HALVES, highest, lowest
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import function_name, is_spatial, loads, without_idle_divisions

STORAGE_TYPES = {
    "float16": "half_t",
    "bfloat16": "bfloat_t",
    FLOAT8: "e4m3_t",
    "float32": "float",
    "bool": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# Those that are held as fp32 between a load and a store.
NARROW_FLOATS = (*HALVES, FLOAT8)
# Kernels that only move or compare elements take doubles too.
ANY_TYPES = STORAGE_TYPES | {"float64": "double"}
_INFIX = {
    tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.Div: "/", tirx.Mod: "%",
    tirx.BitwiseAnd: "&", tirx.BitwiseOr: "|", tirx.BitwiseXor: "^",
}  # fmt: skip
_COMPARISONS = {
    tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">=", tirx.EQ: "==", tirx.NE: "!=",
}  # fmt: skip
_FUNCTIONS = {
    "exp": "math::exp", "erf": "math::erf", "tanh": "math::tanh", "sigmoid": "math::sigmoid",
    "sqrt": "sqrtf", "rsqrt": "rsqrtf", "log": "logf", "fabs": "fabsf", "pow": "powf",
    "sin": "sinf", "cos": "cosf", "floor": "floorf", "ceil": "ceilf", "isnan": "isnan",
    "nearbyint": "rintf", "trunc": "truncf",
}  # fmt: skip
_SHIFTS = {tirx.LShift: "<<", tirx.RShift: ">>"}
_REINTERPRETED = {
    ("float32", "int32"): "__float_as_uint",
    ("float32", "uint32"): "__float_as_uint",
    ("int32", "float32"): "__uint_as_float",
    ("uint32", "float32"): "__uint_as_float",
}
_LONGEST = 20_000


class Unprintable(Exception):
    """The kernel holds something that only TVM's code generator knows."""


Intercept = Callable[[tirx.Var, Sequence[Any], bool], str | None]
"""Given a buffer, indices and whether the load is conditional: its text, or None to load it."""


class Printer:
    """`statements` collects the temporaries that the printed expressions use.

    `sizes` has the length of the axis that a variable runs along, which saves divisions.
    """

    def __init__(
        self,
        kernel: FusedKernel,
        names: Mapping[tirx.Var, str],
        intercept: Intercept,
        sizes: Mapping[tirx.Var, extents.Extent] | None = None,
    ) -> None:
        self.statements: list[str] = []
        self._names, self._intercept = names, intercept
        self._producers = {
            block.body.buffer: block
            for block in kernel.blocks
            if is_spatial(block) and _stores_in_order(block)
        }
        self._formulas: dict[tirx.Var, Any] = {}
        self._known: dict[tuple[tirx.Var, tuple[str, ...]], str] = {}
        self._bounds = tvm.sym.Analyzer()
        for var in names:
            if tvm.ir.is_prim_var(var):
                size = extents.plain((sizes or {}).get(var, 0))
                last = size - 1 if extents.is_static(size) and size > 0 else 2**31 - 1
                self._bounds.update(var, tvm.sym.ConstIntBound(0, last))

    def element(self, buffer: tirx.Var, indices: Sequence[Any], conditional: bool = False) -> str:
        """What the kernel computes for one element of a buffer that it writes."""
        return self.value(self._formula(buffer, indices), conditional)

    def to_store(self, buffer: tirx.Var, indices: Sequence[Any]) -> str:
        """The same, but for a last rounding to the buffer's own type, which storing it does."""
        node = self._formula(buffer, indices)
        if str(buffer.dtype) == FLOAT8 and isinstance(node, tirx.Cast):
            node = _unclamped(node.value, FLOAT8)
        return self.value(node)

    def unrounded(self, buffer: tirx.Var, indices: Sequence[Any]) -> str | None:
        """If that element is a quantizer's step with no zero point: the real number before it is
        rounded and brought within the type's limits."""
        node, dtype = self._formula(buffer, indices), str(buffer.dtype)
        if dtype not in BYTES or not isinstance(node, tirx.Cast):
            return None
        if not isinstance(node.value, tirx.Cast) or not _rounds_small_number(node.value.value):
            return None
        (within,) = node.value.value.args
        if within.a.b.value < lowest(dtype) or within.b.value > highest(dtype):
            return None
        return self.value(_unclamped(within, dtype))

    def _formula(self, buffer: tirx.Var, indices: Sequence[Any]) -> Any:
        if buffer not in self._producers:
            raise Unprintable(f"{buffer.name} is not elementwise")
        block = self._producers[buffer]
        axes = [axis.var for axis in block.iter_vars]
        places = {
            var: extents.as_expression(index).astype(str(var.ty.dtype))
            for var, index in zip(axes, indices, strict=False)
        }
        places |= dict.fromkeys(axes[len(indices) :], 0)
        if buffer not in self._formulas:
            self._formulas[buffer] = without_idle_divisions(block)
        return extents.substitute(self._formulas[buffer], places)

    def index(self, expression: Any, conditional: bool = False) -> str:
        """An integer expression in 32 bits, unless it loads wider values."""
        if isinstance(expression, int):
            return str(expression)
        return self._print(expression, conditional, narrow=True)

    def offset(self, buffer: tirx.Var, indices: Sequence[Any], conditional: bool = False) -> str:
        text = "0"
        for size, index in zip(buffer.shape, indices, strict=True):
            if not extents.is_one(size):
                place = self.index(index, conditional)
                text = (
                    f"Index({place})" if text == "0" else f"({text} * {self.index(size)} + {place})"
                )
        return text

    def value(self, expression: Any, conditional: bool = False) -> str:
        return self._print(expression, conditional, narrow=False)

    def _print(self, node: Any, conditional: bool, narrow: bool) -> str:
        dtype = str(node.ty.dtype)
        if dtype not in STORAGE_TYPES:
            raise Unprintable(f"the type {dtype}")
        is_integer = "int" in dtype
        narrow = narrow and dtype in ("int32", "int64")
        text = self._operation(node, dtype, conditional, narrow)
        if len(text) > _LONGEST:
            raise Unprintable("an expression that long")
        return f"{STORAGE_TYPES[dtype]}({text})" if is_integer and not narrow else text

    def _operation(self, node: Any, dtype: str, conditional: bool, narrow: bool) -> str:
        def part(operand: Any, guarded: bool = False) -> str:
            return self._print(operand, conditional or guarded, narrow)

        kind, is_float = type(node), dtype in SINGLE_AND_HALVES
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return literal(node.value if dtype != "bool" else bool(node.value))
        if isinstance(node, tvm.ir.TensorLoad):
            return self._load(node, conditional)
        if isinstance(node, tirx.Var) and node in self._names:
            return self._names[node]
        if kind is tirx.Cast:
            if dtype == "int32" and _rounds_small_number(node.value):
                return f"nearest_small({part(node.value.args[0])})"
            if dtype == "float32" and str(node.value.ty.dtype) in BYTES:
                is_load = isinstance(node.value, tvm.ir.TensorLoad)
                byte = self._load(node.value, conditional) if is_load else part(node.value)
                return f"float_of_small({byte})"
            value = part(node.value)
            if dtype in NARROW_FLOATS:
                return f"rounded<{STORAGE_TYPES[dtype]}>({value})"
            widens = narrow and str(node.value.ty.dtype) in ("int32", dtype)
            return value if widens else f"{STORAGE_TYPES[dtype]}({value})"
        if kind in _COMPARISONS:
            sides = (self._print(side, conditional, not loads(node)) for side in (node.a, node.b))
            return "(" + f" {_COMPARISONS[kind]} ".join(sides) + ")"
        if kind in (tirx.And, tirx.Or):
            return f"({part(node.a)} {'&&' if kind is tirx.And else '||'} {part(node.b, True)})"
        if kind is tirx.Not:
            return f"(!{part(node.a)})"
        if kind is tirx.Select:
            condition, yes, no = node.condition, node.true_value, node.false_value
            return f"({part(condition)} ? {part(yes, True)} : {part(no, True)})"
        if kind in (tirx.Min, tirx.Max):
            names = ("min_nan", "max_nan") if is_float else ("smaller", "larger")
            return f"{names[kind is tirx.Max]}({part(node.a)}, {part(node.b)})"
        if kind is tirx.Div and is_float:
            return f"math::divide({part(node.a)}, {part(node.b)})"
        if kind in (tirx.FloorDiv, tirx.FloorMod) and not is_float:
            return self._divide(node, part(node.a), part(node.b), narrow)
        if kind in _INFIX and not (is_float and kind is tirx.Mod):
            text = f"({part(node.a)} {_INFIX[kind]} {part(node.b)})"
            return f"bool{text}" if dtype == "bool" else text
        if kind in _SHIFTS and not narrow:
            return f"({part(node.a)} {_SHIFTS[kind]} {part(node.b)})"
        if kind is tirx.BitwiseNot and dtype != "bool":
            return f"(~{part(node.a)})"
        name = str(getattr(node.op, "name", "")).split(".")[-1] if kind is tvm.ir.Call else ""
        if (
            name == "reinterpret"
            and (pair := (str(node.args[0].ty.dtype), dtype)) in _REINTERPRETED
        ):
            value = self.value(node.args[0], conditional)
            return f"{STORAGE_TYPES[dtype]}({_REINTERPRETED[pair]}({value}))"
        if name == "call_pure_extern" and dtype == "float32":
            return f"{function_name(node)}({', '.join(map(part, node.args[1:]))})"
        if name == "if_then_else":
            condition, yes, no = node.args
            return f"({part(condition)} ? {part(yes, True)} : {part(no, True)})"
        if name in _FUNCTIONS and all(str(arg.ty.dtype) in SINGLE_AND_HALVES for arg in node.args):
            return f"{_FUNCTIONS[name]}({', '.join(map(part, node.args))})"
        raise Unprintable(name or kind.__name__)

    def _divide(self, node: Any, left: str, right: str, narrow: bool) -> str:
        remainder = isinstance(node, tirx.FloorMod)
        natural = all(
            self._bounds.const_int_bound(side).min_value >= 0 for side in (node.a, node.b)
        )
        if natural and narrow and not loads(node):
            return f"Index(UnsignedIndex({left}) {'%' if remainder else '/'} {right})"
        return f"floor_{'mod' if remainder else 'div'}({left}, {right})"

    def _load(self, load: tvm.ir.TensorLoad, conditional: bool) -> str:
        buffer = load.source
        indices = [extents.plain(self._bounds.rewrite_simplify(index)) for index in load.indices]
        key = (buffer, tuple(self.index(index, conditional) for index in indices))
        if key in self._known:
            return self._known[key]
        text = self._intercept(buffer, indices, conditional)
        if text is None and buffer in self._names:
            text = f"widen({self._names[buffer]}[{self.offset(buffer, indices, conditional)}])"
        elif text is None:
            text = self.element(buffer, indices, conditional)
        if conditional:  # It may be out of bounds where its condition is false.
            return text
        self._known[key] = f"t{len(self._known)}"
        self.statements.append(f"const auto {self._known[key]} = {text};")
        return self._known[key]


def literal(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"({value + 1}ll - 1)" if value < -(2**31) else f"({value})"
    if math.isnan(value):
        return "(INFINITY - INFINITY)"
    if abs(value) > 3.4028235e38:
        return "INFINITY" if value > 0 else "(-INFINITY)"
    return f"({value:.9e}f)"


def _rounds_small_number(node: Any) -> bool:
    """Whether it rounds a value that has just been clamped, as a quantizer does."""
    if not isinstance(node, tvm.ir.Call) or not function_name(node).endswith("nearbyint"):
        return False
    (within,) = node.args
    return _is_clamp(within) and max(abs(within.b.value), abs(within.a.b.value)) < 2**22


def _is_clamp(node: Any) -> bool:
    is_both = isinstance(node, tirx.Min) and isinstance(node.a, tirx.Max)
    return is_both and all(isinstance(each, tirx.FloatImm) for each in (node.b, node.a.b))


def _unclamped(node: Any, dtype: str) -> Any:
    """Without the limits that a saturating conversion to the type keeps to by itself."""
    if not _is_clamp(node):
        return node
    value = tirx.Max(node.a.a, node.a.b) if node.a.b.value > lowest(dtype) else node.a.a
    return tirx.Min(value, node.b) if node.b.value < highest(dtype) else value


def _stores_in_order(block: Any) -> bool:
    axes, indices = block.iter_vars, block.body.indices
    if not indices:
        return all(extents.is_one(axis.dom.extent) for axis in axes)
    return len(axes) == len(indices) and all(
        (index.same_as(axis.var) or (extents.is_one(size) and extents.equal(index, 0)))
        and extents.equal(axis.dom.extent, size)
        for axis, index, size in zip(axes, indices, block.body.buffer.shape, strict=True)
    )
