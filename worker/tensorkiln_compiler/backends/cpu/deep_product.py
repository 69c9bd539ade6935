"""Products of two computed matrices with few results and a very long sum, such as a Gram matrix.

No cache would hold a whole panel. So a task takes a share of the depth, a chunk at a time, into
sums of its own, and a second loop adds up the tasks' sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import Buffer, Code, Value, least, load, parts, quotient
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.product import pack_row, product_sizes
from tensorkiln_compiler.backends.cpu.tile import Panel, Rows, Tile, tile_heights
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Matmul
from tensorkiln_compiler.schedules.candidate import Settings

_LEAST_DEPTH, _MOST_RESULTS = 4096, 1 << 14
# The elements of a chunk of one panel.
_CHUNKS = (1 << 14, 1 << 12)


class DeepProduct:
    source = "cpu.deep_product"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        if anchor is None or type(anchor.operator) is not Matmul:
            return []
        if any(str(operand.dtype) != "float32" for operand in anchor.operands()):
            return []
        sizes = product_sizes(anchor, kernel, Machine.of(target))
        is_few = extents.is_static(sizes.rows, sizes.columns) and (
            sizes.rows * sizes.columns <= _MOST_RESULTS
        )
        is_deep = kernel.size(sizes.depth) >= _LEAST_DEPTH
        return [{"chunk": n // sizes.width} for n in _CHUNKS] if is_few and is_deep else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, machine, code = find_anchor(kernel), Machine.of(target), Code()
        assert anchor is not None
        epilogue, sizes = Epilogue(code, kernel, anchor), product_sizes(anchor, kernel, machine)
        tile = Tile(tile_heights(machine, sizes.width, sizes.rows)[0], sizes.width, machine.lanes)
        shares = machine.cores // math.gcd(machine.cores, sizes.typical(kernel).batches)
        pitch, chunk = sizes.panels * sizes.width, settings["chunk"]
        each, chunks = sizes.rows * pitch, parts(sizes.depth, chunk)
        sums = code.workspace(sizes.batches * shares * each)
        with code.loop(sizes.batches * shares, parallel=True) as task:
            batch, share = code.unravel(task, [sizes.batches, shares])
            panel = code.workspace(chunk * sizes.width)
            begin = code.keep(quotient(share * chunks, shares))
            for place, _ in code.strips(each, machine.lanes):
                code.store(sums, task * each + place, 0)
            with code.loop(quotient((share + 1) * chunks, shares) - begin) as step:
                first = code.keep((begin + step) * chunk)
                depth = code.keep(least(sizes.depth - first, chunk))
                left, right = anchor.operands()
                rows = Rows(
                    left,
                    sizes.rows,
                    depth,
                    lambda i: (batch * sizes.rows + i) * sizes.depth + first,
                )
                with code.loop(sizes.panels) as number:
                    with code.loop(depth) as k:
                        source = (batch * sizes.depth + first + k) * sizes.columns
                        source += number * sizes.width
                        pack_row(code, sizes, number, right, source, panel, k * sizes.width)
                    _add(code, tile, rows, panel, sums, task * each + number * sizes.width, pitch)
        with code.loop(sizes.batches) as batch, code.loop(sizes.rows) as row:
            for column, _ in code.strips(sizes.columns, machine.lanes):
                places = ((batch * shares + n) * each + row * pitch + column for n in range(shares))
                first, *others = (load(sums, place) for place in places)
                epilogue.store(batch * sizes.rows + row, column, sum(others, first))
        return epilogue.finish()


def _add(
    code: Code, tile: Tile, rows: Rows, panel: Buffer, sums: Buffer, corner: Value, pitch: Value
) -> None:
    with code.loop(parts(rows.count, tile.height)) as number:
        found, count = tile.multiply(code, rows, number * tile.height, Panel(panel, 0))
        with code.loop(count) as row, code.lanes(tile.width) as lane:
            place = corner + (number * tile.height + row) * pitch + lane
            code.store(sums, place, load(sums, place) + load(found, row * tile.width + lane))
