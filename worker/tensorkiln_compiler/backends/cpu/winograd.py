"""Winograd's convolution in three steps: transform patches, multiply, transform squares back.

The squares go through the steps a chunk at a time. With few weights, each thread takes chunks of
its own, which stay in its cache. With many, a chunk is large, so that they are read few times, and
the threads share each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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
    shape_of,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.product import Sizes, multiply
from tensorkiln_compiler.backends.cpu.tile import LINE_BYTES, Rows, Tile, tile_heights
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import WinogradConv
from tensorkiln_compiler.schedules.candidate import Settings

_FEW_WEIGHTS = 1 << 18
_OWN_TILES, _SHARED_TILES = 2, 16


class Winograd:
    source = "cpu.winograd"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor, machine = find_anchor(kernel), Machine.of(target)
        if anchor is None or not isinstance(anchor.operator, WinogradConv):
            return []
        weights = shape_of(anchor.operands("products")[1])
        squares = kernel.size(extents.product(_grid(anchor)))
        height = tile_heights(machine, weights[-1], squares)[0]
        is_many = squares >= 4 * machine.cores * _OWN_TILES * height
        own = is_many and extents.product(weights) <= _FEW_WEIGHTS
        choices = [(_OWN_TILES, False) if own else (_SHARED_TILES, True)]
        choices += [(1, False), (_OWN_TILES, False), (5, False), (6, True), (_SHARED_TILES, True)]
        return [
            {"height": height, "tiles": tiles, "shared": shared}
            for tiles, shared in dict.fromkeys(choices)
        ]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor = find_anchor(kernel)
        assert anchor is not None
        return _WinogradWriter(kernel, anchor, Machine.of(target)).write(settings)


def _grid(anchor: Anchor) -> list[Any]:
    """The squares along the batch, the height and the width."""
    return shape_of(anchor.roles["products"].body.buffer)[:3]


class _WinogradWriter:
    def __init__(self, kernel: FusedKernel, anchor: Anchor, machine: Machine) -> None:
        assert isinstance(anchor.operator, WinogradConv)
        self.code, self.conv, self.lanes = Code(), anchor.operator, machine.lanes
        self.epilogue, self.grid = Epilogue(self.code, kernel, anchor), _grid(anchor)
        self.image, self.weights = anchor.operands("first")[0], anchor.operands("products")[1]
        self.points, _, self.channels, self.width = shape_of(self.weights)
        self.parallel = machine.is_worth_threads(kernel, kernel.flops / 2)

    def write(self, settings: Settings) -> tirx.PrimFunc:
        code, squares = self.code, extents.product(self.grid)
        size = settings["height"] * settings["tiles"]
        size = min(size, squares) if extents.is_static(squares) else size
        chunks, shared = parts(squares, size), self.parallel and settings["shared"]
        with code.loop(chunks, parallel=self.parallel and not shared) as chunk:
            first = chunk * size
            count = code.keep(least(squares - first, size))
            spread, products = (
                code.workspace(size * self._stride(n)) for n in (self.channels, self.conv.filters)
            )
            with code.loop(count, parallel=shared) as square:
                self._spread(first + square, spread, square * self._stride(self.channels))
            self._multiply(settings, count, shared, spread, products)
            with code.loop(count, parallel=shared) as square:
                self._gather(first + square, products, square * self._stride(self.conv.filters))
        return self.epilogue.finish()

    def _stride(self, channels: int) -> int:
        """From one square's values to the next one's: odd in cache lines, to use every set."""
        line = LINE_BYTES // 4
        return int((parts(self.points * channels, line) | 1) * line)

    def _spread(self, square: Value, spread: Buffer, start: Value) -> None:
        code, conv = self.code, self.conv
        _, height, width, channels = shape_of(self.image)
        n, y, x = code.unravel(square, self.grid)
        between = code.local(2 * self.points * self.lanes)
        for channel, lane in code.strips(channels, self.lanes):

            def pixel(i: Value, j: Value, channel: Value = channel) -> Value:
                row = index(y * conv.side + i - conv.padding[0])
                column = index(x * conv.side + j - conv.padding[1])
                inside = tirx.all(row >= 0, row < height, column >= 0, column < width)
                at = ((n * height + row) * width + column) * channels + channel
                return tirx.if_then_else(inside, load_wide(self.image, at), 0.0)

            target = start + channel
            self._transform(conv.input_transform(), pixel, between, lane, spread, target, channels)

    def _multiply(
        self, settings: Settings, count: Value, parallel: bool, spread: Buffer, products: Buffer
    ) -> None:
        channels, filters = self.channels, self.conv.filters

        def rows(point: Value) -> Rows:
            stride = self._stride(channels)
            return Rows(spread, count, channels, lambda row: row * stride + point * channels)

        def finish(point: Value, row: Value, column: Value, value: Value) -> None:
            self.code.store(products, row * self._stride(filters) + point * filters + column, value)

        sizes = Sizes(self.points, count, channels, filters, self.width)
        tile = Tile(settings["height"], self.width, self.lanes)
        blocking = {"block": None, "prefetch": True}
        multiply(self.code, tile, sizes, blocking, parallel, rows, self.weights, finish)

    def _gather(self, square: Value, products: Buffer, start: Value) -> None:
        code, side, lanes = self.code, self.conv.side, self.lanes
        _, height, width, filters = self.epilogue.shape
        n, y, x = code.unravel(square, self.grid)
        between, results = code.local(2 * self.points * lanes), code.local(side * side * lanes)
        for channel, lane in code.strips(filters, lanes):

            def product(i: Value, j: Value, channel: Value = channel) -> Value:
                return load(products, start + (i * self.conv.patch + j) * filters + channel)

            matrix = self.conv.output_transform()
            self._transform(matrix, product, between, lane, results, lane, lanes)
            with (
                code.loop(least(height - y * side, side)) as i,
                code.loop(least(width - x * side, side)) as j,
            ):
                row = (n * height + y * side + i) * width + x * side + j
                self.epilogue.store(row, channel, load(results, (i * side + j) * lanes + lane))

    def _transform(
        self,
        matrix: np.ndarray,
        source: Callable[[Value, Value], Value],
        between: Buffer,
        lane: Value,
        target: Buffer,
        start: Value,
        step: int,
    ) -> None:
        """Stores `matrix @ source @ matrix.T` in `target`, its entries `step` apart."""
        code, (count, patch) = self.code, matrix.shape

        def cell(i: Value, j: Value) -> Value:
            return (i * patch + j) * self.lanes + lane

        with code.unrolled(patch) as j:
            for i in range(patch):
                code.store(between, cell(i, j), source(i, j))
            column = [load(between, cell(i, j)) for i in range(patch)]
            for i, weights in enumerate(matrix):
                code.store(between, cell(patch + i, j), _combination(weights, column))
        with code.unrolled(count) as i:
            row = [load(between, cell(patch + i, j)) for j in range(patch)]
            for j, weights in enumerate(matrix):
                code.store(target, start + (i * count + j) * step, _combination(weights, row))


def _combination(weights: np.ndarray, values: Sequence[Value]) -> Value:
    terms = [(float(w), value) for w, value in zip(weights, values, strict=True) if w]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = fma(value, weight, total)
    return total
