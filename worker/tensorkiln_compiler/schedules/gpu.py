"""Candidates for any GPU: DLight's rules, and bindings that need nothing of a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import is_spatial, loads, statements, with_root
from tensorkiln_compiler.schedules.blocks import (
    Block,
    inline_producers,
    new_schedule,
    split_loops,
    top_blocks,
)
from tensorkiln_compiler.schedules.candidate import Settings
from tensorkiln_compiler.targets import to_tvm

_MAX_GRID_Y_Z = 65535
_MANY_RESULTS, _SHORT = 1 << 15, 32


class Unsuitable(Exception):
    """A candidate gave no schedule, or one that the device would not launch."""


@dataclass(frozen=True)
class DLight:
    rule: str
    # The kind of target that the rule is told of, if not the real one.
    as_kind: str | None = None

    @property
    def source(self) -> str:
        return f"dlight.{self.rule}"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        reduces = any(block.init is not None for block in kernel.blocks)
        return [{}] if reduces and _is_rectangular(kernel) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        # DLight's tensor-core path imports intrinsics for half a minute, and loses to our kernels.
        func = kernel.func.with_attr("dlight.do_not_tensorize", True)
        if self.as_kind:
            target = target.model_copy(
                update={"resolved": target.resolved | {"kind": self.as_kind}}
            )
        with to_tvm(target) as tvm_target:
            result = getattr(dlight.gpu, self.rule)().apply(func, tvm_target, False)
        if result is None:
            raise Unsuitable("the rule does not apply")
        return (result if isinstance(result, s_tir.Schedule) else result[0]).mod["main"]


class GenericBinding:
    """One thread for each element of each block's output."""

    source = "generic"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        limit = int(target.resolved.get("max_num_threads", 256))
        return [{"threads": n} for n in dict.fromkeys(min(n, limit) for n in (256, 64))]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        schedule = new_schedule(kernel.func)
        inline_producers(schedule)
        for block in top_blocks(schedule):
            loops = schedule.get_loops(block)
            if _launches(schedule.get(loops[0] if loops else block)):
                continue
            self.bind(kernel, schedule, block, settings["threads"])
        return schedule.mod["main"]

    def bind(
        self, kernel: FusedKernel, schedule: s_tir.Schedule, block: Block, threads: int
    ) -> None:
        spatial, inner = split_loops(schedule, block)
        outer = schedule.fuse(*spatial) if spatial else schedule.add_unit_loop((*inner, block)[0])
        grid, thread = schedule.split(outer, [None, threads if spatial else 1])
        schedule.bind(grid, "blockIdx.x")
        schedule.bind(thread, "threadIdx.x")
        if inner and schedule.get(block).init is not None:
            schedule.decompose_reduction(block, inner[0])


class ThreadReduction(GenericBinding):
    """The same, ahead of DLight, where that keeps a card busy and its reads adjacent. DLight would
    give each result a block of threads."""

    source = "thread_reduction"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        reductions = [block for block in kernel.blocks if block.init is not None]
        suits = reductions and all(_suits_one_thread(kernel, block) for block in reductions)
        return super().space(kernel, target) if suits else []


def _suits_one_thread(kernel: FusedKernel, block: s_tir.SBlock) -> bool:
    reduced = {x.var: x.dom.extent for x in block.iter_vars if x.iter_type == x.CommReduce}
    results = math.prod(kernel.size(x.dom.extent) for x in block.iter_vars if x.var not in reduced)
    if results < _MANY_RESULTS or not extents.is_static(*reduced.values()):
        return False
    length, reads = math.prod(map(extents.plain, reduced.values())), loads(block.body.value)
    along = (extents.symbols(index) for read in reads for index in list(read.indices)[-1:])
    goes_down = len(reads) == 2 and not any(var in reduced for each in along for var in each)
    return length <= _SHORT or goes_down


class BlockReduction(GenericBinding):
    """For a kernel that ends in its only reduction, a block of threads for each result. DLight
    takes only sums, and not every one."""

    source = "block_reduction"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not kernel.blocks or not all(map(is_spatial, kernel.blocks[:-1])):
            return []
        length = _shared_length(kernel, kernel.blocks[-1])
        if not length or not _is_rectangular(kernel):
            return []
        sizes = sorted((64, 128, 256, 1024), key=lambda n: abs(math.log(4 * n / length)))
        return [{"threads": threads} for threads in sizes]

    def bind(
        self, kernel: FusedKernel, schedule: s_tir.Schedule, block: Block, threads: int
    ) -> None:
        if not _shared_length(kernel, schedule.get(block)):
            return super().bind(kernel, schedule, block, 256)
        spatial, inner = split_loops(schedule, block)
        outer = schedule.fuse(*spatial) if spatial else schedule.add_unit_loop(inner[0])
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(schedule.split(schedule.fuse(*inner), [None, threads])[1], "threadIdx.x")


