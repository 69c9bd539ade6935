"""Pooling of images with one channel, where the lanes are adjacent pixels.

The window's rows are first combined into one line, which has the border on either side.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Code,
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
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Pool
from tensorkiln_compiler.schedules.candidate import Settings

_LINES_A_TASK = 32


class Planes:
    source = "cpu.planes"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        is_pool = anchor is not None and isinstance(anchor.operator, Pool)
        return [{}] if anchor and is_pool and extents.is_one(shape_of(anchor.result)[3]) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, machine, code = find_anchor(kernel), Machine.of(target), Code()
        assert anchor is not None and isinstance(anchor.operator, Pool)
        pool, (image,), epilogue = (
            anchor.operator,
            anchor.operands(),
            Epilogue(code, kernel, anchor),
        )
        (_, height, width, _), (batch, rows, columns, _) = shape_of(image), epilogue.shape
        combine, start = (tirx.Max, -math.inf) if pool.maximum else (operator.add, 0.0)
        top, left, _, right = pool.padding
        lines, parallel = batch * rows, machine.is_worth_threads(kernel, kernel.flops)
        with code.loop(parts(lines, _LINES_A_TASK), parallel=parallel) as task:
            line, sums = code.workspace(width + (left + right)), code.workspace(columns)
            with code.loop(least(_LINES_A_TASK, lines - task * _LINES_A_TASK)) as step:
                number = task * _LINES_A_TASK + step
                n, y = code.unravel(number, [batch, rows])
                for x, _ in code.strips(width + (left + right), machine.lanes):
                    code.store(line, x, start)
                with code.loop(pool.window[0]) as ky:
                    row = index(pool.position(y, 0, ky, 0)[0] - top)
                    with code.when(tirx.all(row >= 0, row < height)):
                        for x, _ in code.strips(width, machine.lanes):
                            pixel = load_wide(image, (n * height + row) * width + x)
                            code.store(line, left + x, combine(load(line, left + x), pixel))
                for x, _ in code.strips(columns, machine.lanes):
                    code.store(sums, x, start)
                with code.loop(pool.window[1]) as kx, code.loop(columns) as x:
                    tap = load(line, pool.position(0, x, 0, kx)[1])
                    code.store(sums, x, combine(load(sums, x), tap))
                with code.loop(columns) as x:
                    epilogue.store(number * columns + x, 0, load(sums, x))
        return epilogue.finish()
