"""Reductions that `generic` would leave scalar: of short, odd or symbolic rows, or a few long ones.

Along memory, each lane has a partial result, and a long row is shared out in pieces. Across memory,
adjacent results are the lanes. The pieces and lanes also keep a long sum accurate.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    index,
    least,
    load,
    parts,
    position_in,
    quotient,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.functions import expanded
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.reductions import (
    Reduction,
    has_fixed_domains,
    reduction_of,
    sizes_of,
)
from tensorkiln_compiler.ir.tir_code import is_spatial, loads
from tensorkiln_compiler.operators import LogSoftmax, Normalize, Softmax
from tensorkiln_compiler.schedules.blocks import inline_producers, new_schedule, top_blocks
from tensorkiln_compiler.schedules.candidate import Settings
from tensorkiln_compiler.schedules.gpu import Unsuitable

_TYPES = ("float32", "int32", "int64")
_COMBINERS: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Mul: operator.mul,
    tirx.Max: tirx.Max,
    tirx.Min: tirx.Min,
}
_VECTORS, _LEAST_LENGTH, _LEAST_ROW = 4, 64, 5
# Fewer rows than this are each cut into that many shares, of whole pieces.
_SHARES, _PIECE = 16, 4096


def _is_along_memory(each: Reduction) -> bool:
    """Of the values that it reads, and not of the indices that pick them."""
    last, reads = each.reduced[-1].var, loads(each.term)
    picking = {inner for read in reads for place in read.indices for inner in loads(place)}
    ends = (read.indices[-1] for read in reads if read.indices and read not in picking)
    return any(last in extents.symbols(end) for end in ends)


class VectorReduction:
    source = "cpu.reduction"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        blocks, lanes = kernel.blocks, Machine.of(target).lanes
        found = [reduction_of(block) for block in blocks if not is_spatial(block)]
        if any(str(each.dtype) not in _TYPES for each in kernel.buffers):
            return []
        if (anchor := find_anchor(kernel)) and not _leaves_cores_idle(kernel, anchor, target):
            return []
        if not has_fixed_domains(kernel):
            return []

        def gains(each: Reduction) -> bool:
            along = _is_along_memory(each)
            (*_, length) = sizes_of(each.reduced if along else each.kept) or [1]
            is_odd = not extents.is_static(length) or length % lanes
            is_long = along and _is_shared_out(kernel, each)
            if kernel.size(length) < _LEAST_LENGTH:
                return along and len(each.reduced) == 1 and kernel.size(length) >= _LEAST_ROW
            return bool(is_odd or is_long or _reads_own_terms(kernel, each))

        return [{}] if all(found) and any(gains(each) for each in found if each) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        schedule = new_schedule(kernel.func)
        inline_producers(schedule)
        writer = _Writer(kernel, Machine.of(target))
        for block in map(schedule.get, top_blocks(schedule)):
            writer.write(block)
        return writer.code.finish(schedule.mod["main"])


def _leaves_cores_idle(kernel: FusedKernel, anchor: Anchor, target: Target) -> bool:
    """Of a norm or a softmax, whose own kernel gives each row to one core."""
    if not isinstance(anchor.operator, Normalize | Softmax | LogSoftmax):
        return False
    *outer, length = shape_of(anchor.result)
    rows = extents.product(outer)
    is_few = extents.is_static(rows) and 2 * rows <= min(Machine.of(target).cores, _SHARES - 1)
    return bool(is_few and kernel.size(length) >= _SHARES * _PIECE)


def _reads_own_terms(kernel: FusedKernel, each: Reduction) -> bool:
    """Whether it alone reads a tensor, once, that `generic` would first write out whole."""
    steps = extents.product(sizes_of([*each.kept, *each.reduced]))
    read = [x.source for block in kernel.blocks for x in loads(block.body)]
    return any(
        x.source not in kernel.buffers
        and sum(map(x.source.same_as, read)) == 1
        and extents.equal(extents.product(x.source.shape), steps)
        for x in loads(each.term)
    )


def _is_shared_out(kernel: FusedKernel, each: Reduction) -> bool:
    rows, length = (math.prod(map(kernel.size, sizes_of(x))) for x in (each.kept, each.reduced))
    return bool(rows < _SHARES and length >= _SHARES * _PIECE)


class _Writer:
    def __init__(self, kernel: FusedKernel, machine: Machine) -> None:
        self.kernel, self.machine, self.code = kernel, machine, Code()
        # In place of the kernel's own intermediate buffers.
        self.spaces: dict[Buffer, Buffer] = {}

    def write(self, block: s_tir.SBlock) -> None:
        buffer = block.body.buffer
        if str(buffer.dtype) not in _TYPES:
            raise Unsuitable(f"it keeps a tensor of {buffer.dtype}")
        if buffer not in self.kernel.buffers:
            self.spaces[buffer] = self.code.workspace(
                extents.product(buffer.shape), str(buffer.dtype)
            )
        steps = math.prod(map(self.kernel.size, sizes_of(block.iter_vars)))
        self.parallel = self.machine.is_worth_threads(self.kernel, 2 * steps)
        if is_spatial(block):
            return self._spatial(block)
        if (each := reduction_of(block)) is None:
            raise Unsuitable("inlining has changed a reduction's form")
        self.width = _VECTORS * self.machine.lanes
        if _is_along_memory(each) or not each.kept:
            if extents.is_static(length := sizes_of(each.reduced)[-1]):
                self.width = min(self.width, extents.power_below(max(length, 2)))
            return self._along(block, each)
        return self._across(block, each)

    def _at(self, value: Any, places: dict[tirx.Var, Value]) -> Value:
        def read(item: tvm.ir.TensorLoad) -> Value:
            if item.source not in self.spaces:
                return item
            return load(self.spaces[item.source], position_in(item.source, item.indices))

        placed = extents.substitute(value, {var: index(x) for var, x in places.items()})
        return tvm_ffi.structural_map(placed, (tvm.ir.TensorLoad, read))

    def _store(self, block: s_tir.SBlock, places: dict[tirx.Var, Value], value: Value) -> None:
        buffer, indices = block.body.buffer, [self._at(i, places) for i in block.body.indices]
        self.code.store(self.spaces.get(buffer, buffer), position_in(buffer, indices), value)

    def _places(self, axes: Sequence[tirx.IterVar], position: Value) -> dict[tirx.Var, Value]:
        found = self.code.unravel(position, sizes_of(axes))
        return {axis.var: place for axis, place in zip(axes, found, strict=True)}

    def _spatial(self, block: s_tir.SBlock) -> None:
        code, (*outer, last) = self.code, block.iter_vars
        length, rows = sizes_of([last])[0], extents.product(sizes_of(outer))
        pieces = 1 if self.kernel.size(length) <= _PIECE else parts(length, _PIECE)
        with code.loop(rows * pieces, parallel=self.parallel) as task:
            row, piece = code.unravel(task, [rows, pieces])
            places = self._places(outer, row)
            for column, _ in code.strips(
                self._length_of(piece, pieces, length), self.machine.lanes
            ):
                places[last.var] = piece * _PIECE + column
                self._store(block, places, expanded(self._at(block.body.value, places)))

    def _length_of(self, piece: Value, pieces: Extent, length: Extent) -> Extent:
        if extents.is_one(pieces):
            return length
        return self.code.keep(least(length - piece * _PIECE, _PIECE))

    def _started(self, each: Reduction) -> Buffer:
        partial = self.code.local(self.width, str(each.start.ty.dtype))
        with self.code.lanes(self.width) as lane:
            self.code.store(partial, lane, each.start)
        return partial

    def _add(self, each: Reduction, partial: Buffer, lane: Value, places: dict[Any, Any]) -> None:
        # Apart, so that the store to `partial` has the form by which lowering knows a reduction.
        self.code.store(self.terms, lane, expanded(self._at(each.term, places)))
        self.code.store(
            partial, lane, _COMBINERS[each.kind](load(partial, lane), load(self.terms, lane))
        )

    def _along(self, block: s_tir.SBlock, each: Reduction) -> None:
        code, (*outer, last), dtype = self.code, each.reduced, str(each.start.ty.dtype)
        rows, length = extents.product(sizes_of(each.kept)), sizes_of([last])[0]
        shares = _SHARES if _is_shared_out(self.kernel, each) else 1
        pieces = parts(length, _PIECE) if shares > 1 else 1
        lines = extents.product(sizes_of(outer))
        results = code.workspace(rows * shares, dtype) if shares > 1 else None
        with code.loop(rows * shares, parallel=self.parallel) as task:
            row, share = code.unravel(task, [rows, shares])
            kept, partial = self._places(each.kept, row), self._started(each)
            self.terms = code.local(self.width, dtype)
            first, end = (code.keep(quotient(lines * pieces * (share + n), shares)) for n in (0, 1))
            with code.loop(lines if results is None else end - first) as step:
                line, piece = code.unravel(first + step, [lines, pieces])
                places = kept | self._places(outer, line)
                for column, lane in code.strips(self._length_of(piece, pieces, length), self.width):
                    self._add(each, partial, lane, places | {last.var: piece * _PIECE + column})
            total = code.fold_lanes(partial, self.width, _COMBINERS[each.kind])
            if results is None:
                return self._store(block, kept, total)
            code.store(results, task, total)
        with code.loop(rows) as row:
            partial = code.local(shares, dtype)
            with code.lanes(shares) as lane:
                code.store(partial, lane, load(results, row * shares + lane))
            total = code.fold_lanes(partial, shares, _COMBINERS[each.kind])
            self._store(block, self._places(each.kept, row), total)

    def _across(self, block: s_tir.SBlock, each: Reduction) -> None:
        code, (*outer, last) = self.code, each.kept
        length, rows = sizes_of([last])[0], extents.product(sizes_of(outer))
        strips = parts(length, self.width)
        with code.loop(rows * strips, parallel=self.parallel) as task:
            row, strip = code.unravel(task, [rows, strips])
            kept, partial = self._places(outer, row), self._started(each)
            self.terms = code.local(self.width, str(each.start.ty.dtype))
            with code.loop(extents.product(sizes_of(each.reduced))) as step:
                places = kept | self._places(each.reduced, step)
                for lane in code.strip(index(strip), self.width, length):
                    self._add(each, partial, lane, places | {last.var: strip * self.width + lane})
            for lane in code.strip(index(strip), self.width, length):
                self._store(
                    block, kept | {last.var: strip * self.width + lane}, load(partial, lane)
                )
