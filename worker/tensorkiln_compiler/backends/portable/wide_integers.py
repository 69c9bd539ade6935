"""64-bit integers in WGSL, which has none: each is a pair of words, the low one first.

The arithmetic becomes calls of the functions in `wide_integers.wgsl`. Only what a buffer's size
bounds stays in 32 bits: subscripts, loop counters, thread numbers and the sizes themselves.
"""

from __future__ import annotations

import json
from typing import Any

import tvm
from tvm import tirx

from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.lowering.opaque import Expr, rewrite

_PAIR = "uint32x2"
_WIDE = ("int64", "uint64")
# In these the low word of the result depends only on the low words of the operands.
_RING = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
_SIGN_BLIND = _RING | {
    tirx.BitwiseAnd: "and", tirx.BitwiseOr: "or", tirx.BitwiseXor: "xor", tirx.LShift: "shl",
    tirx.EQ: "eq", tirx.NE: "ne",
}  # fmt: skip
_BY_SIGN = {
    tirx.Div: "div", tirx.Mod: "rem", tirx.Min: "min", tirx.Max: "max", tirx.RShift: "shr",
    tirx.LT: "lt", tirx.LE: "le",
}  # fmt: skip
_MIRRORED = {tirx.GT: tirx.LT, tirx.GE: tirx.LE}


def split_wide_integers(module: tvm.IRModule) -> tvm.IRModule:
    """For device functions that are otherwise ready for code generation."""
    splitter = _Splitter()
    kinds = (tirx.BufferStore, tirx.Bind, tirx.For, tirx.IfThenElse, tirx.While, tirx.Evaluate)
    split = rewrite(_with_buffers_of_pairs(module), (kinds, splitter.statement))
    graph = json.loads(tvm.ir.save_json(split))
    for node in graph["nodes"]:
        if node["type"] == "ir.PrimType":
            node["data"]["dtype"] = node["data"]["dtype"].replace("int64", "int32")
    return tvm.ir.load_json(json.dumps(graph))


def _with_buffers_of_pairs(module: tvm.IRModule) -> tvm.IRModule:
    """Each load keeps its type, which tells whether it is signed."""
    graph = json.loads(tvm.ir.save_json(module))
    nodes = graph["nodes"]
    for node in list(nodes):
        field = {"ir.PointerType": "element_type", "tirx.BufferType": "dtype"}.get(node["type"])
        element = nodes[node["data"][field]]["data"] if field else {}
        if element.get("dtype") in _WIDE:
            node["data"][field] = len(nodes)
            nodes.append({"type": "ir.PrimType", "data": element | {"dtype": _PAIR}})
    return tvm.ir.load_json(json.dumps(graph))


