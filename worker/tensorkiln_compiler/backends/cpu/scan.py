"""Running sums, a vector at a time: a few shifted additions in a register, and the sum so far.

A long row is cut into pieces, whose totals are found first. Threads then share it, and its
rounding does not add up from end to end.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    least,
    load,
    parts,
    quotient,
    remainder,
    shape_of,
    shuffle,
    vector,
)
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.serial import Scan
from tensorkiln_compiler.schedules.candidate import Settings

_TYPES = ("float32", "float64", "int32", "int64")
_PIECE, _LEAST_LANES = 4096, 4


class CpuScan:
    source = "cpu.scan"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        is_sum = kernel.written_operator == Scan("sum")
        return [{}] if is_sum and str(kernel.buffers[0].dtype) in _TYPES else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        writer = _Writer(kernel, Machine.of(target))
        writer.write()
        return writer.code.finish(kernel.func)


class _Writer:
    def __init__(self, kernel: FusedKernel, machine: Machine) -> None:
        self.code, (self.source, self.result) = Code(), kernel.buffers
        self.rows, self.length = shape_of(self.source)
        self.dtype, self.pieces = str(self.source.dtype), parts(self.length, _PIECE)
        self.lanes = machine.lanes * 4 // np.dtype(self.dtype).itemsize
        self.parallel = machine.is_worth_threads(kernel, 4 * kernel.size(self.rows * self.length))
        # Unlike zero, it leaves a negative zero as it is.
        self.nothing = tirx.const(-0.0 if "float" in self.dtype else 0, self.dtype)

    def write(self) -> None:
        code, is_whole = self.code, extents.is_one(self.pieces)
        before = None if is_whole else self._sums_before()
        with code.loop(self.rows * self.pieces, parallel=self.parallel) as task:
            row, piece = code.unravel(task, [self.rows, self.pieces])
            count = self.length if is_whole else least(self.length - piece * _PIECE, _PIECE)
            total = code.cell(self.nothing if before is None else load(before, task), self.dtype)
            self._scan(row * self.length + piece * _PIECE, code.keep(count), total, self.lanes)

    def _sums_before(self) -> Buffer:
        """For each piece, that of the earlier ones in its row."""
        code, pieces, width = self.code, self.pieces, 4 * self.lanes
        sums = code.workspace(self.rows * pieces, self.dtype)
        with code.loop(self.rows * pieces, parallel=self.parallel) as task:
            row, piece = code.unravel(task, [self.rows, pieces])
            code.fill(partial := code.local(width, self.dtype), width, self.nothing)
            with code.when(tirx.LT(*map(extents.as_expression, (0, piece)))):
                for column, lane in code.strips(_PIECE, width):
                    term = load(self.source, row * self.length + (piece - 1) * _PIECE + column)
                    code.store(partial, lane, load(partial, lane) + term)
            code.store(sums, task, code.fold_lanes(partial, width, operator.add))
        with code.loop(self.rows) as row, code.loop(pieces - 1) as piece:
            here = row * pieces + piece + 1
            code.store(sums, here, load(sums, here - 1) + load(sums, here))
        return sums

    def _scan(self, start: Value, count: Extent, total: Buffer, lanes: int) -> None:
        """What fills no vector is left to narrower ones."""
        code = self.code
        if extents.equal(count, 0):
            return
        if lanes < _LEAST_LANES:
            with code.unrolled(count) if isinstance(count, int) else code.loop(count) as step:
                code.store(total, 0, load(total, 0) + load(self.source, start + step))
                code.store(self.result, start + step, load(total, 0))
            return
        whole, held, everything = (
            quotient(count, lanes),
            code.local(lanes, self.dtype),
            vector(0, lanes),
        )
        with code.loop(whole) as strip:
            place = vector(start + strip * lanes, lanes)
            code.store(held, everything, load(self.source, place))
            for distance in (1 << power for power in range(lanes.bit_length() - 1)):
                both = tirx.Broadcast(self.nothing, lanes), load(held, everything)
                earlier = shuffle(both, range(lanes - distance, 2 * lanes - distance))
                code.store(held, everything, earlier + both[1])
            code.store(self.result, place, load(total, 0) + load(held, everything))
            code.store(total, 0, load(total, 0) + load(held, lanes - 1))
        self._scan(start + whole * lanes, remainder(count, lanes), total, lanes // 2)
