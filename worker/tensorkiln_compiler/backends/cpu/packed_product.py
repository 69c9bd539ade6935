"""Products with packed weights. A task is one panel of columns, for one block of rows.

A few rows are multiplied as the codes are read, at three instructions a vector: a mask leaves a
code where it lies in its word, a conversion makes it a float, and a multiply-add takes it times an
input that was scaled down to match. Scales and zeros are applied once a block. More rows share a
copy of the panel in fp32, which the usual register tile then reads.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    fma,
    least,
    load,
    load_wide,
    parts,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.tile import LINE_BYTES, Panel, Rows, Tile
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators.packed import PANEL, PackedMatmul
from tensorkiln_compiler.schedules.candidate import Settings

_FEW_ROWS, _BLOCK_ROWS = 3, 256
# So many words ahead: the CPU's own prefetcher stops at each page.
_AHEAD = 1024


class PackedProduct:
    source = "cpu.packed_product"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        return [{}] if anchor and isinstance(anchor.operator, PackedMatmul) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        writer = _Writer(kernel, anchor, Machine.of(target))
        for is_chosen, write in (
            (writer.rows <= _FEW_ROWS, writer.write_few_rows),
            (writer.rows > _FEW_ROWS, writer.write_tiles),
        ):
            with writer.code.when(is_chosen):
                write()
        return writer.epilogue.finish()


class _Writer:
    def __init__(self, kernel: FusedKernel, anchor: Anchor, machine: Machine) -> None:
        assert isinstance(anchor.operator, PackedMatmul)
        self.code, self.machine = Code(), machine
        self.epilogue = Epilogue(self.code, kernel, anchor)
        self.left, self.words, *self.zeros, self.scales = anchor.operands()
        self.bits, self.block = anchor.operator.bits, anchor.operator.block
        *outer, self.columns = shape_of(anchor.result)
        self.rows, self.depth = extents.product(outer), shape_of(self.left)[-1]
        self.panels, self.blocks, _ = shape_of(self.scales)
        self.run = 32 // self.bits
        self.parallel = machine.is_worth_threads(kernel, kernel.flops)

    def _word_at(self, panel: Value, block: Value, step: Value) -> Value:
        return ((panel * self.blocks + block) * (self.block // self.run) + step) * PANEL

    def _zero_and_scale(self, panel: Value, block: Value, column: Value) -> tuple[Value, Value]:
        place = (panel * self.blocks + block) * PANEL + column
        middle = tirx.const(2 ** (self.bits - 1), "float32")
        zero = load_wide(self.zeros[0], place) if self.zeros else middle
        return zero, load_wide(self.scales, place)

    def _field(self, word: Value, number: int) -> tuple[Value, float]:
        """A code times some power of two, and that power. The last would be the sign's bit."""
        shift = number * self.bits
        if number == self.run - 1:
            return (word >> shift).astype("int32").astype("float32"), 1.0
        return (word & ((2**self.bits - 1) << shift)).astype("int32").astype("float32"), 2.0**shift

    def _staged_rows(self) -> tuple[Buffer, Buffer]:
        """The inputs over their codes' powers, padded with zeros; and each block's sum."""
        code, padded = self.code, self.blocks * self.block
        inputs, sums = code.workspace(_FEW_ROWS * padded), code.workspace(_FEW_ROWS * self.blocks)
        factors, partial = code.local(self.run), code.local(self.run)
        for number in range(self.run):
            code.store(factors, number, 1 / self._field(load(self.words, 0), number)[1])
        with code.loop(self.rows) as row:
            for k, _ in code.strips(self.depth, self.machine.lanes):
                code.store(inputs, row * padded + k, load_wide(self.left, row * self.depth + k))
            with code.loop(padded - self.depth) as k:
                code.store(inputs, row * padded + self.depth + k, 0)
            with code.loop(self.blocks) as block:
                code.fill(partial, self.run, 0)
                for k, lane in code.strips(self.block, self.run):
                    place = row * padded + block * self.block + k
                    code.store(partial, lane, load(partial, lane) + load(inputs, place))
                    code.store(inputs, place, load(inputs, place) * load(factors, lane))
                total = code.fold_lanes(partial, self.run, operator.add)
                code.store(sums, row * self.blocks + block, total)
        return inputs, sums

    def write_few_rows(self) -> None:
        code, lanes = self.code, self.machine.lanes
        inputs, sums = self._staged_rows()
        width = min(PANEL, 4 * lanes)
        with code.loop(self.panels, parallel=self.parallel) as panel, code.loop(self.rows) as row:
            totals = code.local(PANEL)
            code.fill(totals, PANEL, 0)
            with code.loop(self.blocks) as block, code.loop(PANEL // width) as strip:
                start = (row * self.blocks + block) * self.block
                products = self._sum_block(inputs, start, panel, block, strip * width, width)
                with code.unrolled(width // lanes) as vector, code.lanes(lanes) as lane:
                    own = vector * lanes + lane
                    column = strip * width + own
                    zero, scale = self._zero_and_scale(panel, block, column)
                    both = load(products, own) + load(products, width + own)
                    centred = fma(zero, -load(sums, row * self.blocks + block), both)
                    code.store(totals, column, fma(centred, scale, load(totals, column)))
            for lane in code.strip(panel, PANEL, self.columns):
                self.epilogue.store(row, panel * PANEL + lane, load(totals, lane))

    def _sum_block(
        self, inputs: Buffer, start: Value, panel: Value, block: Value, first: Value, width: int
    ) -> Buffer:
        """Inputs times codes, as `[2, width]`: even and odd rows apart, for more sums in flight."""
        code, lanes = self.code, self.machine.lanes
        products = code.local(2 * width)
        with code.unrolled(2 * width // lanes) as vector, code.lanes(lanes) as lane:
            code.store(products, vector * lanes + lane, 0)
        with code.loop(self.block // self.run) as step:
            source = code.keep(self._word_at(panel, block, step) + first)
            for line in range(0, width, LINE_BYTES // 4):
                code.prefetch(self.words, source + line + _AHEAD)
            for number in range(self.run):
                factor = load(inputs, start + step * self.run + number)
                with code.unrolled(width // lanes) as vector, code.lanes(lanes) as lane:
                    own = vector * lanes + lane
                    field, _ = self._field(load(self.words, source + own), number)
                    place = number % 2 * width + own
                    code.store(products, place, fma(factor, field, load(products, place)))
        return products

    def write_tiles(self) -> None:
        code, width = self.code, self.machine.panel_width(PANEL)
        tile = Tile(self.machine.most_rows(width), width, self.machine.lanes)
        rows = Rows(self.left, self.rows, self.depth, lambda row: row * self.depth)
        strips, share = parts(self.columns, width), _BLOCK_ROWS // tile.height + 1
        tiles = parts(self.rows, tile.height)
        blocks = parts(tiles, share)
        with code.loop(blocks * strips, parallel=self.parallel) as task:
            block, strip = code.unravel(task, [blocks, strips])
            weights = self._widened(strip, width)
            with code.loop(least(tiles - block * share, share)) as step:
                first = code.keep((block * share + step) * tile.height)
                sums, height = tile.multiply(code, rows, first, Panel(weights, 0))
                with code.loop(height) as row:
                    for lane in code.strip(strip, width, self.columns):
                        value = load(sums, row * width + lane)
                        self.epilogue.store(first + row, strip * width + lane, value)

    def _widened(self, strip: Value, width: int) -> Buffer:
        """A strip of columns as `[depth, width]`."""
        code, lanes = self.code, self.machine.lanes
        weights = code.workspace(self.blocks * self.block * width)
        panel, part = code.unravel(strip, [self.panels, PANEL // width])
        with code.loop(self.blocks) as block, code.loop(width // lanes) as vector:
            first, shared = part * width + vector * lanes, code.local(2 * lanes)
            with code.lanes(lanes) as lane:
                zero, scale = self._zero_and_scale(panel, block, first + lane)
                code.store(shared, lane, zero)
                code.store(shared, lanes + lane, scale)
            with code.loop(self.block // self.run) as step:
                source = code.keep(self._word_at(panel, block, step) + first)
                target = (block * self.block + step * self.run) * width + vector * lanes
                for number in range(self.run):
                    with code.lanes(lanes) as lane:
                        field, power = self._field(load(self.words, source + lane), number)
                        centred = fma(field, 1 / power, -load(shared, lane))
                        weight = centred * load(shared, lanes + lane)
                        code.store(weights, target + number * width + lane, weight)
        return weights
