"""The settings of `kernels/gemm.cu` and `kernels/persistent.cu` that a product can have."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache
from typing import Any, Literal

from tensorkiln_compiler.ir.extents import power_below

Math = Literal["fma", "mma", "wgmma", "persistent"]

_SMALL_TILES = [(32, 32), (32, 64), (64, 32), (64, 64), (128, 64), (64, 128), (128, 128)]
_TILES: dict[Math, list[tuple[int, int]]] = {
    "fma": [(16, 32), *_SMALL_TILES, (64, 96), (128, 96), (128, 144), (128, 192)],
    "mma": [(16, 64), *_SMALL_TILES],
    "wgmma": [
        *((64, columns) for columns in (16, 32, 48, 64, 96, 128, 256)),
        *((128, columns) for columns in (32, 64, 96, 128, 192, 256)),
    ],
}
# A persistent warpgroup's part of a tile.
_TEAM_TILES = [
    *((64, columns) for columns in (128, 160, 192, 256)),
    *((128, columns) for columns in (32, 64, 96, 128, 160, 192)),
    (256, 64),
]
# For products of two computed fp32 matrices, the numbers of slices that a tile can have.
_SLICES = {(32, 32): (4, 8), (32, 64): (4, 8), (64, 32): (4, 8), (64, 64): (2, 4)}
_REGISTERS = 65536
_LONGEST_BOX = 256


@dataclass(frozen=True)
class GemmProblem:
    """`count` products of `[rows, depth]` by `[columns, depth]`, on one kind of card."""

    rows: int
    columns: int
    depth: int
    count: int
    element_bytes: int
    maths: tuple[Math, ...]
    allows_tma: bool
    allows_split: bool
    multiprocessors: int
    shared_limit: int
    transposed: bool
    is_batched: bool
    # Of a convolution: the rows as images, slices, height and width, and those three strides.
    pixels: tuple[int, ...]
    strides: tuple[int, ...]
    # The runs of memory that a row's depth consists of.
    taps: int
    # From one row of `left` to the next.
    row_bytes: int
    # If not 0, a tile's width is a multiple of it.
    pair_columns: int
    gated: bool
    result_bytes: int
    epilogue_work: int
    # Whether the epilogue reads something as large as the result.
    has_residual: bool
    memory_bytes: int

    @property
    def k_tiles(self) -> int:
        return math.ceil(self.depth * self.element_bytes / 128)

    @property
    def run_bytes(self) -> int:
        return self.depth // self.taps * self.element_bytes

    @property
    def narrow_stores(self) -> float:
        """For each result, if its rows do not start on 16 bytes as a tensor map's must. Else 0."""
        return 1 / math.gcd(self.columns, 8) if self.columns * self.result_bytes % 16 else 0


