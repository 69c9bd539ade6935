"""The settings of `kernels/gemm.cu`, and an estimate of their time that orders them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Math = Literal["fma", "mma", "wgmma"]

_TILES: dict[Math, list[tuple[int, int]]] = {
    "fma": [(16, 32), (32, 32), (32, 64), (64, 32), (64, 64), (128, 64), (64, 128), (128, 128)],
    "mma": [(16, 64), (32, 32), (32, 64), (64, 32), (64, 64), (128, 64), (64, 128), (128, 128)],
    "wgmma": [
        *((64, columns) for columns in (16, 32, 48, 64, 96, 128, 256)),
        *((128, columns) for columns in (32, 64, 96, 128, 192, 256)),
    ],
}
# For products of two computed fp32 matrices, the numbers of slices that a tile can have.
_SLICES = {(32, 32): (4, 8), (32, 64): (4, 8), (64, 32): (4, 8), (64, 64): (2, 4)}
# Multiply-adds that one multiprocessor completes in a cycle, as the estimate fits them.
_RATES: dict[Math, int] = {"fma": 128, "mma": 900, "wgmma": 3000}
_REGISTERS = 65536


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
    transposed: bool = True

    @property
    def k_tiles(self) -> int:
        return math.ceil(self.depth * self.element_bytes / 128)


@dataclass(frozen=True)
class Tiling:
    math: Math
    rows: int
    columns: int
    stages: int
    split: int
    tma: bool
    slices: int = 1

    @property
    def settings(self) -> dict[str, Any]:
        """As a tuning record holds it, where a single slice is left unsaid."""
        return {k: v for k, v in asdict(self).items() if (k, v) != ("slices", 1)}

    @property
    def threads(self) -> int:
        """Those that compute."""
        if self.math == "wgmma":
            return 2 * self.rows
        if self.math == "mma":
            return 256 if self.rows * self.columns > 8192 else 128
        if self.slices > 1:
            return self.slices * max(32, self.rows * self.columns // 64)
        return max(64, min(256, self.rows * self.columns // 32))

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * 128

    def buffer_bytes(self, problem: GemmProblem) -> int:
        """The stages that are ever filled, or the sums, which take their place at the end."""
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

    def tiles(self, problem: GemmProblem) -> int:
        across = math.ceil(problem.columns / self.columns)
        return problem.count * math.ceil(problem.rows / self.rows) * across


def tilings(problem: GemmProblem) -> list[Tiling]:
    """Every tiling that fits the card, the fastest by estimate first."""
    found = dict.fromkeys(_enumerate(problem))
    return sorted(found, key=lambda tiling: estimate(problem, tiling))


def estimate(problem: GemmProblem, tiling: Tiling) -> float:
    """Cycles, from a model of one multiprocessor whose constants fit timings on an H100.

    Where two limits overlap, their hypotenuse stands for the larger and some of the smaller.
    """
    area = tiling.rows * tiling.columns
    k_tiles = math.ceil(problem.k_tiles / tiling.split)
    # Clusters of more than two blocks cannot fill every multiprocessor.
    usable = problem.multiprocessors * (0.9 if tiling.split > 2 else 1)
    blocks = math.ceil(tiling.tiles(problem) * tiling.split / usable)
    arithmetic = area * 128 / problem.element_bytes / _RATES[tiling.math]
    if tiling.math == "fma":
        # Reading shared memory. A slice's threads each have a larger part of the tile.
        arithmetic += (10 if tiling.slices == 1 else 6) * (tiling.rows + tiling.columns)
    busy = k_tiles * math.hypot(arithmetic, tiling.stage_bytes / (55 if tiling.tma else 49))
    waiting = k_tiles * (70 + 1000 / (tiling.stages - (0 if tiling.tma else 1)))
    ending = 0.2 * area + (1700 + 0.15 * area if tiling.split > 1 else 0)
    alone = math.hypot(busy, waiting) + ending + 100
    waves = math.ceil(blocks / tiling.resident(problem))
    return math.hypot(alone * waves, (blocks - 1) * (busy + ending))


def _enumerate(problem: GemmProblem) -> Iterator[Tiling]:
    splits = (1, 2, 3, 4, 6, 8) if problem.allows_split else (1,)
    for kind in problem.maths:
        tma = kind == "wgmma" and problem.allows_tma
        for (rows, columns), split in itertools.product(_TILES[kind], splits):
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
                if tiling.shared_bytes(problem) <= problem.shared_limit:
                    yield tiling
                for slices in () if problem.transposed else _SLICES.get((rows, columns), ()):
                    sliced = replace(tiling, slices=slices)
                    if split <= 2 and sliced.shared_bytes(problem) <= problem.shared_limit:
                        yield sliced
