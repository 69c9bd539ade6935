"""CPU schedules that need nothing of a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress

import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.functions import expand_calls
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import branches, is_spatial, loads
from tensorkiln_compiler.schedules.blocks import (
    Block,
    Loop,
    inline_producers,
    new_schedule,
    plainly_indexed,
    split_loops,
    top_blocks,
)
from tensorkiln_compiler.schedules.candidate import Settings

# A step of a generic loop nest takes about as long as this many operations of a product.
_STEP_COST = 6
_LEAST_STRIPS, _SHORT_LOOP, _SHORT_ROW, _TASKS_A_CORE = 4, 4, 64, 16
# Enough for any number of threads.
_MANY_TASKS = 256


class ParallelVector:
    """Runs each block's outer loops in parallel, and its last output axis in vectors."""

    source = "generic"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        return [{}]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        schedule = new_schedule(plainly_indexed(kernel.func))
        inline_producers(
            schedule,
            lambda block: all(is_spatial(schedule.get(b)) for b in schedule.get_consumers(block)),
        )
        machine = Machine.of(target)
        for block in top_blocks(schedule):
            _reduce_in_threads(schedule, block, kernel, machine)
        for block in top_blocks(schedule):
            _reduce_in_lanes(schedule, block, machine.lanes)
        for block in top_blocks(schedule):
            _schedule_block(schedule, block, kernel, machine)
        return expand_calls(schedule.mod["main"])


class Serial:
    """The function as it was written."""

    source = "serial"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        return [{}]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return kernel.func


def _reduce_in_threads(
    schedule: s_tir.Schedule, block: Block, kernel: FusedKernel, machine: Machine
) -> None:
    """Splits a large reduction to one value into a partial result for each core."""
    node, (spatial, inner) = schedule.get(block), split_loops(schedule, block)
    sizes = [extents.plain(schedule.get(loop).extent) for loop in inner]
    if node.init is None or not all(extents.is_one(schedule.get(loop).extent) for loop in spatial):
        return
    if not extents.is_static(*sizes):
        return
    divisible = [loop for loop, n in zip(inner, sizes, strict=True) if n % machine.cores == 0]
    if divisible and machine.is_worth_threads(kernel, math.prod(sizes) * _STEP_COST):
        with suppress(s_tir.ScheduleError):
            share, _ = schedule.split(divisible[0], [machine.cores, None])
            loops = list(schedule.get_loops(schedule.rfactor(share, 0)))
            position = len(spatial) + inner.index(divisible[0])
            schedule.reorder(loops[position], *loops[:position])


def _reduce_in_lanes(schedule: s_tir.Schedule, block: Block, lanes: int) -> None:
    """Splits a reduction along memory into a partial result for each lane, and their reduction."""
    node, (_, inner) = schedule.get(block), split_loops(schedule, block)
    if node.init is None or not inner or not isinstance(node.body, tirx.BufferStore):
        return
    length, axis = extents.plain(schedule.get(inner[-1]).extent), node.iter_vars[-1].var
    reads = [load for load in loads(node.body.value) if axis in extents.symbols(load)]
    if not reads or not all(load.indices[-1].same_as(axis) for load in reads):
        return
    for width in (4 * lanes, lanes):
        if extents.is_static(length) and length % width == 0 and length >= _LEAST_STRIPS * width:
            with suppress(s_tir.ScheduleError):
                _, lane = schedule.split(inner[-1], [None, width])
                partial = schedule.rfactor(lane, -1)
                loops = list(schedule.get_loops(partial))
                kept = len(loops) - len(inner) - 1
                schedule.reorder(loops[-1], *loops[kept:-1])
            return


