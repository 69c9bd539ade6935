"""Attention, a few queries at a time, so that their scores never leave the first-level cache.

A task copies one head's keys and values into panels, and then takes its share of the queries
through both products and the softmax between them. Very few queries read both where they lie.
"""

from __future__ import annotations

import math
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
    quotient,
    remainder,
    shape_of,
    unravel,
    vector,
)
from tensorkiln_compiler.backends.cpu.epilogue import Elementwise, Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.rows import dot_in_lanes, exponentiate, totals
from tensorkiln_compiler.backends.cpu.tile import Panel, Rows, Tile
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Attention
from tensorkiln_compiler.schedules.candidate import Settings

# A share of fewer queries would spend too much of its time copying keys and values.
_LEAST_SHARE = 24
# Keys are transposed in squares of this side, which every vector unit shuffles cheaply.
_BLOCK = 4
# Up to so many queries take less time, one by one, than the copies would.
_FEW_QUERIES = 4
# Their sums are on the stack.
_MOST_LOCAL = 4096


class FusedAttention:
    source = "cpu.attention"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor, machine = find_anchor(kernel), Machine.of(target)
        if anchor is None or not isinstance(anchor.operator, Attention):
            return []
        batch, queries, _ = map(kernel.size, anchor.result.shape)
        heads = max(1, batch * anchor.operator.heads)
        even = 1 if heads >= 8 * machine.cores else machine.cores // math.gcd(heads, machine.cores)
        shares = max(1, min(even, queries // _LEAST_SHARE))
        best = {"shares": shares, "vectors": 2}
        return [best, best | {"vectors": 4}, best | {"vectors": 1}, best | {"shares": 2 * shares}]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        writer = _AttentionWriter(kernel, anchor, Machine.of(target), settings["vectors"])
        writer.write(settings["shares"])
        return writer.epilogue.finish()


class _AttentionWriter:
    def __init__(self, kernel: FusedKernel, anchor: Anchor, machine: Machine, vectors: int) -> None:
        assert isinstance(anchor.operator, Attention)
        self.code, self.operator = Code(), anchor.operator
        self.epilogue = Epilogue(self.code, kernel, anchor)
        self.sources = [*anchor.operands("dots"), anchor.operands("mixed")[1]]
        self.scores = anchor.roles["scores"].body.buffer
        self.steps = Elementwise(kernel, anchor.roles["dots"].body.buffer)
        self.batch, self.heads, self.queries, self.keys = shape_of(self.scores)
        widths = [machine.panel_width(max(1, kernel.size(n))) for n in (self.keys, self.depth)]
        self.height = min(map(machine.most_rows, widths))
        self.key_tile, self.value_tile = (Tile(self.height, w, machine.lanes) for w in widths)
        self.key_panels = parts(self.keys, widths[0])
        self.stride = self.key_panels * widths[0]
        self.lanes, self.strip = machine.lanes, vectors * machine.lanes
        self.parallel = machine.is_worth_threads(kernel, kernel.flops / 2)

    @property
    def depth(self) -> int:
        return self.operator.depth

    def write(self, shares: int) -> None:
        few = _FEW_QUERIES if self.depth <= _MOST_LOCAL else 0
        with self.code.when(few > 0 and self.queries <= few):
            self._write_in_place()
        with self.code.when(self.queries > few):
            self._write_packed(shares)

    def _write_in_place(self) -> None:
        code, shape = self.code, [self.batch, self.heads, self.queries]
        with code.loop(extents.product(shape), parallel=self.parallel) as task:
            b, head, query = code.unravel(task, shape)
            weights = code.workspace(parts(self.keys, self.lanes) * self.lanes)
            scale = code.local(1)
            self._dot_in_place(b, head, query, weights)
            self._weigh(b, head, query, 1, weights, scale)
            mixed = code.local(self.depth)
            for column, _ in code.strips(self.depth, self.lanes):
                code.store(mixed, column, 0)
            with code.loop(self.keys) as key:
                start = code.keep(self._start(2, b, head, key))
                for column, _ in code.strips(self.depth, self.lanes):
                    value = load_wide(self.sources[2], start + column)
                    code.store(mixed, column, fma(load(weights, key), value, load(mixed, column)))
            for column, _ in code.strips(self.depth, self.lanes):
                value = load(mixed, column) * load(scale, 0)
                self.epilogue.store(b * self.queries + query, head * self.depth + column, value)

    def _dot_in_place(self, b: Value, head: Value, query: Value, dots: Buffer) -> None:
        code, lanes, own = self.code, self.lanes, self.code.local(self.depth)
        for column, _ in code.strips(self.depth, lanes):
            code.store(
                own, column, load_wide(self.sources[0], self._start(0, b, head, query) + column)
            )
        with code.loop(parts(self.keys, lanes)) as block:
            products = code.local(lanes * lanes)
            with code.loop(lanes) as step:
                start = code.keep(
                    self._start(1, b, head, least(block * lanes + step, self.keys - 1))
                )
                sums = dot_in_lanes(code, own, 0, self.sources[1], start, self.depth, lanes)
                with code.lanes(lanes) as lane:
                    code.store(products, step * lanes + lane, load(sums, lane))
            code.store(dots, vector(block * lanes, lanes), totals(code, products, 0, lanes, lanes))

    def _write_packed(self, shares: int) -> None:
        code, tiles = self.code, parts(self.queries, self.height)
        with code.loop(self.batch * self.heads * shares, parallel=self.parallel) as task:
            b, head, share = code.unravel(task, [self.batch, self.heads, shares])
            keys, values = self._pack_keys(b, head), self._pack_values(b, head)
            weights, scales = code.workspace(self.height * self.stride), code.local(self.height)
            begin = code.keep(quotient(share * tiles, shares))
            with code.loop(quotient((share + 1) * tiles, shares) - begin) as step:
                first = code.keep((begin + step) * self.height)
                self._dot(b, head, first, keys, weights)
                count = tirx.min(self.queries - first, self.height)
                self._weigh(b, head, first, count, weights, scales)
                self._mix(b, head, first, weights, values, scales)

    def _start(self, which: int, b: Value, head: Value, position: Value) -> Value:
        """Where a head's query, key or value at one position begins in its input."""
        _, *heads, length, columns = shape_of(self.sources[which])
        if heads:
            shared = quotient(head, self.heads // heads[0])
            return ((b * heads[0] + shared) * length + position) * columns
        first = self.operator.sources[which][1]
        return (b * length + position) * columns + first + head * self.depth

    def _pack_keys(self, b: Value, head: Value) -> Buffer:
        code, width = self.code, self.key_tile.width
        panels = code.workspace(self.stride * self.depth)
        with code.loop(self.stride // _BLOCK) as group:
            panel, column = unravel(group * _BLOCK, [self.key_panels, width])
            target = code.keep(panel * self.depth * width + column)
            # The padding repeats the last key, whose scores nothing reads.
            keys = (least(group * _BLOCK + i, self.keys - 1) for i in range(_BLOCK))
            starts = [code.keep(self._start(1, b, head, key)) for key in keys]

            def transpose(first: Value, count: int) -> None:
                block = code.local(_BLOCK * count)
                for i, start in enumerate(starts):
                    with code.lanes(count) as d:
                        value = load_wide(self.sources[1], start + first + d)
                        code.store(block, i * count + d, value)
                with code.unrolled(count) as d, code.lanes(_BLOCK) as i:
                    code.store(panels, target + (first + d) * width + i, load(block, i * count + d))

            whole, rest = divmod(self.depth, _BLOCK)
            with code.loop(whole) as step:
                transpose(step * _BLOCK, _BLOCK)
            if rest:
                transpose(whole * _BLOCK, rest)
        return panels

    def _pack_values(self, b: Value, head: Value) -> Buffer:
        code, width = self.code, self.value_tile.width
        count = parts(self.depth, width)
        panels = code.workspace(count * self.keys * width)
        with code.loop(self.keys) as key, code.loop(count) as panel:
            source = self._start(2, b, head, key) + panel * width
            target = (panel * self.keys + key) * width
            if remainder(self.depth, width):
                with code.lanes(width) as lane:
                    code.store(panels, target + lane, 0)
            for lane in code.strip(panel, width, self.depth):
                code.store(panels, target + lane, load_wide(self.sources[2], source + lane))
        return panels

    def _dot(self, b: Value, head: Value, first: Value, keys: Buffer, dots: Buffer) -> None:
        code, tile = self.code, self.key_tile
        rows = Rows(self.sources[0], self.queries, self.depth, lambda i: self._start(0, b, head, i))
        with code.loop(self.key_panels) as number:
            panel = Panel(keys, number * self.depth * tile.width)
            sums, _ = tile.multiply(code, rows, first, panel)
            with code.unrolled(self.height) as row, code.lanes(tile.width) as lane:
                target = row * self.stride + number * tile.width + lane
                code.store(dots, target, load(sums, row * tile.width + lane))

    def _weigh(
        self, b: Value, head: Value, first: Value, count: Value, weights: Buffer, scales: Buffer
    ) -> None:
        code = self.code
        with code.loop(count) as row:

            def score(key: Value) -> Value:
                position = ((b * self.heads + head) * self.queries + first + row) * self.keys + key
                dot = load(weights, row * self.stride + key)
                return self.steps.evaluate(self.scores, [b, head, first + row, key], position, dot)

            total = exponentiate(code, weights, row * self.stride, self.keys, self.strip, score)
            code.store(scales, row, 1.0 / total)
            if self.operator.safe:
                blank = total.equal(0.0) if self.operator.safe == "empty" else tirx.Not(total > 0.0)
                with code.when(blank):
                    code.store(scales, row, 0)
                    with code.loop(self.keys) as key:
                        code.store(weights, row * self.stride + key, 0)

    def _mix(
        self, b: Value, head: Value, first: Value, weights: Buffer, values: Buffer, scales: Buffer
    ) -> None:
        code, tile = self.code, self.value_tile
        rows = Rows(weights, self.queries, self.keys, lambda i: (i - first) * self.stride)
        with code.loop(extents.ceil_div(self.depth, tile.width)) as number:
            panel = Panel(values, number * self.keys * tile.width)
            sums, count = tile.multiply(code, rows, first, panel)
            with code.loop(count) as row:
                for lane in code.strip(number, tile.width, self.depth):
                    value = load(sums, row * tile.width + lane) * load(scales, row)
                    column = head * self.depth + number * tile.width + lane
                    self.epilogue.store(b * self.queries + first + row, column, value)
