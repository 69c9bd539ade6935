"""Keeps TVM from miscompiling an index that falls as a loop runs and is then divided.

FlattenBuffer takes a negative stride for a positive one: it turns `(4 - i) % 5` into `-(i % -5)`,
and `-(-i // 256) - 2` into `-((i - 257) // -256)`. Both read other elements. Such indices arise
when a flip or a reversed slice is fused with a reshape. It leaves alone a dividend that it cannot
read.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.lowering.opaque import Expr, Opaque, map_bodies, rewrite

_DIVIDEND = Opaque("dividend")


def hide_falling_indices(module: tvm.IRModule) -> tvm.IRModule:
    return map_bodies(module, _hidden)


def hide_divided_indices(module: tvm.IRModule) -> tvm.IRModule:
    """For a kernel that CompactBufferAllocation breaks. Where it cannot tell a divisor's sign, it
    may put a loop's variable into the size of a buffer that is made before the loop."""

    def hide(division: Any) -> Expr:
        return division if isinstance(division.b, tirx.IntImm) else _DIVIDEND(division)

    def in_load(load: Any) -> Expr:
        divisions = (tirx.FloorDiv, tirx.FloorMod)
        indices = [tvm_ffi.structural_map(index, (divisions, hide)) for index in load.indices]
        return tirx.BufferLoad(load.source, indices)

    return rewrite(module, (tvm.ir.TensorLoad, in_load))


def reveal_indices(module: tvm.IRModule) -> tvm.IRModule:
    def reveal(call: tvm.ir.Call) -> Expr:
        return call.args[0].astype(str(call.ty.dtype)) if _DIVIDEND.made(call) else call

    return rewrite(module, (tvm.ir.Call, reveal))


def _hidden(func: tirx.PrimFunc) -> tirx.Stmt:
    running: set[tirx.Var] = set()
    falling: set[tirx.Var] = set()

    def may_fall(index: Expr) -> bool:
        if isinstance(index, tirx.Var):
            return index in falling
        terms: list[Any] = []
        tvm_ffi.structural_walk(index, ((tirx.Sub, tirx.Mul, tirx.FloorDiv), terms.append))
        negated = (var for term in terms for var in extents.symbols(_negated(term)))
        return not running.isdisjoint(negated) or not falling.isdisjoint(extents.symbols(index))

    def enter(block: s_tir.SBlockRealize) -> None:
        for axis, value in zip(block.block.iter_vars, block.iter_values, strict=True):
            running.add(axis.var)
            if may_fall(value):
                falling.add(axis.var)

    def hide(division: Any) -> Expr:
        if _is_negative(division.b) or may_fall(division.a):
            return type(division)(_DIVIDEND(division.a), division.b)
        return division

    scopes = [(tirx.For, lambda loop: running.add(loop.loop_var)), (s_tir.SBlockRealize, enter)]
    tvm_ffi.structural_walk(func.body, scopes, order="pre")
    return tvm_ffi.structural_map(func.body, ((tirx.FloorDiv, tirx.FloorMod), hide))


def _negated(term: Any) -> Any:
    """The part of a difference, product or quotient that counts downwards, or else 0."""
    if isinstance(term, tirx.Sub):
        return term.b
    return term if _is_negative(term.a) or _is_negative(term.b) else 0


def _is_negative(factor: Expr) -> bool:
    return isinstance(factor, tirx.IntImm) and factor.value < 0
