"""The rule for a product that has no tuning record: an estimate of each tiling's time.

It is in cycles, from a model of one multiprocessor. `benchmarks/gpu/fit_rule.py` fits the constants
in `gemm_costs.json` to timings on Hopper. Where two limits overlap, a norm of the two stands for
the larger and some of the smaller.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path

from tensorkiln_compiler.backends.cuda.gemm_space import GemmProblem, Tiling, all_tilings

COSTS_FILE = Path(__file__).with_name("gemm_costs.json")
Costs = Mapping[str, float]
COSTS: Mapping[str, Costs] = json.loads(COSTS_FILE.read_text())


def kind_of(problem: GemmProblem) -> str:
    """Operands of one byte have costs of their own, and so have products with no tensor cores."""
    if problem.maths == ("fma",):
        return "fmas"
    return "bytes" if problem.element_bytes == 1 else "floats"


def tilings(problem: GemmProblem) -> list[Tiling]:
    """Every tiling that fits the card, the fastest by estimate first."""
    costs = COSTS[kind_of(problem)]
    return sorted(all_tilings(problem), key=lambda tiling: estimate(problem, tiling, costs))


def estimate(problem: GemmProblem, tiling: Tiling, costs: Costs) -> float:
    model = _persistent if tiling.math == "persistent" else _one_tile_each
    memory = problem.memory_bytes / costs["memory_bytes"]
    return costs["launch"] + _larger(model(problem, tiling, costs), memory)


def _larger(*limits: float) -> float:
    return float(sum(limit**4 for limit in limits) ** 0.25)


def _one_tile_each(problem: GemmProblem, tiling: Tiling, costs: Costs) -> float:
    area = tiling.rows * tiling.columns
    k_tiles = math.ceil(problem.k_tiles / tiling.split)
    # Clusters of more than two blocks cannot fill every multiprocessor.
    usable = problem.multiprocessors * (0.9 if tiling.split > 2 else 1)
    blocks = math.ceil(tiling.tiles(problem) * tiling.split / usable)
    # Tensor cores take as long over 128 bytes of any type.
    depth = 128 / problem.element_bytes if tiling.math == "fma" else 64
    arithmetic = area * depth / costs[f"{tiling.math}_rate"]
    if tiling.math == "fma":
        # Reading shared memory. A slice's threads each have a larger part of the tile.
        reads = costs["fma_reads" if tiling.slices == 1 else "sliced_reads"]
        arithmetic += reads * (tiling.rows + tiling.columns)
        is_tight = area >= 64 * tiling.threads and tiling.resident(problem) * tiling.threads >= 512
        arithmetic *= costs["few_registers"] ** is_tight
    loading = tiling.stage_bytes / costs["tma_bytes" if tiling.tma else "copy_bytes"]
    busy = k_tiles * math.hypot(arithmetic, loading)
    waiting = k_tiles * (costs["step"] + costs["latency"] / (tiling.stages - (not tiling.tma)))
    ending = area * (costs["element"] + costs["instruction"] * problem.epilogue_work) / tiling.split
    ending += costs["split"] + costs["split_element"] * area if tiling.split > 1 else 0
    ending += area * costs["tiled_residual"] * problem.has_residual / tiling.split
    ending += area * costs["tiled_narrow"] * problem.narrow_stores / tiling.split
    # Two warps use half of a multiprocessor, unless another block is beside them.
    lone = busy * costs["two_warps"] if tiling.threads < 128 else busy
    alone = math.hypot(lone, waiting) + ending + costs["start"]
    waves = math.ceil(blocks / tiling.resident(problem))
    busy *= costs["shared_fma" if tiling.math == "fma" else "shared_tensor"]
    return math.hypot(alone * waves, (blocks - 1) * (busy + ending))


def _persistent(problem: GemmProblem, tiling: Tiling, costs: Costs) -> float:
    area, waves = (
        tiling.rows * tiling.columns,
        math.ceil(tiling.tiles(problem) / problem.multiprocessors),
    )
    k_tiles = problem.taps * math.ceil(problem.run_bytes / tiling.line)
    filled = min(math.ceil(problem.run_bytes / 32) / 4, 1)
    shared = costs["multicast_share"] if tiling.cluster > 1 else 1
    # A row that does not start on a line of the cache takes longer to fetch.
    left = costs["boxed_row"] ** bool(problem.pixels) * costs["odd_row"] ** (
        problem.row_bytes % 64 > 0
    )
    line = costs["half_line"] if tiling.line < 128 else 128 * costs["cut_line"] ** (filled < 1)
    step = _larger(
        area * 64 * filled / costs["persistent_rate"]
        + costs["persistent_step"]
        + costs["persistent_row"] * tiling.rows,
        (tiling.rows * left + tiling.columns * shared) * line / costs["persistent_bytes"],
        costs["persistent_latency"] / (tiling.stages - 2),
        (costs["cluster_step"] + costs["cluster_column"] * tiling.columns) * (tiling.cluster > 1),
    )
    stored = max(problem.result_bytes, 64 / tiling.span(problem))
    element = costs["staged_byte" if tiling.staged else "stored_byte"] * stored
    element += costs["persistent_instruction"] * problem.epilogue_work
    # With many accumulators, a thread has few registers to fetch a residual into.
    sums = area / (128 if tiling.turns else 256)
    element += problem.has_residual * (costs["residual"] + costs["late_residual"] * (sums > 128))
    element += costs["late_instruction"] * problem.epilogue_work * (sums > 160)
    element += costs["staged_narrow" if tiling.staged else "stored_narrow"] * problem.narrow_stores
    narrow = costs["narrow_residual"] * problem.has_residual
    narrow += costs["narrow_instruction"] * problem.epilogue_work
    element += narrow * (problem.narrow_stores > 0)
    # A thread with two rows reads each column's operands for those alone.
    element *= costs["two_rows"] ** (tiling.rows <= (64 if tiling.turns else 128))
    # The narrowest tile mostly loads `left`. That pays where every block wants the same rows.
    is_thin = tiling.columns == 32 and waves == 1 and not 0.5 < problem.rows / tiling.rows <= 1
    mainloop = k_tiles * step * costs["thin_tile"] ** is_thin
    ending = costs["persistent_tile"] + area / (1 + problem.gated) * element
    each = mainloop + ending
    if tiling.turns:
        # One warpgroup takes longer over an epilogue, and may have two mainloops' time for both.
        ending *= costs["lone_ending"]
        each = _larger(mainloop + costs["overlap"] * ending, (mainloop + ending) / 2)
    each *= costs["lone_half_line"] ** (tiling.line < 128 and tiling.cluster == 1)
    start = costs["persistent_start"] + costs["cluster_start"] * (tiling.cluster > 1)
    # A card that is not full has power and bandwidth to spare.
    full = tiling.tiles(problem) / problem.multiprocessors / waves
    return start + (mainloop + ending + (waves - 1) * each) * max(full, 0.5) ** costs["fullness"]