@dataclass(frozen=True)
class Tiling:
    math: Math
    rows: int
    columns: int
    stages: int
    split: int
    tma: bool
    slices: int = 1
    # Those of a persistent product.
    turns: bool = False
    cluster: int = 1
    staged: bool = False
    # The bytes of K in a stage.
    line: int = 128

    @property
    def settings(self) -> dict[str, Any]:
        """As a tuning record holds it, which leaves defaults unsaid."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {f.name: value for f, value in values if f.default is MISSING or value != f.default}

    @property
    def threads(self) -> int:
        """Those that compute."""
        if self.math == "persistent":
            return 256
        if self.math == "wgmma":
            return 2 * self.rows
        if self.math == "mma":
            return 256 if self.rows * self.columns > 8192 else 128
        if self.slices > 1:
            return self.slices * max(32, self.rows * self.columns // 64)
        return max(64, min(256, power_below(self.rows * self.columns // 32)))

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.line

    def span(self, problem: GemmProblem) -> int:
        """The columns of a row that a persistent product stores at once."""
        is_whole = problem.columns % 64 == self.columns % 64 == 0 and not problem.pair_columns
        return 64 if problem.result_bytes == 1 and problem.transposed and is_whole else 32

    def buffer_bytes(self, problem: GemmProblem) -> int:
        """The stages that are ever filled, and the sums or results, which may take their place."""
        if self.math == "persistent":
            results = (1 + self.turns) * self.rows * self.columns // (1 + problem.gated)
            return self.stages * self.stage_bytes + self.staged * results * problem.result_bytes
        filled = min(self.stages, math.ceil(problem.k_tiles / self.split))
        return max(filled * self.stage_bytes, self.slices * self.rows * (self.columns + 8) * 4)

    def shared_bytes(self, problem: GemmProblem) -> int:
        alignment, barriers = 1024, 16 * self.stages
        return self.buffer_bytes(problem) + alignment + barriers

    def resident(self, problem: GemmProblem) -> int:
        """Blocks that one multiprocessor holds at once."""
        sums = self.slices * self.rows * self.columns // self.threads
        registers = sums + {"fma": 64, "mma": 64, "wgmma": 32 if self.tma else 56}[self.math]
        registers += 32 * (self.slices > 1)
        # Each quarter of the register file holds whole warps.
        warps = 4 * (_REGISTERS // 4 // (32 * registers))
        by_registers = warps // (self.threads // 32 + self.tma)
        by_memory = (problem.shared_limit + 1024) // (self.shared_bytes(problem) + 1024)
        return max(1, min(by_registers, by_memory, 4))

    def row_tiles(self, problem: GemmProblem) -> int:
        if self.math != "persistent" or not problem.pixels:
            return math.ceil(problem.rows / self.rows)
        return _boxes(problem.pixels, best_box(problem.pixels, problem.strides, self.rows))

    def tiles(self, problem: GemmProblem) -> int:
        across = math.ceil(problem.columns / self.columns)
        down = math.ceil(self.row_tiles(problem) / self.cluster) * self.cluster
        return problem.count * down * across


@cache
def best_box(pixels: tuple[int, ...], strides: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """Of at most `rows` pixels, so that the fewest cover them all. Of equals, the widest."""
    boxes: list[tuple[int, ...]] = [()]
    for size, stride in zip(reversed(pixels), (*reversed(strides), 1), strict=True):
        most = max(1, min(size, _LONGEST_BOX // stride))
        # A side is only worth having if no shorter one takes as few steps.
        sides = {math.ceil(max(size, 1) / math.ceil(max(size, 1) / n)) for n in range(1, most + 1)}
        boxes = [(n, *box) for box in boxes for n in sides if n * math.prod(box) <= rows]
    return min(boxes, key=lambda box: (_boxes(pixels, box), [-n for n in reversed(box)]))


def _boxes(pixels: tuple[int, ...], box: tuple[int, ...]) -> int:
    return math.prod(math.ceil(size / side) for size, side in zip(pixels, box, strict=True))


def all_tilings(problem: GemmProblem) -> list[Tiling]:
    """Every one that fits the card."""
    found = dict.fromkeys(itertools.chain(_one_tile_each(problem), _persistent(problem)))
    return [
        tiling
        for tiling in found
        if tiling.shared_bytes(problem) <= problem.shared_limit
        and not (problem.pair_columns and tiling.columns % problem.pair_columns)
    ]


def _one_tile_each(problem: GemmProblem) -> Iterator[Tiling]:
    splits = (1, 2, 3, 4, 6, 8) if problem.allows_split else (1,)
    for kind in problem.maths:
        tma = kind == "wgmma" and problem.allows_tma
        for (rows, columns), split in itertools.product(_TILES.get(kind, ()), splits):
            if not problem.transposed and columns > 64 and columns % 64:
                continue
            k_tiles = math.ceil(problem.k_tiles / split)
            stage_bytes = (rows + columns) * 128
            # Deep enough for one, two or four blocks on a multiprocessor.
            for share in (1, 2, 4):
                fitting = (problem.shared_limit // share - 2304) // stage_bytes
                # Loads that start before the product need a stage more, and two with wgmma.
                enough = k_tiles + (0 if tma else 2 if kind == "wgmma" and k_tiles > 2 else 1)
                stages = max(2, min(fitting, enough, 4 if kind == "fma" else 8))
                tiling = Tiling(kind, rows, columns, stages, split, tma)
                crowded = tiling.tiles(problem) * split > 2.2 * problem.multiprocessors
                if split > 1 and (crowded or problem.k_tiles < 2 * split):
                    continue
                yield tiling
                for slices in () if problem.transposed else _SLICES.get((rows, columns), ()):
                    if split <= 2:
                        yield replace(tiling, slices=slices)


def _persistent(problem: GemmProblem) -> Iterator[Tiling]:
    if "persistent" not in problem.maths or problem.pair_columns % 64:
        return
    clusters = (1,) if problem.is_batched else (1, 2)
    may_stage = not problem.pixels
    lines = (64, 128) if problem.transposed and problem.run_bytes <= 64 else (128,)
    for (height, columns), turns, cluster, staged, line in itertools.product(
        _TEAM_TILES, (False, True), clusters, (False, True)[: 1 + may_stage], lines
    ):
        rows = height if turns else 2 * height
        tiling = Tiling("persistent", rows, columns, 0, 1, True, 1, turns, cluster, staged, line)
        room = problem.shared_limit - tiling.shared_bytes(problem)
        stages = min(room // (tiling.stage_bytes + 16), 8)
        if stages >= 3 and rows <= _LONGEST_BOX and (problem.transposed or columns % 64 == 0):
            yield replace(tiling, stages=stages)
