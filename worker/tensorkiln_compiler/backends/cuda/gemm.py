"""Matrix products and convolutions, by `kernels/gemm.cu` and its parts in `kernels/gemm/`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.gemm_space import GemmProblem, Math, Tiling, tilings
from tensorkiln_compiler.backends.cuda.rule import (
    TemplateRule,
    describe_window,
    multiprocessors,
    shared_limit,
)
from tensorkiln_compiler.backends.cuda.source import CudaSource, oldest_architecture, widest_vector
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor, find_anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Conv, Matmul
from tensorkiln_compiler.schedules.candidate import Settings

_TRIED = 32
# The estimate is rough, so no one tile shape may fill the space with its variants.
_VARIANTS_OF_A_TILE = 4
# By instruction set and use of TMA: a mainloop's file, after those of its accumulators.
_MAINLOOPS: dict[tuple[Math, bool], list[str]] = {
    ("fma", False): ["mainloop_fma"],
    ("mma", False): ["fragments", "mainloop_mma"],
    ("wgmma", False): ["fragments", "warpgroups", "mainloop_wgmma"],
    ("wgmma", True): ["fragments", "warpgroups", "mainloop_wgmma_tma"],
}


@dataclasses.dataclass(frozen=True)
class GemmOperands:
    """The anchor as `batches` x `groups` products of `[rows, depth]` by `[columns, depth]`."""

    operator: Matmul | Conv
    left: tirx.Var
    right: tirx.Var
    rows: Extent
    columns: int
    depth: int
    batches: Extent
    groups: int

    @classmethod
    def of(cls, anchor: Anchor) -> GemmOperands | None:
        operator, (left, right) = anchor.operator, anchor.operands()
        assert isinstance(operator, Matmul | Conv)
        shape = anchor.result.shape
        row_lengths = [right.shape[-1]] if operator.transposed else right.shape[-2:]
        if not extents.is_static(shape[-1], *row_lengths):
            return None
        if any(extents.plain(n) * np.dtype(str(right.dtype)).itemsize % 16 for n in row_lengths):
            return None
        if not operator.transposed and (isinstance(operator, Conv) or right.dtype != "float32"):
            return None
        if isinstance(operator, Conv):
            depth, leading, groups = extents.product(right.shape[1:]), 0, operator.groups
        else:
            depth, leading, groups = extents.plain(left.shape[-1]), len(right.shape) - 2, 1
        rows, batches = extents.product(shape[leading:-1]), extents.product(shape[:leading])
        columns = extents.plain(shape[-1]) // groups
        return cls(operator, left, right, rows, columns, depth, batches, groups)

    @property
    def is_plain(self) -> bool:
        """One product of two matrices."""
        return isinstance(self.operator, Matmul) and extents.is_one(self.batches)

    def problem(self, kernel: FusedKernel, target: Target) -> GemmProblem:
        architecture, dtype = oldest_architecture(target), str(self.left.dtype)
        maths: tuple[Math, ...] = ("fma",)
        if architecture >= 80 and (dtype in HALVES or self.operator.tf32):
            maths = ("mma",)
        if target.architectures == ["sm_90"] and dtype in HALVES:
            maths = ("wgmma", "mma")
        return GemmProblem(
            rows=kernel.size(self.rows),
            columns=self.columns,
            depth=self.depth,
            count=kernel.size(self.batches) * self.groups,
            element_bytes=np.dtype(dtype).itemsize,
            maths=maths,
            allows_tma=self.is_plain,
            allows_split=architecture >= 90,
            multiprocessors=multiprocessors(target),
            shared_limit=shared_limit(target),
            transposed=self.operator.transposed,
        )


class Gemm(TemplateRule):
    source = "cuda.gemm"
    operators = (Matmul, Conv)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        product = GemmOperands.of(anchor)
        if product is None:
            return []
        seen: Counter[tuple[str, int, int, int]] = Counter()
        chosen = []
        for tiling in tilings(product.problem(kernel, target)):
            shape = (tiling.math, tiling.rows, tiling.columns, tiling.slices)
            seen[shape] += 1
            if seen[shape] <= _VARIANTS_OF_A_TILE:
                chosen.append(tiling.settings)
        return chosen[:_TRIED]

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        product, tiling = GemmOperands.of(anchor), Tiling(**settings)
        assert product is not None
        problem, operator = product.problem(kernel, target), product.operator
        fits = tiling.shared_bytes(problem) <= problem.shared_limit
        if not fits or tiling.math not in (*problem.maths, "fma"):
            raise ValueError(f"the target cannot run {tiling}")
        source = CudaSource(kernel, anchor.result, widest_vector(kernel, product.columns))
        source.operands(left=product.left, right=product.right)
        source.sizes(rows=product.rows, batches=product.batches)
        source.macros(AND_TENSOR_MAPS=", &map0, &map1" if tiling.tma else "")
        overlapping = False
        if isinstance(operator, Conv):
            describe_window(source, operator, product.left, anchor.result)
            channels = extents.plain(product.right.shape[3])
            source.constants(CHANNELS=channels)
            # With few channels one load covers neighbouring pixels, which the next row wants too.
            overlapping = channels * problem.element_bytes < 128
        source.constants(
            N=product.columns,
            K=product.depth,
            GROUPS=product.groups,
            BATCHED=not extents.is_one(product.batches),
            CONSTANT_RIGHT=operator.constant_right,
            OVERLAPPING=overlapping,
            TILE_M=tiling.rows,
            TILE_N=tiling.columns,
            STAGES=tiling.stages,
            SPLIT=tiling.split,
            SLICES=tiling.slices,
            TRANSPOSED=operator.transposed,
            THREADS=tiling.threads,
            RESIDENT=tiling.resident(problem),
            BUFFER_BYTES=tiling.buffer_bytes(problem),
            EPILOGUE_BATCH=max(
                1, min(8 if source.row_bytes else 4, 128 // max(source.row_bytes, 1))
            ),
        )
        across = extents.ceil_div(product.columns, tiling.columns) * product.groups * tiling.split
        blocks = product.batches * extents.ceil_div(product.rows, tiling.rows) * across
        return source.launch(
            "gemm",
            target,
            blocks,
            tiling.threads + 32 * tiling.tma,
            tiling.shared_bytes(problem),
            tiling.split,
            _tensor_maps(product, tiling, problem.element_bytes) if tiling.tma else (),
            _wgmma_macros(tiling.columns, str(product.left.dtype))
            if tiling.math == "wgmma"
            else {},
            _headers(tiling, operator),
        )


def _headers(tiling: Tiling, operator: Matmul | Conv) -> list[str]:
    """The files of `kernels/gemm/` that make up this kernel, each after those that it uses."""
    left = "left_image" if isinstance(operator, Conv) else "left_matrix"
    loader = ["load_tma"] if tiling.tma else [left, "load_async"]
    names = ["tile", "epilogue", *loader, *_MAINLOOPS[tiling.math, tiling.tma]]
    return [f"gemm/{name}.cuh" for name in names]


def _tensor_maps(product: GemmOperands, tiling: Tiling, element_bytes: int) -> list[TensorMap]:
    rows = product.rows if extents.is_static(product.rows) else tirx.max(product.rows, 1)
    sides = ((product.left, rows, tiling.rows), (product.right, product.columns, tiling.columns))
    stride, box = product.depth * element_bytes, 128 // element_bytes
    return [
        TensorMap(buffer, [product.depth, length], [stride], [box, tile], swizzle_bytes=128)
        for buffer, length, tile in sides
    ]


def _wgmma_macros(columns: int, dtype: str) -> dict[str, str]:
    count, operands = columns // 2, {"float16": "f16.f16", "bfloat16": "bf16.bf16"}[dtype]
    registers = ", ".join(f"%{index}" for index in range(count))
    return {
        "WGMMA_INSTRUCTION": f'"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{operands} '
        f'{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"',
        "WGMMA_SUMS": ", ".join(f'"+f"(sums[{index}])' for index in range(count)),
    }


def is_tiling(kernel: FusedKernel, target: Target, settings: Settings) -> bool:
    """A product lists only its likeliest tilings, and any number of stages that fits will do."""
    anchor = find_anchor(kernel)
    operands = GemmOperands.of(anchor) if anchor else None
    if operands is None:
        return False
    problem, tiling = operands.problem(kernel, target), Tiling(**settings)
    return tiling.shared_bytes(problem) <= problem.shared_limit and any(
        replace(each, stages=tiling.stages) == tiling for each in tilings(problem)
    )
