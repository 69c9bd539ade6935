"""Steps that the generic schedules of every target share."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.tir_code import is_spatial, loads

Block = Any  # a schedule's handle on a block
Loop = Any

# A value that is read twice is inlined twice, so a chain of them doubles at each step.
_MOST_INLINED_LOADS = 256


def top_blocks(schedule: s_tir.Schedule) -> list[Block]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def inline_producers(
    schedule: s_tir.Schedule, wanted: Callable[[Block], bool] = lambda _: True
) -> None:
    """Computes elementwise blocks where they are read, rather than into a buffer."""
    # Taken before any inlining, while each block's expression is still small.
    blocks = [(block, schedule.get(block)) for block in top_blocks(schedule)]
    sizes: dict[tirx.Var, int] = {}
    for block, node in blocks:
        if not (is_spatial(node) and schedule.get_consumers(block) and wanted(block)):
            continue
        size = sum(sizes.get(load.source, 1) for load in loads(node.body.value))
        # Some targets spell a function out with its argument twice or more.
        size *= 2 if isinstance(node.body.value, tvm.ir.Call) else 1
        if size <= _MOST_INLINED_LOADS:
            with suppress(s_tir.ScheduleError):
                schedule.compute_inline(block)
                sizes[node.body.buffer] = size


def with_plain_indices(block: s_tir.SBlock) -> tirx.Expr:
    """Its value, without the divisions by which a reshape adds or drops an axis of one."""
    bounds = tvm.sym.Analyzer()
    for axis in block.iter_vars:
        if extents.is_static(size := extents.plain(axis.dom.extent)) and size:
            bounds.update(axis.var, tvm.sym.ConstIntBound(0, size - 1))

    def without_zero(quotient: tirx.FloorDiv) -> tirx.Expr:
        known = bounds.const_int_bound(quotient)
        is_zero = known.min_value == known.max_value == 0
        return tirx.const(0, quotient.ty.dtype) if is_zero else quotient

    def simplified(read: tvm.ir.TensorLoad) -> tirx.Expr:
        return tirx.BufferLoad(read.source, list(map(bounds.rewrite_simplify, read.indices)))

    return tvm_ffi.structural_map(
        block.body.value, [(tirx.FloorDiv, without_zero), (tvm.ir.TensorLoad, simplified)]
    )


def plainly_indexed(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """With `with_plain_indices` in every reshape. Inlining would multiply their divisions."""

    def rewritten(block: s_tir.SBlock) -> s_tir.SBlock:
        if not block.name_hint.startswith("T_reshape") or not is_spatial(block):
            return block
        store = tirx.BufferStore(block.body.buffer, with_plain_indices(block), block.body.indices)
        return s_tir.SBlock(block.iter_vars, block.reads, block.writes, block.name_hint, store)

    return func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, rewritten)))


def split_loops(schedule: s_tir.Schedule, block: Block) -> tuple[list[Loop], list[Loop]]:
    """The block's leading loops whose iterations are independent, and the loops inside them."""
    loops, node = list(schedule.get_loops(block)), schedule.get(block)
    count = 0
    if len(loops) == len(node.iter_vars):
        while count < len(loops) and node.iter_vars[count].iter_type == tirx.IterVar.DataPar:
            count += 1
    return loops[:count], loops[count:]


def new_schedule(func: tirx.PrimFunc) -> s_tir.Schedule:
    # Rendering the IR into each ScheduleError costs more than all the scheduling.
    return s_tir.Schedule(func, error_render_level="none")
