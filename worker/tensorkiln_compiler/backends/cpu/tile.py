"""The micro-kernel of every product: a few rows times one panel of columns, summed in registers.

A panel is `[depth, width]`, so the loop over the depth reads it as one stream. Rows are read
where they lie and broadcast. The whole depth is summed at once, with no blocking along it: a step
of 12 multiply-adds needs 88 bytes, which the second-level cache delivers with time to spare, and
each result is then finished, bias and activation included, while it is still in the first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from tvm import tirx

from tensorkiln_compiler.backends.cpu.code import (
    Buffer,
    Code,
    Value,
    fma,
    least,
    load,
    load_wide,
    quotient,
    remainder,
    vector,
)
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent

LINE_BYTES = 64
# Two multiply-add units with a latency of four cycles are kept busy by this many sums.
SUMS_IN_FLIGHT = 8
LEAST_STEPS_BETWEEN = 2
_STEPS_PER_PREFETCHED_LINE = 4
_BFLOAT16_PRODUCTS = Path(__file__).with_name("bfloat16.ll").read_text()
_PAIR_PRODUCTS = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}


@dataclass(frozen=True)
class Rows:
    """The left operand. A row is `runs` runs of `depth` adjacent values."""

    buffer: Buffer
    count: Extent
    depth: Extent
    start: Callable[[Value], Value]
    runs: int = 1
    run_start: Callable[[Value], Value] = lambda run: 0


@dataclass(frozen=True)
class Panel:
    buffer: Buffer
    start: Value
    upcoming: Value = None
    """Where to prefetch a cache line for every few steps, if anywhere."""


@dataclass(frozen=True)
class Tile:
    height: int
    width: int
    lanes: int
    run: int = 1
    """The adjacent values of an operand that one step takes. Positions count such runs."""
    lines: int = 1
    """The cache lines of `Panel.upcoming` that it fetches at a time."""
    sum_type: ClassVar[str] = "float32"

    @property
    def unroll(self) -> int:
        return 4

    def room(self, code: Code) -> Buffer:
        """For the sums, as `[height, width]`."""
        return code.aligned_local(self.height * self.width, self.sum_type, self.lanes)

    def multiply(self, code: Code, rows: Rows, first: Value, panel: Panel) -> tuple[Buffer, Value]:
        """The sums for the rows from `first` on, and how many rows exist."""
        sums = self.room(code)
        return sums, self.fill(code, sums, rows, first, panel)

    def fill(
        self,
        code: Code,
        sums: Buffer,
        rows: Rows,
        first: Value,
        panel: Panel,
        between: Callable[[Value], None] | None = None,
    ) -> Value:
        """Calls `between` with 0, 1 and so on before every few steps, and writes `sums` last."""
        count = code.keep(least(rows.count - first, self.height))
        heights = self._heights(rows.count)

        def emit(choice: int) -> None:
            if choice == len(heights) - 1:
                return self._sum(code, heights[choice], rows, first, panel, sums, between)
            with code.when(count > heights[choice + 1]):
                self._sum(code, heights[choice], rows, first, panel, sums, between)
            with code.otherwise():
                emit(choice + 1)

        emit(0)
        return heights[0] if len(heights) == 1 and extents.is_static(rows.count) else count

    def steps_between(self, rows: Rows) -> int:
        """The most that leave a call of `between` for each row of a tile, or 0 if too few pay."""
        if not isinstance(depth := rows.depth, int):
            return 0
        steps = range(LEAST_STEPS_BETWEEN, self.unroll + 1, 2)
        return max((n for n in steps if rows.runs * (depth // n) >= self.height), default=0)

    def prefetched(self, rows: Rows, weights: Buffer) -> Extent:
        """How far one tile moves `Panel.upcoming` on."""
        return rows.runs * rows.depth * self._prefetch_step(weights)

    def _prefetch_step(self, buffer: Buffer) -> int:
        return self.lines * _line(buffer) // self.run // _STEPS_PER_PREFETCHED_LINE

    def _heights(self, count: Extent) -> list[int]:
        if extents.is_static(count):
            return [h for h in dict.fromkeys([min(count, self.height), count % self.height]) if h]
        # A last tile repeats its last row, up to the next of these.
        shorter = [SUMS_IN_FLIGHT * self.lanes // self.width, 1]
        return [self.height, *(height for height in shorter if height < self.height)]

    def _sum(
        self,
        code: Code,
        height: int,
        rows: Rows,
        first: Value,
        panel: Panel,
        result: Buffer,
        between: Callable[[Value], None] | None,
    ) -> None:
        unroll = self.steps_between(rows) if between else self.unroll
        vectors = height * self.width // self.lanes
        sums, starts = code.local(height * self.width, self.sum_type), code.local(height, "int64")
        with code.unrolled(height) as row:
            exact = extents.is_static(rows.count)
            own = first + row if exact else least(first + row, rows.count - 1)
            code.store(starts, row, rows.start(own))
        with code.unrolled(vectors) as part, code.lanes(self.lanes) as lane:
            code.store(sums, part * self.lanes + lane, 0)
        with code.loop(rows.runs) as run:
            offset = code.keep(rows.run_start(run))

            def step(k: Value) -> None:
                source = panel.start + (run * rows.depth + k) * self.width
                with code.unrolled(height) as row, code.unrolled(vectors // height) as part:
                    left = load(starts, row) + offset + k
                    column = part * self.lanes
                    target = row * self.width + column
                    self._add(code, sums, target, rows.buffer, left, panel.buffer, source + column)

            whole, rest = quotient(rows.depth, unroll), remainder(rows.depth, unroll)
            with code.loop(whole) as group:
                if between:  # First, or LLVM would move the sums past it and spill their operands.
                    between(run * whole + group)
                if panel.upcoming is not None:
                    steps = run * rows.depth + group * unroll
                    ahead = panel.upcoming + steps * self._prefetch_step(panel.buffer)
                    for line in range(self.lines):
                        code.prefetch(panel.buffer, ahead * self.run + line * _line(panel.buffer))
                with code.unrolled(unroll) as k:
                    step(group * unroll + k)
            if not extents.equal(rest, 0):
                with code.loop(rest) as k:
                    step(whole * unroll + k)
        with code.unrolled(vectors) as part, code.lanes(self.lanes) as lane:
            code.store(result, part * self.lanes + lane, load(sums, part * self.lanes + lane))

    def _add(
        self, code: Code, sums: Buffer, at: Value, left: Buffer, i: Value, right: Buffer, j: Value
    ) -> None:
        """Adds `left[i]` times the vector at `right[j]` to the vector at `sums[at]`."""
        with code.lanes(self.lanes) as lane:
            total = fma(load_wide(left, i), load_wide(right, j + lane), load(sums, at + lane))
            code.store(sums, at + lane, total)


@dataclass(frozen=True)
class IntegerTile(Tile):
    """Sums products of integers exactly: four of 8 bits at once, or on any x86 two of 16.

    The instruction for pairs of bytes that AVX2 has would saturate.
    """

    sum_type: ClassVar[str] = "int32"

    @property
    def unroll(self) -> int:
        # LLVM would regroup plain additions of several steps, and run out of registers.
        return 4 if self.run == 4 else 1

    def _add(
        self, code: Code, sums: Buffer, at: Value, left: Buffer, i: Value, right: Buffer, j: Value
    ) -> None:
        shorts, words = f"int16x{self.lanes * self.run}", f"int32x{self.lanes}"
        weights = load(right, vector(j * self.run, self.lanes * self.run))
        total = load(sums, vector(at, self.lanes))

        def repeated(dtype: str) -> Value:
            word = tirx.reinterpret("int32", load(left, vector(i * self.run, self.run)))
            return tirx.reinterpret(dtype, tirx.Broadcast(word, self.lanes))

        if self.run == 1:
            row = tirx.Broadcast(load(left, i), self.lanes)
            total += row.astype(words) * weights.astype(words)
        elif self.run == 2:
            operands = repeated(shorts), weights.astype(shorts)
            total += tirx.call_llvm_pure_intrin(words, _PAIR_PRODUCTS[self.lanes], *operands)
        else:
            on_x86 = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            instruction = on_x86 if left.dtype == "uint8" else "llvm.aarch64.neon.sdot"
            operands = repeated(f"int8x{4 * self.lanes}"), weights
            total = tirx.call_llvm_pure_intrin(words, instruction, total, *operands)
        code.store(sums, vector(at, self.lanes), total)


@dataclass(frozen=True)
class PairTile(Tile):
    """Sums products of bfloat16 in fp32, two at once."""

    def _add(
        self, code: Code, sums: Buffer, at: Value, left: Buffer, i: Value, right: Buffer, j: Value
    ) -> None:
        def words(buffer: Buffer, start: Value, count: int) -> Value:
            bits = tirx.reinterpret(
                f"uint16x{2 * count}", load(buffer, vector(2 * start, 2 * count))
            )
            return tirx.reinterpret(f"int32x{count}" if count > 1 else "int32", bits)

        code.link(_BFLOAT16_PRODUCTS)
        place, function = vector(at, self.lanes), f"tensorkiln_pairs_{self.lanes}"
        operands = tirx.Broadcast(words(left, i, 1), self.lanes), words(right, j, self.lanes)
        total = tirx.call_pure_extern(
            f"float32x{self.lanes}", function, load(sums, place), *operands
        )
        code.store(sums, place, total)


def _line(buffer: Buffer) -> int:
    """Its elements in a cache line."""
    return int(LINE_BYTES // np.dtype(str(buffer.dtype)).itemsize)


def tile_heights(machine: Machine, width: int, rows: int) -> list[int]:
    """The heights worth trying for this many rows, the likeliest first."""
    vectors, most = width // machine.lanes, machine.most_rows(width)

    def cycles(height: int) -> float:
        whole, rest = divmod(rows, height)
        # The constant is for what each tile costs besides, such as reading the panel again.
        each = [max(h * vectors, SUMS_IN_FLIGHT) + 0.5 for h in (height, rest)]
        return whole * each[0] + (each[1] if rest else 0)

    heights = {min(height, max(rows, 1)) for height in range(max(1, most - 2), most + 1)}
    return sorted(heights, key=lambda height: (cycles(height), -height))