def _shared_length(kernel: FusedKernel, block: s_tir.SBlock) -> int:
    """The length of the block's reduction, or zero if a thread for each result does as well."""
    reduced, results = 1, 1
    for axis in block.iter_vars:
        if axis.iter_type == tirx.IterVar.CommReduce:
            # A symbolic length may be far above its typical one.
            least = 1 if extents.is_static(axis.dom.extent) else 64
            reduced *= max(kernel.size(axis.dom.extent), least)
        else:
            results *= kernel.size(axis.dom.extent)
    return reduced if reduced > 32 and results <= 16 * reduced else 0


class SingleThread:
    """Runs each unbound loop nest in one thread: slow, but right for any function."""

    source = "single_thread"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        return [{}]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        def bind(body: Any) -> Any:
            for tag in () if _launches(body) else ("threadIdx.x", "blockIdx.x"):
                axis = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
                var = tirx.Var("only", "int32")
                body = tirx.For(var, 0, 1, tirx.ForKind.THREAD_BINDING, body, axis)
            return body

        func = kernel.func
        if not isinstance(func.body, s_tir.SBlockRealize):
            return func.with_body(bind(func.body))
        root = func.body.block
        body = tirx.stmt_seq(*map(bind, statements(root.body)))
        return with_root(func, body, root.alloc_buffers)


def check_bindings(func: tirx.PrimFunc, target: Target) -> None:
    """Raises unless every store runs in a GPU thread, within the device's launch limits."""
    _check_shared_reductions(func)
    nests: list[Any] = []
    unbound: list[tirx.BufferStore] = []

    def enter(statement: Any) -> Any:
        if _binding(statement) is None:
            return tvm_ffi.WalkResult.ADVANCE
        nests.append(statement)
        return tvm_ffi.WalkResult.SKIP

    callbacks = [((tirx.For, tirx.AttrStmt), enter), (tirx.BufferStore, unbound.append)]
    tvm_ffi.structural_walk(func.body, callbacks, order="pre")
    if any(store.buffer.scope() == "global" for store in unbound):
        raise Unsuitable("a loop is not bound to GPU threads")
    for nest in nests:
        launch = dict(sorted(_launches(nest)))
        threads = math.prod(size for tag, size in launch.items() if tag.startswith("threadIdx"))
        if threads > int(target.resolved.get("max_num_threads", 1024)):
            raise Unsuitable(f"{threads} threads a block are more than the device has")
        if max(launch.get("blockIdx.y", 1), launch.get("blockIdx.z", 1)) > _MAX_GRID_Y_Z:
            raise Unsuitable("the grid is larger than the device allows")


def _check_shared_reductions(func: tirx.PrimFunc) -> None:
    """Where TVM cannot prove a block's indices affine, as after fusing loops of symbolic length,
    it does not combine the threads' parts of a reduction, and silently lets them race."""
    if _shares_a_result(func):
        lowered = s_tir.transform.LowerCrossThreadReduction()(tvm.IRModule({"main": func}))
        if _shares_a_result(lowered["main"]):
            raise Unsuitable("threads would race on the result of a reduction")


def _shares_a_result(func: tirx.PrimFunc) -> bool:
    loops: list[tirx.For] = []
    realized: list[s_tir.SBlockRealize] = []
    callbacks = [(tirx.For, loops.append), (s_tir.SBlockRealize, realized.append)]
    tvm_ffi.structural_walk(func.body, callbacks)
    threads = {
        loop.loop_var for loop in loops if _binding(loop) and not extents.is_one(loop.extent)
    }
    return any(
        axis.iter_type == tirx.IterVar.CommReduce and threads.intersection(extents.symbols(value))
        for each in realized
        if each.block.init is not None  # The blocks that the lowering makes have none.
        for axis, value in zip(each.block.iter_vars, each.iter_values, strict=True)
    )


def _binding(statement: Any) -> tuple[str, int] | None:
    if isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.THREAD_BINDING:
        tag, extent = statement.thread_binding.thread_tag, statement.extent
    elif isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent":
        tag, extent = statement.node.thread_tag, statement.value
    else:
        return None
    return str(tag), extents.plain(extent) if extents.is_static(extent) else 1


def _launches(statement: Any) -> list[tuple[str, int]]:
    found: list[Any] = []
    tvm_ffi.structural_walk(statement, ((tirx.For, tirx.AttrStmt), found.append))
    return [binding for binding in map(_binding, found) if binding]


def _is_rectangular(kernel: FusedKernel) -> bool:
    """DLight reorders loops freely, and reads out of bounds where one's extent depends on another,
    as in adaptive pooling to a size that does not divide the input."""
    known = set(kernel.symbols) | set(kernel.func.params)
    loops: list[tirx.For] = []
    tvm_ffi.structural_walk(kernel.func.body, (tirx.For, loops.append))
    return all(
        extents.equal(loop.min, 0) and set(extents.symbols(loop.extent)) <= known for loop in loops
    )
