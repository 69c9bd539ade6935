"""Attention that reads a cache where it lies, and only between the edges of each query's mask.

A task takes one query of all the heads that share a key head, so each row is read once for them.
With few queries the keys are split among tasks too, and a second loop merges the parts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    fma,
    index,
    least,
    load,
    load_wide,
    parts,
    quotient,
    shape_of,
    vector,
)
from tensorkiln_compiler.backends.cpu.epilogue import Elementwise, Epilogue
from tensorkiln_compiler.backends.cpu.functions import exp_of_negative
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.rows import dot_in_lanes, peak_and_total, totals
from tensorkiln_compiler.backends.cpu.tile import LINE_BYTES
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import CachedAttention
from tensorkiln_compiler.operators.cache import cache_operands
from tensorkiln_compiler.schedules.candidate import Settings

# So many values stay in the first-level cache while each head takes its turn.
_BLOCK_KEYS = 32
# The CPU's own prefetcher stops at each page.
_AHEAD_BYTES = 4096
# A part is each head's sum of values, and after it these two.
_PEAK, _TOTAL, _EXTRA = 0, 1, 2


class CpuCachedAttention:
    source = "cpu.cached_attention"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor, cores = find_anchor(kernel), Machine.of(target).cores
        if anchor is None or not isinstance(anchor.operator, CachedAttention):
            return []
        # Only one, as the tuner's made-up edges would say nothing of a real context.
        texts, shared, *_ = shape_of(cache_operands(anchor)[1])
        return [{"shares": cores // math.gcd(cores, texts * shared)}]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        writer = _Writer(kernel, anchor, Machine.of(target))
        writer.write(settings["shares"])
        return writer.epilogue.finish()


class _Writer:
    def __init__(self, kernel: FusedKernel, anchor: Anchor, machine: Machine) -> None:
        assert isinstance(anchor.operator, CachedAttention)
        self.code, self.machine, self.safe = Code(), machine, anchor.operator.safe
        self.epilogue = Epilogue(self.code, kernel, anchor)
        self.query, self.key, self.value, self.first, self.end = cache_operands(anchor)
        self.scores = anchor.roles["scores"].body.buffer
        self.steps = Elementwise(kernel, anchor.roles["dots"].body.buffer)
        self.texts, self.heads, self.queries, self.keys = shape_of(self.scores)
        _, self.shared, self.room, self.key_depth = shape_of(self.key)
        self.depth, self.group = shape_of(self.value)[3], self.heads // self.shared
        self.part_size = self.depth + _EXTRA

    def write(self, most_shares: int) -> None:
        code, group = self.code, self.group
        shares = code.keep(quotient(self.queries + (most_shares - 1), self.queries))
        # Each text's heads count on from those of the one before it.
        all_shared = self.texts * self.shared
        tasks = all_shared * self.queries * shares
        results = code.workspace(tasks * group * self.part_size)
        with code.loop(tasks, parallel=True) as task:
            shared, i, share = code.unravel(task, [all_shared, self.queries, shares])
            begin, count = self._keys_of(shared // self.shared * self.queries + i, share, shares)
            weights, start = (
                code.workspace(group * self._padded(count)),
                task * group * self.part_size,
            )
            self._dot(shared, i, begin, count, weights)
            with code.loop(group) as g:
                extra = start + g * self.part_size + self.depth
                found = self._weigh(
                    shared * group + g, i, begin, count, weights, g * self._padded(count)
                )
                code.store(results, extra + _PEAK, found[0])
                code.store(results, extra + _TOTAL, found[1])
            self._mix(shared, begin, count, weights, results, start)
        with code.loop(self.queries) as i, code.loop(all_shared) as shared, code.loop(group) as g:
            start = ((shared * self.queries + i) * shares * group + g) * self.part_size
            self._merge(shared * group + g, i, shares, results, code.keep(start))

    def _keys_of(self, row: Value, share: Value, shares: Value) -> tuple[Value, Value]:
        """The first of a task's keys, and their number."""
        code = self.code
        low = code.keep(tirx.max(load(self.first, row).astype("int64"), 0))
        high = code.keep(least(load(self.end, row).astype("int64"), self.keys))
        count = code.keep(tirx.Select(low < high, high - low, index(self.keys)))
        before = code.keep(quotient(count * share, shares))
        begin = code.keep(tirx.Select(low < high, low, index(0)) + before)
        return begin, code.keep(quotient(count * (share + 1), shares) - before)

    def _prefetch(self, cache: Buffer, start: Value, count: int) -> None:
        size = np.dtype(str(cache.dtype)).itemsize
        for line in range(0, count * size, LINE_BYTES):
            self.code.prefetch(cache, start + (line + _AHEAD_BYTES) // size)

    def _dot(self, shared: Value, i: Value, begin: Value, count: Value, dots: Buffer) -> None:
        code, depth, lanes = self.code, self.key_depth, self.machine.lanes
        query = code.local(self.group * depth)
        with code.loop(self.group) as g:
            start = ((shared * self.group + g) * self.queries + i) * depth
            for column, _ in code.strips(depth, lanes):
                code.store(query, g * depth + column, load_wide(self.query, start + column))
        with code.loop(parts(count, lanes)) as block:
            products = code.local(self.group * lanes * lanes)
            with code.loop(lanes) as step:
                j = least(block * lanes + step, count - 1)
                row = code.keep((shared * self.room + begin + j) * depth)
                self._prefetch(self.key, row, depth)
                with code.unrolled(self.group) as g:
                    sums = dot_in_lanes(code, query, g * depth, self.key, row, depth, lanes)
                    with code.lanes(lanes) as lane:
                        code.store(products, (g * lanes + step) * lanes + lane, load(sums, lane))
            with code.loop(self.group) as g:
                start = g * self._padded(count) + block * lanes
                code.store(
                    dots, vector(start, lanes), totals(code, products, g * lanes, lanes, lanes)
                )

    def _padded(self, count: Value) -> Value:
        """The room that each head's scores have."""
        return parts(count, self.machine.lanes) * self.machine.lanes

    def _weigh(
        self, head: Value, i: Value, begin: Value, count: Value, weights: Buffer, start: Value
    ) -> tuple[Value, Value]:
        def score(j: Value) -> Value:
            position = (head * self.queries + i) * self.keys + begin + j
            dot = load(weights, start + j)
            place = [head // self.heads, head % self.heads, i, begin + j]
            return self.steps.evaluate(self.scores, place, position, dot)

        return peak_and_total(self.code, weights, start, count, self.machine.lanes, score)

    def _mix(
        self, shared: Value, begin: Value, count: Value, weights: Buffer, sums: Buffer, start: Value
    ) -> None:
        code, lanes = self.code, self.machine.lanes
        held = self.machine.registers // 2 * lanes
        width = max(n for n in range(1, min(self.depth, held) + 1) if self.depth % n == 0)
        heads = max(n for n in range(1, held // width + 1) if self.group % n == 0)
        with code.loop(self.group) as g:
            for column, _ in code.strips(self.depth, lanes):
                code.store(sums, start + g * self.part_size + column, 0)
        with (
            code.loop(parts(count, _BLOCK_KEYS)) as block,
            code.loop(self.group // heads) as turn,
            code.loop(self.depth // width) as strip,
        ):
            tile = code.local(heads * width)
            corner = start + turn * heads * self.part_size + strip * width
            spans = [(first, min(lanes, width - first)) for first in range(0, width, lanes)]
            for first, size in spans:
                with code.unrolled(heads) as g, code.lanes(size) as lane:
                    stored = load(sums, corner + g * self.part_size + first + lane)
                    code.store(tile, g * width + first + lane, stored)
            with code.loop(least(count - block * _BLOCK_KEYS, _BLOCK_KEYS)) as step:
                j = block * _BLOCK_KEYS + step
                row = code.keep((shared * self.room + begin + j) * self.depth + strip * width)
                self._prefetch(self.value, row, width)
                with code.unrolled(heads) as g:
                    weight = code.keep(load(weights, (turn * heads + g) * self._padded(count) + j))
                    for first, size in spans:
                        with code.lanes(size) as lane:
                            value, at = load_wide(self.value, row + first + lane), g * width + first
                            code.store(tile, at + lane, fma(weight, value, load(tile, at + lane)))
            for first, size in spans:
                with code.unrolled(heads) as g, code.lanes(size) as lane:
                    total = load(tile, g * width + first + lane)
                    code.store(sums, corner + g * self.part_size + first + lane, total)

    def _merge(self, head: Value, i: Value, shares: Value, results: Buffer, start: Value) -> None:
        code, lanes, stride = self.code, self.machine.lanes, self.group * self.part_size
        peak, total = code.cell(-math.inf, "float32"), code.cell(0, "float32")
        mixed = code.local(self.depth)
        for column, _ in code.strips(self.depth, lanes):
            code.store(mixed, column, 0)
        with code.loop(shares) as share:
            own = load(results, start + share * stride + self.depth + _PEAK)
            code.store(peak, 0, tirx.max(load(peak, 0), own))
        with code.loop(shares) as share:
            part = start + share * stride
            own = load(results, part + self.depth + _PEAK)
            factor = code.keep(exp_of_negative(own - load(peak, 0)))
            weight = load(results, part + self.depth + _TOTAL)
            code.store(total, 0, fma(factor, weight, load(total, 0)))
            for column, _ in code.strips(self.depth, lanes):
                value = fma(factor, load(results, part + column), load(mixed, column))
                code.store(mixed, column, value)
        divisor = load(total, 0)
        if self.safe:
            with code.when(divisor.equal(0.0) if self.safe == "empty" else tirx.Not(divisor > 0.0)):
                code.store(total, 0, 1)
                for column, _ in code.strips(self.depth, lanes):
                    code.store(mixed, column, 0)
        row, first = head // self.heads * self.queries + i, head % self.heads * self.depth
        for column, _ in code.strips(self.depth, lanes):
            self.epilogue.store(row, first + column, load(mixed, column) / divisor)
