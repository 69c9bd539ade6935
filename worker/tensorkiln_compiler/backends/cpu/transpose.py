"""Elementwise kernels that read a tensor across its rows, as a change of an image's layout does.

A square of that tensor is loaded a row at a time and turned in registers. So both it and the output
are walked in whole vectors. The last square of an axis overlaps the one before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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
    shuffle,
    vector,
)
from tensorkiln_compiler.backends.cpu.functions import expanded
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.tir_code import branches, is_spatial, loads
from tensorkiln_compiler.schedules.blocks import (
    inline_producers,
    new_schedule,
    top_blocks,
    with_plain_indices,
)
from tensorkiln_compiler.schedules.candidate import Settings

_TYPES = ("float32", "int32")
_LEAST_SIDE = 4
# A task's squares, so that it takes several adjacent cache lines of both tensors.
_DOWN, _ACROSS, _TASKS_A_CORE = 4, 16, 8


class _Turned(NamedTuple):
    block: s_tir.SBlock
    value: tirx.Expr
    read: tvm.ir.TensorLoad
    across: tirx.IterVar
    """The output's axis along which `read` lies in memory."""
    side: int


def _turned(kernel: FusedKernel, block: s_tir.SBlock, lanes: int) -> _Turned | None:
    (*others, last), value = block.iter_vars, with_plain_indices(block)
    for read in loads(value):
        strided = [var for place in read.indices[:-1] for var in extents.symbols(place)]
        across = next((x for x in others if strided and x.var.same_as(read.indices[-1])), None)
        if across is not None and last.var in set(strided) and across.var not in set(strided):
            room = min(lanes, *(kernel.size(axis.dom.extent) for axis in (across, last)))
            if room >= _LEAST_SIDE:
                return _Turned(block, value, read, across, extents.power_below(room))
    return None


def _find(kernel: FusedKernel, lanes: int) -> _Turned | None:
    if not all(map(is_spatial, kernel.blocks)):
        return None
    if any(str(buffer.dtype) not in _TYPES for buffer in kernel.buffers):
        return None
    if not any(_turned(kernel, block, lanes) for block in kernel.blocks):
        return None
    schedule = new_schedule(kernel.func)
    inline_producers(schedule)
    block, *rest = map(schedule.get, top_blocks(schedule))
    # A square is loaded whole, so no branch may guard the load.
    return None if rest or branches(block.body.value) else _turned(kernel, block, lanes)


class Transpose:
    source = "cpu.transpose"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        return [{}] if _find(kernel, Machine.of(target).lanes) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        machine, code = Machine.of(target), Code()
        turned = _find(kernel, machine.lanes)
        assert turned is not None
        block, _, _, across, side = turned
        last = block.iter_vars[-1]
        outer = [axis for axis in block.iter_vars[:-1] if not axis.same_as(across)]
        *sizes, rows, columns = (extents.plain(x.dom.extent) for x in (*outer, across, last))
        squares = kernel.size(extents.product([*sizes, rows, columns])) // side**2
        height = side * (_DOWN if squares >= _DOWN * _ACROSS * _TASKS_A_CORE * machine.cores else 1)
        width = side * _ACROSS
        sizes += [parts(columns, width), parts(rows, height)]
        parallel = machine.is_worth_threads(kernel, 4 * kernel.flops)
        with code.loop(extents.product(sizes), parallel=parallel) as task:
            *found, x, y = code.unravel(task, sizes)
            places = {axis.var: place for axis, place in zip(outer, found, strict=True)}
            high, wide = least(height, rows - y * height), least(width, columns - x * width)
            fits = extents.is_static(rows, columns) or tirx.all(
                index(rows) >= side, index(columns) >= side
            )
            with (
                code.when(fits),
                code.loop(parts(wide, side)) as j,
                code.loop(parts(high, side)) as i,
            ):
                top = code.keep(least(y * height + i * side, rows - side))
                left = code.keep(least(x * width + j * side, columns - side))
                _write_square(code, turned, places, top, left)
            if fits is not True:
                with code.otherwise(), code.loop(high) as row, code.loop(wide) as column:
                    at = places | {across.var: y * height + row, last.var: x * width + column}
                    _store(code, block, block.body.value, at)
        return code.finish(kernel.func)


def _write_square(
    code: Code, turned: _Turned, places: dict[tirx.Var, Value], top: Value, left: Value
) -> None:
    block, formula, read, across, side = turned
    last, dtype = block.iter_vars[-1].var, str(read.source.dtype)
    square = code.local(side * side, dtype)
    with code.unrolled(side) as row:
        corner = places | {across.var: top, last: left + row}
        start = _at(position_in(read.source, read.indices), corner)
        code.store(square, vector(row * side, side), load(read.source, vector(start, side)))
    for _ in range(side.bit_length() - 1):
        square = _interleaved(code, square, side)
    with code.loop(side) as row, code.lanes(side) as lane:

        def from_square(item: tvm.ir.TensorLoad) -> Value:
            is_read = tvm_ffi.structural_equal(item, read)
            return load(square, row * side + lane) if is_read else item

        value = tvm_ffi.structural_map(formula, (tvm.ir.TensorLoad, from_square))
        _store(code, block, value, places | {across.var: top + row, last: left + lane})


def _interleaved(code: Code, square: Buffer, side: int) -> Buffer:
    """Zips each row of the upper half with one of the lower. log2(side) rounds are a transpose."""
    result, half = code.local(side * side, str(square.dtype)), side // 2
    with code.unrolled(half) as row:
        pair = [load(square, vector((row + shift) * side, side)) for shift in (0, half)]
        for part in (0, 1):
            picks = [part * half + lane // 2 + lane % 2 * side for lane in range(side)]
            code.store(result, vector((2 * row + part) * side, side), shuffle(pair, picks))
    return result


def _store(code: Code, block: s_tir.SBlock, value: Value, places: dict[tirx.Var, Value]) -> None:
    position = position_in(block.body.buffer, block.body.indices)
    code.store(block.body.buffer, _at(position, places), expanded(_at(value, places)))


def _at(value: Value, places: dict[tirx.Var, Value]) -> Value:
    return extents.substitute(value, {var: index(place) for var, place in places.items()})