class _Splitter:
    def __init__(self) -> None:
        self._pairs: dict[tirx.Var, tirx.Var] = {}

    def statement(self, node: Any) -> tirx.Stmt:
        if isinstance(node, tirx.BufferStore):
            indices = list(map(self._narrow, node.indices))
            return tirx.BufferStore(node.buffer, self._value(node.value), indices)
        if isinstance(node, tirx.Bind):
            return tirx.Bind(self._name(node.var), self._value(node.value))
        if isinstance(node, tirx.For):
            start, extent = self._narrow(node.min), self._narrow(node.extent)
            rest = node.kind, node.body, node.thread_binding, node.annotations, node.step
            return tirx.For(node.loop_var, start, extent, *rest)
        if isinstance(node, tirx.IfThenElse):
            return tirx.IfThenElse(self._value(node.condition), node.then_case, node.else_case)
        if isinstance(node, tirx.While):
            return tirx.While(self._value(node.condition), node.body)
        return tirx.Evaluate(self._value(node.value))

    def _name(self, var: tirx.Var) -> tirx.Var:
        if _dtype(var) not in _WIDE:
            return var
        return self._pairs.setdefault(var, tirx.Var(var.name, _PAIR))

    def _narrow(self, node: Any) -> Expr:
        """The low word, under the expression's own type, which is renamed in the end."""
        if "int64" not in _dtype(node):
            return self._value(node)
        if type(node) in _RING:
            return type(node)(self._narrow(node.a), self._narrow(node.b))
        if isinstance(node, tirx.Ramp):
            return tirx.Ramp(self._narrow(node.base), self._narrow(node.stride), node.lanes)
        if isinstance(node, tirx.Broadcast):
            return tirx.Broadcast(self._narrow(node.value), node.lanes)
        is_small = isinstance(node, tirx.IntImm) and abs(node.value) < 2**31
        if is_small or (isinstance(node, tirx.Var) and node not in self._pairs):
            return node
        return tirx.Cast(_dtype(node), _call("int32", "low", self._value(node)))

    def _value(self, node: Any) -> Expr:
        """The expression, as a pair if it has 64 bits."""
        dtype, kind = _dtype(node), type(node)
        if "int64x" in dtype:
            raise ValueError("WGSL has no vectors of 64-bit integers")
        is_wide = dtype in _WIDE
        result = _PAIR if is_wide else dtype
        if isinstance(node, tirx.IntImm) and is_wide:
            return _pair(node.value, node.value >> 32)
        if isinstance(node, tirx.Var) and is_wide:
            return self._pairs[node] if node in self._pairs else _widened(node)
        if isinstance(node, tvm.ir.TensorLoad):
            return tirx.BufferLoad(node.source, list(map(self._narrow, node.indices)))
        if kind is tirx.Cast:
            return self._cast(node.value, dtype)
        if kind is tirx.Let:
            return tirx.Let(self._name(node.var), self._value(node.value), self._value(node.body))
        if kind is tirx.Select:
            parts = node.condition, node.true_value, node.false_value
            return tirx.Select(*map(self._value, parts))
        if kind is tvm.ir.Call:
            return self._call(node, result)
        if kind is tirx.Ramp:
            return tirx.Ramp(self._value(node.base), self._value(node.stride), node.lanes)
        if kind is tirx.Broadcast:
            return tirx.Broadcast(self._value(node.value), node.lanes)
        if kind is tirx.Shuffle:
            return tirx.Shuffle(list(map(self._value, node.vectors)), node.indices)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return kind(self._value(node.a))
        return self._binary(node, result) if hasattr(node, "b") else node

    def _binary(self, node: Any, result: str) -> Expr:
        kind, a, b = type(node), self._value(node.a), self._value(node.b)
        if _dtype(node.a) not in _WIDE:
            return kind(a, b)
        if kind in _MIRRORED:
            kind, a, b = _MIRRORED[kind], b, a
        return _call(result, _SIGN_BLIND.get(kind) or f"{_BY_SIGN[kind]}_{_sign(node.a)}", a, b)

    def _cast(self, source: Any, dtype: str) -> Expr:
        value = self._value(source)
        if _dtype(source) not in _WIDE:
            return _widened(value) if dtype in _WIDE else tirx.Cast(dtype, value)
        if dtype in _WIDE:
            return value
        if dtype == "bool":
            return _call(dtype, "ne", value, _pair(0, 0))
        if is_float(dtype):
            return _call("float32", f"to_float_{_sign(source)}", value).astype(dtype)
        return _call("int32", "low", value).astype(dtype)

    def _call(self, node: tvm.ir.Call, result: str) -> Expr:
        name = str(node.op.name).split(".")[-1]
        if name == "large_uint_imm":
            return _pair(*(word.value for word in node.args))
        arguments = list(map(self._value, node.args))
        if name == "reinterpret" and result == _dtype(arguments[0]) == _PAIR:
            return arguments[0]
        if name != "if_then_else" and any(_dtype(each) in _WIDE for each in (node, *node.args)):
            raise ValueError(f"WGSL has no {name} for 64-bit integers")
        ty = tvm.ir.PrimType(_PAIR) if result == _PAIR else node.ty
        return tvm.ir.Call(node.op, arguments, node.attrs, ret_ty=ty)


def _widened(value: Expr) -> Expr:
    if is_float(_dtype(value)):
        return _call(_PAIR, "from_float", value.astype("float32"))
    word = "int32" if _sign(value) == "signed" else "uint32"
    return _call(_PAIR, f"from_{_sign(value)}", tirx.Cast(word, value))


def _pair(low: int, high: int) -> Expr:
    words = (tirx.IntImm("uint32", word % 2**32) for word in (low, high))
    return tirx.call_pure_extern(_PAIR, "Wide", *words)


def _call(dtype: str, name: str, *arguments: Expr) -> Expr:
    return tirx.call_pure_extern(dtype, f"wide_{name}", *arguments)


def _sign(value: Expr) -> str:
    return "signed" if _dtype(value).startswith("int") else "unsigned"


def _dtype(value: Expr) -> str:
    return str(value.ty.dtype) if isinstance(value.ty, tvm.ir.PrimType) else ""
