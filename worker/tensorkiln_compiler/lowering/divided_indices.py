"""Keeps TVM from miscompiling some divided indices. It leaves alone a dividend that it
cannot read.

FlattenBuffer takes a negative stride for a positive one: it turns `(4 - i) % 5` into `-(i % -5)`,
and `-(-i // 256) - 2` into `-((i - 257) // -256)`. Both read other elements. Such indices arise
when a flip or a reversed slice is fused with a reshape.

And of two offsets with a division between them it drops one: `((i + 3) // 8 + 1) // 4` becomes
`(i + 8) // 32`. It also moves an offset into a remainder: `(i % 8 + 1) // 4` becomes
`(i + 1) % 8 // 4`. Those arise when pads or slices take turns with reshapes.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.lowering.opaque import Expr, Opaque, map_bodies, rewrite

_DIVIDEND = Opaque("dividend")


def hide_risky_indices(module: tvm.IRModule) -> tvm.IRModule:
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
    remainders: set[tirx.Var] = set()

    def may_fall(index: Expr) -> bool:
        if isinstance(index, tirx.Var):
            return index in falling
        terms: list[Any] = []
        tvm_ffi.structural_walk(index, ((tirx.Sub, tirx.Mul, tirx.FloorDiv), terms.append))
        negated = (var for term in terms for var in extents.symbols(_negated(term)))
        return not running.isdisjoint(negated) or not falling.isdisjoint(extents.symbols(index))

    def offsets_in(index: Expr) -> list[Any]:
        """Its sums of something that runs and something that does not."""
        sums: list[Any] = []
        tvm_ffi.structural_walk(index, ((tirx.Add, tirx.Sub), sums.append))
        return [x for x in sums if runs(x.a) != runs(x.b) and not _is_zero(x.a, x.b)]

    def runs(term: Expr) -> bool:
        return not running.isdisjoint(extents.symbols(term))

    def has_two_offsets(dividend: Expr) -> bool:
        inner: list[Any] = []
        tvm_ffi.structural_walk(dividend, ((tirx.FloorDiv, tirx.FloorMod), inner.append))
        below = [offset for each in inner for offset in offsets_in(each.a)]
        return bool(below) and any(not any(map(x.same_as, below)) for x in offsets_in(dividend))

    def is_offset_remainder(dividend: Expr) -> bool:
        return any(
            isinstance(term, tirx.FloorMod) or (isinstance(term, tirx.Var) and term in remainders)
            for offset in offsets_in(dividend)
            if offset.same_as(dividend)
            for term in (offset.a, offset.b)
            if runs(term)
        )

    def enter(block: s_tir.SBlockRealize) -> None:
        for axis, value in zip(block.block.iter_vars, block.iter_values, strict=True):
            running.add(axis.var)
            if may_fall(value):
                falling.add(axis.var)
            if isinstance(value, tirx.FloorMod):
                remainders.add(axis.var)

    def hide(division: Any) -> Expr:
        risks = (may_fall, has_two_offsets, is_offset_remainder)
        if _is_negative(division.b) or any(risk(division.a) for risk in risks):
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


def _is_zero(*terms: Expr) -> bool:
    return any(isinstance(term, tirx.IntImm) and term.value == 0 for term in terms)


def _is_negative(factor: Expr) -> bool:
    return isinstance(factor, tirx.IntImm) and factor.value < 0