def _schedule_block(
    schedule: s_tir.Schedule, block: Block, kernel: FusedKernel, machine: Machine
) -> None:
    node, lanes = schedule.get(block), machine.lanes
    spatial, inner = split_loops(schedule, block)
    if not spatial or not isinstance(node.body, tirx.BufferStore):
        return
    steps = math.prod(kernel.size(axis.dom.extent) for axis in node.iter_vars)
    last = extents.plain(schedule.get(spatial[-1]).extent)
    widths = [4 * lanes, 2 * lanes, lanes, lanes // 2] if inner else [lanes, lanes // 2]
    width = next((w for w in widths if extents.is_static(last) and last % w == 0), None)
    regular = all(not _depends_on_loops(schedule, loop, kernel) for loop in inner)
    has_rows = not inner and len(spatial) > 1 and extents.is_static(last)
    runs = _runs_between_branches(node, last) if has_rows else []
    edges = _runs_of_padding(node, last) if has_rows and not runs else []
    is_odd = has_rows and not (runs or edges or width) and last > _SHORT_ROW and _chooses(node)
    row, width = (spatial.pop(), None) if runs or edges or is_odd else (None, width)
    if has_rows and not (row or width) and _SHORT_LOOP <= last <= _SHORT_ROW:
        width = last  # LLVM would take several rows at once, with a gather for every load.
    if width and regular:
        spatial[-1], vector = schedule.split(spatial[-1], [None, width])
        schedule.reorder(*inner, vector)
        schedule.vectorize(vector)
    across = None if inner or not width else _transposed_axis(node, machine.lanes)
    if across is not None:
        # Squares, so that both tensors are walked a cache line at a time.
        spatial[across], rows = schedule.split(spatial[across], [None, 2 * lanes])
        schedule.reorder(*spatial[across + 1 :], rows)
    fused = schedule.fuse(*(spatial if inner else _tasks(schedule, spatial, kernel, machine)))
    is_divisible = not extents.is_one(schedule.get(fused).extent)
    if is_divisible and machine.is_worth_threads(kernel, steps * _STEP_COST):
        schedule.parallel(fused)
    if inner and regular and node.init is not None:
        schedule.decompose_reduction(block, inner[0])
    if runs:
        for run in schedule.loop_partition(row, [*runs[:-1], None]):
            schedule.vectorize(run)
    if edges:
        schedule.loop_partition(row, [*edges[:-1], None])
    if is_odd:
        whole, _ = schedule.loop_partition(row, [last - last % lanes, None])
        schedule.vectorize(schedule.split(whole, [None, lanes])[1])


def _tasks(
    schedule: s_tir.Schedule, loops: list[Loop], kernel: FusedKernel, machine: Machine
) -> list[Loop]:
    """The loops to fuse for the threads. The others stay free of divisions.

    Those are the last, and the one before it if the last is short, while there are tasks enough.
    """
    spans = [schedule.get(loop).extent for loop in loops]
    sizes = list(map(kernel.size, spans))
    tasks = math.prod(sizes[:-2])
    are_many = tasks >= _MANY_TASKS and extents.is_static(*spans[:-2])
    are_enough = tasks >= _TASKS_A_CORE * machine.cores
    if (sizes[-1] <= _SHORT_ROW and are_many) or (sizes[-1] <= _SHORT_LOOP and are_enough):
        return loops[:-2]
    return loops if math.prod(sizes[:-1]) < machine.cores else loops[:-1] or loops


def _runs_between_branches(block: s_tir.SBlock, length: int) -> list[int]:
    """Cuts a short row where a branch changes sides, as in a concatenation. Empty if none does."""
    if length > _SHORT_ROW:
        return []
    last = block.iter_vars[-1].var
    conditions = [call.args[0] for call in branches(block.body.value)]
    conditions = [each for each in conditions if set(extents.symbols(each)) == {last}]
    if any(map(loads, conditions)):
        return []

    def sides(place: int) -> list[str]:
        at = {last: tirx.const(place, str(last.ty.dtype))}
        return [str(extents.simplify(extents.substitute(each, at))) for each in conditions]

    runs = [len(list(run)) for _, run in itertools.groupby(range(length), sides)]
    return runs if len(runs) > 1 and min(runs) > 1 else []


def _runs_of_padding(block: s_tir.SBlock, length: int) -> list[int]:
    """Cuts a row that is mirrored, repeated or wrapped at its ends, so that the rest is a copy."""
    last = block.iter_vars[-1].var
    for load in loads(block.body.value):
        if not load.indices or set(extents.symbols(column := load.indices[-1])) != {last}:
            continue
        inner = extents.plain(load.source.shape[-1])
        if loads(column) or not extents.is_static(inner) or not _SHORT_LOOP < inner < length:
            continue

        def read_at(place: int, column: tirx.Expr = column) -> extents.Extent:
            at = {last: tirx.const(place, str(last.ty.dtype))}
            return extents.simplify(extents.substitute(column, at))

        if not extents.is_static(middle := read_at(length // 2)):
            continue
        before = length // 2 - middle
        runs = [before, inner, length - before - inner]
        # Behind a branch, as in a concatenation, the column goes on beyond the row.
        stays_inside = min(read_at(0), inner - 1 - read_at(length - 1)) >= 0
        if (
            min(runs) >= 0
            and stays_inside
            and (read_at(before), read_at(before + inner - 1)) == (0, inner - 1)
        ):
            return [run for run in runs if run]
    return []


def _chooses(block: s_tir.SBlock) -> bool:
    """Between two loads. LLVM would choose between their addresses, an element at a time."""
    found: list[tirx.Select] = []
    tvm_ffi.structural_walk(block.body.value, (tirx.Select, found.append))
    is_plain = not (branches(block.body.value) or _gathers(block))
    return is_plain and any(loads(x.true_value) and loads(x.false_value) for x in found)


def _gathers(block: s_tir.SBlock) -> bool:
    return any(loads(index) for load in loads(block.body.value) for index in load.indices)


def _transposed_axis(block: s_tir.SBlock, least: int) -> int | None:
    """Another axis than the output's last, along which an input lies in memory."""
    *others, last = block.iter_vars
    for load in loads(block.body.value):
        if last.var in extents.symbols(load) and last.var not in extents.symbols(load.indices[-1]):
            for position, axis in enumerate(others):
                size = extents.plain(axis.dom.extent)
                if load.indices[-1].same_as(axis.var) and extents.is_static(size) and size >= least:
                    return position
    return None


def _depends_on_loops(schedule: s_tir.Schedule, loop: Block, kernel: FusedKernel) -> bool:
    node = schedule.get(loop)
    used = extents.symbols(node.extent) + extents.symbols(node.min)
    return not set(used) <= set(kernel.symbols) | set(kernel.func.params)
