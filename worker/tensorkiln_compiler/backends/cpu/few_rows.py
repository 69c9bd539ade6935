"""A few rows times a matrix that is not a constant, which is swept once as it lies in memory.

Copying it into panels would take several times as long as the product.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Code,
    Value,
    fma,
    least,
    load,
    load_wide,
    parts,
    quotient,
    remainder,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.product import product_sizes
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Matmul
from tensorkiln_compiler.schedules.candidate import Settings

_MOST_ROWS = 3
_LEAST_VECTORS, _MOST_COLUMNS = 8, 4096
# Rows of the matrix that are read side by side, which keeps more loads from memory in flight.
_STREAMS = 4


class FewRows:
    source = "cpu.few_rows"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor, machine = find_anchor(kernel), Machine.of(target)
        if anchor is None or type(anchor.operator) is not Matmul:
            return []
        sizes = product_sizes(anchor, kernel, machine)
        typical, shortest = sizes.typical(kernel), _LEAST_VECTORS * machine.lanes
        if not extents.is_static(sizes.rows) or sizes.rows > _MOST_ROWS:
            return []
        if typical.columns < shortest:
            return []
        share = parts(typical.columns, parts(machine.cores, typical.batches))
        return [{"columns": min(_MOST_COLUMNS, parts(share, shortest) * shortest)}]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, machine, code = find_anchor(kernel), Machine.of(target), Code()
        assert anchor is not None
        epilogue, sizes = Epilogue(code, kernel, anchor), product_sizes(anchor, kernel, machine)
        (left, right), span = anchor.operands(), settings["columns"]
        shares = parts(sizes.columns, span)
        parallel = machine.is_worth_threads(kernel, kernel.flops)
        with code.loop(sizes.batches * shares, parallel=parallel) as task:
            batch, share = code.unravel(task, [sizes.batches, shares])
            count = code.keep(least(sizes.columns - share * span, span))
            sums = code.workspace(sizes.rows * span)
            with code.loop(sizes.rows * span) as position:
                code.store(sums, position, 0)

            def add(first: Value, steps: int) -> None:
                with code.loop(sizes.rows) as row:
                    source = (batch * sizes.rows + row) * sizes.depth + first
                    factors = [code.keep(load_wide(left, source + k)) for k in range(steps)]
                    start = (batch * sizes.depth + first) * sizes.columns + share * span
                    for column, _ in code.strips(count, machine.lanes):
                        total = load(sums, row * span + column)
                        for k, factor in enumerate(factors):
                            value = load_wide(right, start + k * sizes.columns + column)
                            total = fma(factor, value, total)
                        code.store(sums, row * span + column, total)

            with code.loop(quotient(sizes.depth, _STREAMS)) as band:
                add(band * _STREAMS, _STREAMS)
            with code.loop(remainder(sizes.depth, _STREAMS)) as rest:
                add(sizes.depth - 1 - rest, 1)
            with code.loop(sizes.rows) as row:
                for column, _ in code.strips(count, machine.lanes):
                    value = load(sums, row * span + column)
                    epilogue.store(batch * sizes.rows + row, share * span + column, value)
        return epilogue.finish()
