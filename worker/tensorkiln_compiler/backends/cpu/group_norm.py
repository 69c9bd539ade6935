"""Group and instance norms of channels-last images, which are read from memory twice.

The first pass gives each channel's mean and squared deviations in each piece of the image, with
the channels in the lanes. Those are merged for each group, and the second pass applies them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
    quotient,
    shape_of,
)
from tensorkiln_compiler.backends.cpu.epilogue import Epilogue
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import GroupNormalize
from tensorkiln_compiler.schedules.candidate import Settings

# A piece is so many pixels of so many vectors, and is still in the cache for its deviations.
_PIECE, _VECTORS = 256, 4


class CpuGroupNorm:
    source = "cpu.group_norm"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        anchor = find_anchor(kernel)
        return [{}] if anchor and isinstance(anchor.operator, GroupNormalize) else []

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        anchor, code = find_anchor(kernel), Code()
        assert anchor is not None and isinstance(anchor.operator, GroupNormalize)
        writer = _Writer(code, kernel, Machine.of(target), anchor.operands("first")[0])
        epilogue = Epilogue(code, kernel, anchor)
        writer.normalize(epilogue, *writer.merge(anchor.operator, *writer.measure()))
        return epilogue.finish()


class _Writer:
    def __init__(self, code: Code, kernel: FusedKernel, machine: Machine, image: Buffer) -> None:
        self.code, self.image, self.lanes = code, image, machine.lanes
        self.batch, *sizes, self.channels = shape_of(image)
        self.pixels = extents.product(sizes)
        self.pieces = parts(self.pixels, _PIECE)
        self.parallel = machine.is_worth_threads(kernel, kernel.flops)

    def _count(self, piece: Value) -> Value:
        return self.code.keep(least(self.pixels - piece * _PIECE, _PIECE))

    def measure(self) -> tuple[Buffer, Buffer]:
        """Means and sums of squared deviations, `[batch, pieces, channels]`."""
        code, channels, width = self.code, self.channels, _VECTORS * self.lanes
        means, squares = (code.workspace(self.batch * self.pieces * channels) for _ in range(2))
        tasks = [self.batch, self.pieces, parts(channels, width)]
        with code.loop(extents.product(tasks), parallel=self.parallel) as task:
            n, piece, strip = code.unravel(task, tasks)
            count, first = self._count(piece), n * self.pixels + piece * _PIECE

            def summed(term: Callable[[Value, Value], Value]) -> Buffer:
                code.fill(total := code.local(width), width, 0.0)
                with code.loop(count) as pixel:
                    for lane in code.strip(index(strip), width, channels):
                        at = (first + pixel) * channels + strip * width + lane
                        value = term(load_wide(self.image, at), lane)
                        code.store(total, lane, load(total, lane) + value)
                return total

            mean = summed(lambda value, _: value)
            with code.lanes(width) as lane:
                code.store(mean, lane, load(mean, lane) / index(count).astype("float32"))
            spread = summed(lambda x, lane: (x - load(mean, lane)) * (x - load(mean, lane)))
            for lane in code.strip(index(strip), width, channels):
                place = (n * self.pieces + piece) * channels + strip * width + lane
                code.store(means, place, load(mean, lane))
                code.store(squares, place, load(spread, lane))
        return means, squares

    def merge(self, norm: GroupNormalize, means: Buffer, squares: Buffer) -> tuple[Buffer, Buffer]:
        """What to subtract and then to multiply by, `[batch, channels]`."""
        code, run = self.code, self.channels // norm.groups
        centres, scales = (code.workspace(self.batch * self.channels) for _ in range(2))
        with code.loop(self.batch * norm.groups, parallel=self.parallel) as task:
            n, group = code.unravel(task, [self.batch, norm.groups])

            def averaged(term: Callable[[Value, Value, Value], Value]) -> Value:
                total = code.cell(0.0, "float64")
                with code.loop(self.pieces) as piece, code.loop(run) as channel:
                    at = (n * self.pieces + piece) * self.channels + group * run + channel
                    known = index(self._count(piece)), load(means, at), load(squares, at)
                    value = term(*(each.astype("float64") for each in known))
                    code.store(total, 0, load(total, 0) + value)
                return code.keep(load(total, 0) / index(self.pixels * run).astype("float64"))

            centre = averaged(lambda count, mean, _: count * mean)
            variance = averaged(lambda count, x, own: own + count * (x - centre) * (x - centre))
            scale = code.keep(tirx.rsqrt(variance.astype("float32") + norm.epsilon))
            with code.loop(run) as channel:
                code.store(centres, task * run + channel, centre.astype("float32"))
                code.store(scales, task * run + channel, scale)
        return centres, scales

    def normalize(self, epilogue: Epilogue, centres: Buffer, scales: Buffer) -> None:
        code, channels = self.code, self.channels
        with code.loop(self.batch * self.pixels, parallel=self.parallel) as row:
            first = code.keep(quotient(row, self.pixels) * channels)
            for column, _ in code.strips(channels, self.lanes):
                value = load_wide(self.image, row * channels + column)
                centred = value - load(centres, first + column)
                epilogue.store(row, column, centred * load(scales, first + column))
