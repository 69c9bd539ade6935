"""Pooling of images with one channel, where the lanes are adjacent pixels.

The window's rows are first combined into one line, which has the border on either side. A task
writes all its lines before it reads one, as a load across two recent stores would wait for both.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    index,
    least,
    load,
    load_wide,
    parts,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Pool
from tensorkiln_compiler.schedules.candidate import Settings

_MOST_LINES_A_TASK, _PIXELS_A_TASK = 32, 4096
_MOST_UNROLLED_TAPS = 8


class Planes:
    source = "cpu.planes"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        is_pool = anchor is not None and isinstance(anchor.operator, Pool)
        return [{}] if anchor and is_pool and extents.is_one(shape_of(anchor.result)[3]) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        return _Writer(kernel, anchor, Machine.of(target)).write()


class _Writer:
    def __init__(self, kernel: FusedKernel, anchor: Anchor, machine: Machine) -> None:
        assert isinstance(anchor.operator, Pool)
        self.kernel, self.machine, self.pool, self.code = kernel, machine, anchor.operator, Code()
        (self.image,), self.epilogue = anchor.operands(), Epilogue(self.code, kernel, anchor)
        self.combine = tirx.Max if self.pool.maximum else operator.add
        self.nothing = -math.inf if self.pool.maximum else 0.0

    def write(self) -> tirx.PrimFunc:
        code, (batch, rows, columns, _) = self.code, self.epilogue.shape
        limit = parts(_PIXELS_A_TASK, self.pool.strides[1])
        most, pieces = least(columns, limit), parts(columns, limit)
        pitch = self._span(most)
        each = min(_MOST_LINES_A_TASK, parts(_PIXELS_A_TASK, max(1, self.kernel.size(pitch))))
        tasks = [parts(batch * rows, each), pieces]
        parallel = self.machine.is_worth_threads(self.kernel, self.kernel.flops)
        with code.loop(extents.product(tasks), parallel=parallel) as task:
            lines, sums = code.workspace(each * pitch), code.workspace(most)
            group, piece = code.unravel(task, tasks)
            count, first = code.keep(least(each, batch * rows - group * each)), piece * most
            wide = columns if extents.is_one(pieces) else code.keep(least(most, columns - first))
            with code.loop(count) as step:
                self._combine_rows(group * each + step, first, wide, lines, step * pitch)
            with code.loop(count) as step:
                self._combine_columns(lines, step * pitch, wide, sums)
                for x, _ in code.strips(wide, self.machine.lanes):
                    position = (group * each + step) * columns + first + x
                    self.epilogue.store(position, 0, load(sums, x))
        return self.epilogue.finish()

    def _span(self, columns: Value) -> Value:
        return (columns - 1) * self.pool.strides[1] + self.pool.reach(1)

    def _combine_rows(self, line: Value, first: Value, wide: Value, out: Buffer, at: Value) -> None:
        """For `wide` results from the column `first` on."""
        code, pool, lanes = self.code, self.pool, self.machine.lanes
        (_, height, width, _), span = shape_of(self.image), self._span(wide)
        n, y = code.unravel(line, self.epilogue.shape[:2])
        origin = first * pool.strides[1] - pool.padding[1]
        begin = code.keep(least(_not_negative(-origin), span))
        inside = code.keep(_not_negative(least(span, width - origin) - begin))
        for start, length in ((0, begin), (begin, inside), (begin + inside, span - begin - inside)):
            for x, _ in code.strips(length, lanes):
                code.store(out, at + start + x, self.nothing)
        with code.loop(pool.window[0]) as ky:
            row = index(pool.position(y, 0, ky, 0)[0] - pool.padding[0])
            with code.when(tirx.all(row >= 0, row < height)):
                for x, _ in code.strips(inside, lanes):
                    pixel = load_wide(self.image, (n * height + row) * width + origin + begin + x)
                    code.store(out, at + begin + x, self.combine(load(out, at + begin + x), pixel))

    def _combine_columns(self, lines: Buffer, at: Value, wide: Value, sums: Buffer) -> None:
        code, pool, lanes = self.code, self.pool, self.machine.lanes
        taps, is_strided = pool.window[1], pool.strides[1] > 1

        def tap(x: Value, kx: Value) -> Value:
            return load(lines, at + pool.position(0, x, 0, kx)[1])

        def each_column() -> Iterator[Value]:
            if is_strided:  # LLVM picks those from whole vectors, where lanes would gather them.
                with code.loop(wide) as x:
                    yield x
            else:
                yield from (x for x, _ in code.strips(wide, lanes))

        if taps <= _MOST_UNROLLED_TAPS:
            for x in each_column():
                code.store(
                    sums, x, functools.reduce(self.combine, (tap(x, k) for k in range(taps)))
                )
        elif is_strided and taps >= lanes and pool.dilation[1] == 1:
            with code.loop(wide) as x:
                code.fill(partial := code.local(lanes), lanes, self.nothing)
                for kx, lane in code.strips(taps, lanes):
                    code.store(partial, lane, self.combine(load(partial, lane), tap(x, kx)))
                code.store(sums, x, code.fold_lanes(partial, lanes, self.combine))
        else:
            for x in each_column():
                code.store(sums, x, self.nothing)
            with code.loop(taps) as kx:
                for x in each_column():
                    code.store(sums, x, self.combine(load(sums, x), tap(x, kx)))


def _not_negative(value: Value) -> Value:
    return extents.plain(tirx.max(index(value), index(0)))
