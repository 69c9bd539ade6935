"""Matrix products and convolutions, by `kernels/gemm.cu` or, on Hopper, by `persistent.py`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.gemm_estimate import COSTS, estimate, kind_of, tilings
from tensorkiln_compiler.backends.cuda.gemm_operands import PRODUCTS, GemmOperands
from tensorkiln_compiler.backends.cuda.gemm_space import GemmProblem, Math, Tiling, all_tilings
from tensorkiln_compiler.backends.cuda.persistent import persistent_launch
from tensorkiln_compiler.backends.cuda.preparation import normed, unpacked, workspace_of
from tensorkiln_compiler.backends.cuda.rule import TemplateRule
from tensorkiln_compiler.backends.cuda.source import CudaSource, oldest_architecture, widest_vector
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap
from tensorkiln_compiler.backends.cuda.wgmma import wgmma_function
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.candidate import Settings

_TRIED = 32
_LONG_CYCLES, _FEW_BLOCKS = 7000, 3
# The estimate is rough, so no one tile shape may fill the space with its variants.
_VARIANTS_OF_A_TILE = 4
# By instruction set and use of TMA: a mainloop's file, after those of its accumulators.
_MAINLOOPS: dict[tuple[Math, bool], list[str]] = {
    ("fma", False): ["mainloop_fma"],
    ("mma", False): ["fragments", "mainloop_mma"],
    ("wgmma", False): ["fragments", "warpgroups", "mainloop_wgmma"],
    ("wgmma", True): ["fragments", "warpgroups", "mainloop_wgmma_tma"],
}


class Gemm(TemplateRule):
    source = "cuda.gemm"
    operators = PRODUCTS

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        product = GemmOperands.of(anchor)
        if product is None or _has_thin_groups(product):
            return []
        seen: Counter[tuple[str, int, int, int]] = Counter()
        chosen = []
        for tiling in tilings(product.problem(kernel, target)):
            shape = (tiling.math, tiling.rows, tiling.columns, tiling.slices)
            seen[shape] += 1
            if seen[shape] <= _VARIANTS_OF_A_TILE:
                chosen.append(tiling.settings)
        return chosen[:_TRIED]

    def launches(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> list[Launch]:
        earlier = [*normed(kernel, anchor, target), *unpacked(kernel, anchor, target)]
        return [*earlier, self.launch(kernel, anchor, target, settings)]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        product, tiling = GemmOperands.of(anchor), Tiling(**settings)
        assert product is not None
        problem = product.problem(kernel, target)
        fits = tiling.shared_bytes(problem) <= problem.shared_limit
        if not fits or tiling.math not in (*problem.maths, "fma"):
            raise ValueError(f"the target cannot run {tiling}")
        vector, workspace = widest_vector(kernel, product.columns), workspace_of(anchor)
        if tiling.math == "persistent" and tiling.span(problem) == 64:
            vector = 16
        source = CudaSource(kernel, product.anchors, vector, workspace=workspace)
        source.types(Left=product.left, Right=product.right)
        source.pointers(right=product.right)
        source.sources(product.parts)
        product.describe(source)
        source.constants(TILE_M=tiling.rows, TILE_N=tiling.columns, STAGES=tiling.stages)
        macros, types = {}, (str(product.left.dtype), str(product.right.dtype))
        if tiling.math in ("wgmma", "persistent"):
            macros["WGMMA_FUNCTIONS"] = wgmma_function(*types, tiling.columns)
        if tiling.math == "persistent":
            return persistent_launch(source, product, problem, tiling, target, macros)
        window = product.window
        source.macros(AND_TENSOR_MAPS=", LEFT_MAPS, &map1" if tiling.tma else "")
        source.constants(
            # With few channels one load covers neighbouring pixels, which the next row wants too.
            OVERLAPPING=window is not None and window.channels * problem.element_bytes < 128,
            SPLIT=tiling.split,
            SLICES=tiling.slices,
            THREADS=tiling.threads,
            RESIDENT=tiling.resident(problem),
            BUFFER_BYTES=tiling.buffer_bytes(problem),
            EPILOGUE_BATCH=max(
                1, min(8 if source.row_bytes else 4, 128 // max(source.row_bytes, 1))
            ),
        )
        across = extents.ceil_div(product.columns, tiling.columns) * product.groups * tiling.split
        blocks = product.batches * extents.ceil_div(product.rows, tiling.rows) * across
        shared = tiling.shared_bytes(problem)
        if extents.is_static(blocks) and oldest_architecture(target) >= 90:
            shared = max(shared, _bytes_to_spread(problem, tiling))
        return source.launch(
            "gemm",
            target,
            blocks,
            tiling.threads + 32 * tiling.tma,
            shared,
            tiling.split,
            _tensor_maps(source, product, tiling) if tiling.tma else (),
            macros,
            _headers(tiling, product),
        )


def _bytes_to_spread(problem: GemmProblem, tiling: Tiling) -> int:
    """So much shared memory that no multiprocessor takes more than its share of a few long blocks.

    They start while the kernel before still runs, and would crowd onto the first to fall idle.
    """
    each = math.ceil(tiling.tiles(problem) * tiling.split / problem.multiprocessors)
    costs = COSTS[kind_of(replace(problem, maths=(tiling.math,)))]
    is_long = estimate(problem, tiling, costs) >= _LONG_CYCLES
    return (problem.shared_limit + 1024) // (each + 1) if is_long and 0 < each <= _FEW_BLOCKS else 0


def _has_thin_groups(product: GemmOperands) -> bool:
    """Without tensor cores, `cuda.narrow_groups` beats a tile that is mostly empty."""
    is_grouped = getattr(product.operator, "groups", 1) > 1
    return is_grouped and product.element_bytes == 4 and product.columns <= 4


def _headers(tiling: Tiling, product: GemmOperands) -> list[str]:
    """The files that make up this kernel, each after those that it uses."""
    left = "left_image" if product.window else "left_matrix"
    loader = ["load_tma"] if tiling.tma else [left, "load_async"]
    names = ["tile", "epilogue", *loader, *_MAINLOOPS[tiling.math, tiling.tma]]
    shared = ["pairs.cuh", *["wgmma.cuh"] * (tiling.math == "wgmma")]
    return [*shared, *(f"gemm/{name}.cuh" for name in names)]


def _tensor_maps(source: CudaSource, product: GemmOperands, tiling: Tiling) -> list[TensorMap]:
    def of_matrix(buffer: tirx.Var, rows: extents.Extent, tile: int) -> TensorMap:
        box = [128 // product.element_bytes, tile]
        return TensorMap.of_dense(buffer, [extents.plain(buffer.shape[-1]), rows], box, 128)

    lefts = [of_matrix(part, product.rows, tiling.rows) for part in product.parts]
    right = of_matrix(product.right, product.columns, tiling.columns)
    return product.with_other_maps(source, lefts, [right])


def is_tiling(kernel: FusedKernel, target: Target, settings: Settings) -> bool:
    """A product lists only its likeliest tilings, and any number of stages that fits will do."""
    anchor = find_anchor(kernel)
    is_product = anchor is not None and isinstance(anchor.operator, PRODUCTS)
    operands = GemmOperands.of(anchor) if anchor and is_product else None
    if operands is None:
        return False
    problem, tiling = operands.problem(kernel, target), Tiling(**settings)
    return tiling.shared_bytes(problem) <= problem.shared_limit and any(
        replace(each, stages=tiling.stages) == tiling for each in all_tilings(problem)
    )
