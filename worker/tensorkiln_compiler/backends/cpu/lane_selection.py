"""Sorting and top-k of many short rows, as in the routing of experts or a median filter.

Each lane takes a row of its own, and inserts its keys one by one into a sorted list of the best.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    index,
    least,
    load,
    parts,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.selection import key_of
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Selection
from tensorkiln_compiler.schedules.candidate import Settings

_LONGEST_ROW = 256
# A key passes the whole list. Beyond this length for each lane, a radix sort takes less.
_LONGEST_LIST_A_LANE = 8


class LaneSelection:
    source = "cpu.lane_selection"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not isinstance(kernel.written_operator, Selection):
            return []
        (count, length), (_, wanted) = map(shape_of, kernel.buffers[:2])
        lanes = Machine.of(target).lanes
        if not extents.is_static(length, wanted) or (extents.is_static(count) and count < lanes):
            return []
        is_short = 1 < length <= _LONGEST_ROW and 0 < wanted <= _LONGEST_LIST_A_LANE * lanes
        return [{}] if is_short else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        operator = kernel.written_operator
        assert isinstance(operator, Selection)
        code, machine, (source, out, _) = Code(), Machine.of(target), kernel.buffers
        (count, length), (_, wanted), lanes = shape_of(source), shape_of(out), machine.lanes
        dtype = str(key_of(load(source, 0), operator.descending).ty.dtype)
        parallel = machine.is_worth_threads(kernel, 64 * length * kernel.size(count))
        with code.loop(parts(count, lanes), parallel=parallel) as strip:
            flat, keys = (code.aligned_local(length * lanes, dtype, lanes) for _ in range(2))
            first = code.keep(strip * lanes)
            rows = code.keep(least(count - first, lanes))
            for i, _ in code.strips(rows * length, lanes):
                code.store(flat, i, key_of(load(source, first * length + i), operator.descending))
            with code.loop(length) as i, code.unrolled(lanes) as row:
                code.store(keys, i * lanes + row, load(flat, least(row, rows - 1) * length + i))
            places = _best_places(code, keys, length, wanted, lanes)
            with code.loop(rows) as row, code.loop(wanted) as i:
                place = load(places, i * lanes + row).astype("int64")
                code.store(out, (first + row) * wanted + i, place)
        return code.finish(kernel.func)


def _best_places(code: Code, keys: Buffer, length: int, wanted: int, lanes: int) -> Buffer:
    """Only keys greater than the new one move down, so equal ones stay in their order."""
    dtype = str(keys.dtype)
    # The slot after the last takes what drops out.
    best, places = (code.aligned_local((wanted + 1) * lanes, dtype, lanes) for _ in range(2))
    with code.loop(length) as i:
        filled = code.keep(least(i, wanted))
        key, place, moves, old = (code.local(lanes, dtype) for _ in range(4))
        with code.lanes(lanes) as lane:
            code.store(key, lane, load(keys, i * lanes + lane))
            code.store(place, lane, index(i).astype(dtype))

        def swap(held: Buffer, slot: Value, carried: Buffer, lane: Value) -> None:
            code.store(old, lane, load(held, slot * lanes + lane))
            swaps, pair = load(moves, lane) > 0, (load(carried, lane), load(old, lane))
            code.store(held, slot * lanes + lane, tirx.Select(swaps, *pair))
            code.store(carried, lane, tirx.Select(swaps, *reversed(pair)))

        with code.loop(filled) as slot, code.lanes(lanes) as lane:
            is_greater = load(best, slot * lanes + lane) > load(keys, i * lanes + lane)
            code.store(moves, lane, is_greater.astype(dtype))
            swap(best, slot, key, lane)
            swap(places, slot, place, lane)
        with code.lanes(lanes) as lane:
            code.store(best, filled * lanes + lane, load(key, lane))
            code.store(places, filled * lanes + lane, load(place, lane))
    return places
