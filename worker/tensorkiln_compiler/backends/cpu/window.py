"""Depthwise convolution and pooling: channels in the lanes, a few adjacent pixels in registers.

Each input pixel of a row is loaded once for all the outputs that it is a tap of. The border is
skipped, not copied.

A convolution whose groups are narrower than a vector runs the same way. For each channel of a group
in turn, a shuffle spreads that channel over its group's lanes.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
    shuffle,
    vector,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.dtypes import BYTES, lowest
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import Windowed
from tensorkiln_compiler.operators import CentredDepthwise, Conv, Depthwise, Pool
from tensorkiln_compiler.schedules.candidate import Settings

_MOST_UNROLLED_TAPS = 7


def has_narrow_groups(conv: Conv, weights: Sequence[Any], dtype: str, lanes: int) -> bool:
    """Whether each vector of channels holds several whole groups, on both sides of the layer."""
    *_, depth, filters = weights
    fills = depth < lanes and lanes % depth == filters % lanes == 0
    return bool(dtype == "float32" and fills and conv.groups * depth == filters)


def _applies(anchor: Anchor, machine: Machine) -> bool:
    if type(anchor.operator) is not Conv:
        return isinstance(anchor.operator, Depthwise | Pool)
    _, weights = anchor.operands()
    return has_narrow_groups(anchor.operator, shape_of(weights), str(weights.dtype), machine.lanes)


def _picks_bytes(operator: Windowed, image: Buffer) -> bool:
    return isinstance(operator, Pool) and operator.maximum and str(image.dtype) in BYTES


class CpuWindow:
    source = "cpu.window"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        if anchor is None or not _applies(anchor, Machine.of(target)):
            return []
        width = max(1, kernel.size(anchor.result.shape[2]))
        # As even a split of the row as each limit allows.
        counts = dict.fromkeys(-(-width // -(-width // most)) for most in (8, 4, 12))
        return [{"pixels": count} for count in counts]

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, machine, code = find_anchor(kernel), Machine.of(target), Code()
        assert anchor is not None and isinstance(anchor.operator, Windowed)
        epilogue, pixels, lanes = Epilogue(code, kernel, anchor), settings["pixels"], machine.lanes
        image, *weights = anchor.operands()
        if _picks_bytes(anchor.operator, image):
            lanes = 4 * machine.for_integers().lanes
        kind = _GroupTaps if isinstance(anchor.operator, Conv) else _Taps
        taps = kind(code, anchor.operator, image, weights[0] if weights else None, pixels, lanes)
        batch, height, width, channels = epilogue.shape
        parallel = machine.is_worth_threads(kernel, kernel.flops)
        with code.loop(batch * height, parallel=parallel) as line:
            n, y = code.unravel(line, [batch, height])
            with (
                code.loop(parts(width, pixels)) as part,
                code.loop(parts(channels, lanes)) as strip,
            ):
                sums = code.local(pixels * lanes, taps.sum_type)
                results = code.aligned_local(pixels * lanes, taps.sum_type, lanes)
                for lane in taps.strip(strip, channels):
                    taps.reduce(sums, n, y, part * pixels, strip * lanes + lane, lane)
                    with code.unrolled(pixels) as x:
                        code.store(results, x * lanes + lane, load(sums, x * lanes + lane))
                with code.loop(least(pixels, width - part * pixels)) as x:
                    for lane in code.strip(strip, lanes, channels):
                        row, value = (
                            line * width + part * pixels + x,
                            load_wide(results, x * lanes + lane),
                        )
                        epilogue.store(row, strip * lanes + lane, value)
        return epilogue.finish()


@dataclass(frozen=True)
class _Taps:
    code: Code
    operator: Windowed
    image: Buffer
    weights: Buffer | None
    pixels: int
    lanes: int

    def strip(self, number: Value, channels: Value) -> Iterator[Value]:
        return self.code.strip(number, self.lanes, channels)

    def reduce(
        self, sums: Buffer, n: Value, y: Value, first: Value, channel: Value, lane: Value
    ) -> None:
        """Leaves the results for the output pixels from `first` on in `sums`."""
        code, operator = self.code, self.operator
        _, height, width, channels = shape_of(self.image)
        across = operator.window[1]
        unrolled = across if across <= _MOST_UNROLLED_TAPS else 1
        with code.unrolled(self.pixels) as x:
            code.store(sums, x * self.lanes + lane, self._start)
        with code.loop(operator.window[0]) as ky, code.loop(across // unrolled) as outer_kx:
            row, origin = operator.position(y, first, ky, outer_kx)
            row, origin = index(row - operator.padding[0]), index(origin - operator.padding[1])
            with code.when(tirx.all(row >= 0, row < height)):
                for k, (offset, uses) in itertools.product(
                    range(self._depth), self._uses(unrolled).items()
                ):
                    column = origin + offset
                    inside = unrolled == across and self._is_always_inside(offset)
                    at = ((n * height + row) * width + column) * channels + channel
                    with code.when(inside or tirx.all(column >= 0, column < width)):
                        for x, kx in uses:
                            number = (ky * across + outer_kx + kx) * self._depth + k
                            tap = number * channels + channel
                            self._add(sums, x * self.lanes + lane, at, k, tap)

    @property
    def sum_type(self) -> str:
        return str(self.image.dtype) if _picks_bytes(self.operator, self.image) else "float32"

    @property
    def _depth(self) -> int:
        """The input channels that each output reads."""
        return 1

    @property
    def _start(self) -> Value:
        return lowest(self.sum_type) if self._is_maximum else 0

    @property
    def _is_maximum(self) -> bool:
        return isinstance(self.operator, Pool) and self.operator.maximum

    def _add(self, sums: Buffer, at: Value, source: Value, k: int, tap: Value) -> None:
        total, pixel = load(sums, at), load(self.image, source).astype(self.sum_type)
        if isinstance(self.operator, CentredDepthwise) and self.operator.zero:
            pixel -= float(self.operator.zero)
        if self.weights is not None:
            total = fma(pixel, load_wide(self.weights, tap), total)
        else:
            total = tirx.Max(total, pixel) if self._is_maximum else total + pixel
        self.code.store(sums, at, total)

    def _uses(self, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each input column, the output pixels that it is a tap of, and which tap."""
        uses = defaultdict(list)
        for x in range(self.pixels):
            for kx in range(taps):
                uses[self.operator.position(0, x, 0, kx)[1]].append((x, kx))
        return dict(sorted(uses.items()))

    def _is_always_inside(self, offset: int) -> bool:
        operator, (_, height, width, _) = self.operator, shape_of(self.image)
        if not extents.is_static(width):
            return False
        last = (operator.output_size(height, width)[1] - 1) // self.pixels * self.pixels
        column = offset - operator.padding[1]
        return bool(column >= 0 and column + last * operator.strides[1] < width)


class _GroupTaps(_Taps):
    """Written in whole vectors, as a loop over lanes cannot state a shuffle."""

    def strip(self, number: Value, channels: Value) -> Iterator[Value]:
        yield vector(0, self.lanes)

    @property
    def _depth(self) -> int:
        return int(shape_of(self.weights)[2])

    @property
    def _start(self) -> Value:
        return tirx.Broadcast(tirx.const(0, "float32"), self.lanes)

    def _add(self, sums: Buffer, at: Value, source: Value, k: int, tap: Value) -> None:
        picks = [lane - lane % self._depth + k for lane in range(self.lanes)]
        pixel = shuffle([load(self.image, source)], picks)
        self.code.store(sums, at, fma(pixel, load(self.weights, tap), load(sums, at)))
