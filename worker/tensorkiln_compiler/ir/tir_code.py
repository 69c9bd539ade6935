"""Reads and rewrites the statements of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx


def loads(expression: Any) -> list[tvm.ir.TensorLoad]:
    found: list[tvm.ir.TensorLoad] = []
    if not isinstance(expression, int):
        tvm_ffi.structural_walk(expression, (tvm.ir.TensorLoad, found.append))
    return found


def function_name(call: tvm.ir.Call) -> str:
    """TVM's, as `tirx.exp`, or that of a function of C."""
    name = str(getattr(call.op, "name", ""))
    return str(call.args[0].value) if name == "tirx.call_pure_extern" else name


def branches(expression: Any) -> list[tvm.ir.Call]:
    """Its calls of `if_then_else`, which evaluates only one side, and so may guard a load."""
    found: list[tvm.ir.Call] = []
    tvm_ffi.structural_walk(expression, (tvm.ir.Call, found.append))
    return [call for call in found if function_name(call).endswith("if_then_else")]


def is_spatial(block: s_tir.SBlock) -> bool:
    """Whether it stores one value for each point of its loops, with no reduction."""
    parallel = all(axis.iter_type == tirx.IterVar.DataPar for axis in block.iter_vars)
    return parallel and block.init is None and isinstance(block.body, tirx.BufferStore)


def without_idle_divisions(block: s_tir.SBlock) -> Any:
    """Its formula, less the divisions and remainders that change nothing within its loops.

    TVM spells a reshape with one of each for every axis, even for those that it leaves alone.
    """
    bounds = tvm.sym.Analyzer()
    for axis in block.iter_vars:
        bounds.bind(axis.var, axis.dom)

    def reduced(node: Any) -> Any:
        known = bounds.const_int_bound(node.a)
        if not isinstance(node.b, tirx.IntImm) or known.min_value < 0:
            return node
        if known.max_value >= node.b.value:
            return node
        return node.a if isinstance(node, tirx.FloorMod) else tirx.IntImm(node.ty.dtype, 0)

    return tvm_ffi.structural_map(block.body.value, ((tirx.FloorDiv, tirx.FloorMod), reduced))


def statements(body: Any) -> list[Any]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def with_root(func: tirx.PrimFunc, body: Any, allocations: Sequence[tirx.Var]) -> tirx.PrimFunc:
    """The function with another body and other buffers in its root block."""
    old = func.body.block
    root = s_tir.SBlock(
        [], [], [], "root", body, None, list(allocations), old.match_buffers, old.annotations
    )
    return func.with_body(s_tir.SBlockRealize([], True, root))
