"""Products of 1 to 16 rows with constant weights, by `kernels/few_rows.cu`.

Where the number of rows is symbolic, a tiled product takes any call that has more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda import preparation
from tensorkiln_compiler.backends.cuda.gemm import Gemm
from tensorkiln_compiler.backends.cuda.gemm_estimate import tilings
from tensorkiln_compiler.backends.cuda.gemm_operands import GemmOperands
from tensorkiln_compiler.backends.cuda.rule import TemplateRule, shared_limit
from tensorkiln_compiler.backends.cuda.source import (
    CudaSource,
    multiprocessors,
    oldest_architecture,
)
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, only_if
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import FusedMatmul, Matmul
from tensorkiln_compiler.schedules.candidate import Settings

MOST_ROWS = 16
_THREADS, _HELD_BYTES, _RING_BYTES = 256, 32 << 10, 66 << 10
# What the tiled product is chosen for: a part of a prompt.
_MANY_ROWS = 256


def has_few_rows_kernel(target: Target, dtype: str, packed: bool) -> bool:
    return oldest_architecture(target) >= 80 and (packed or dtype in HALVES)


class FewRows(TemplateRule):
    source = "cuda.few_rows"
    operators = (Matmul, FusedMatmul)

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        product, packed = GemmOperands.of(anchor), "unpacked" in anchor.roles
        if product is None or not has_few_rows_kernel(target, str(product.left.dtype), packed):
            return []
        is_layer = product.is_plain and product.transposed and product.operator.constant_right
        if not is_layer or not 0 < kernel.size(product.rows) <= MOST_ROWS:
            return []
        count = math.ceil(product.columns / _width(anchor, product, target))
        # The most tiles for a block that still leave most multiprocessors a block.
        best = next((n for n in (8, 4, 2) if count / n >= 0.9 * multiprocessors(target)), 1)
        others = sorted((1, 2, 4, 8), key=lambda tiles: abs(math.log(tiles / best)))
        return [{"tiles": tiles} for tiles in others]

    def launches(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> list[Launch]:
        product = GemmOperands.of(anchor)
        assert product is not None
        rows, few = product.rows, self.launch(kernel, anchor, target, settings)
        launches = only_if(rows > _held(product), preparation.normed(kernel, anchor, target))
        launches += only_if(rows <= MOST_ROWS, [few])
        if extents.is_static(rows):
            return launches
        tiling = tilings(replace(product.problem(kernel, target), rows=_MANY_ROWS))[0]
        tiled = Gemm().launch(kernel, anchor, target, tiling.settings)
        unpacked = preparation.unpacked(kernel, anchor, target)
        return launches + only_if(rows > MOST_ROWS, [*unpacked, tiled])

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        product, norm = GemmOperands.of(anchor), getattr(anchor.operator, "norm", ())
        assert product is not None
        tiles, width, held = settings["tiles"], _width(anchor, product, target), _held(product)
        workspace = [product.left] if norm else []
        source = CudaSource(kernel, product.anchors, 1, workspace=workspace)
        product.describe(source)
        source.types(Left=product.left)
        given = anchor.operands("first")[0] if norm else product.left
        source.pointers(left=product.left, source=given)
        source.macros(NORMED=int(bool(norm)))
        if norm:
            affine = anchor.operands("normed")[1:]
            source.pointers(scale=affine[0], shift=affine[-1])
        epsilon, centred = norm or (0, False)
        most = product.rows if extents.is_static(product.rows) else MOST_ROWS
        source.constants(EPSILON=float(epsilon), CENTRED=bool(centred), MOST_ROWS=most)
        source.constants(THREADS=_THREADS, TILES=tiles, WIDTH=width, HELD=held)
        source.constants(HELD_PITCH=_pitch(product) // product.element_bytes)
        is_packed, count = "unpacked" in anchor.roles, math.ceil(product.columns / width)
        if is_packed:
            _describe_packing(source, anchor, str(product.left.dtype))
        else:
            source.pointers(right=product.right)
        step_bytes, blocks = 512 if is_packed else 128 * width, math.ceil(count / tiles)
        parts = _THREADS // 32 // tiles * 16 * (tiles * width + 4) * 4
        shared = parts + held * _pitch(product) + 16
        slot, step = step_bytes * _THREADS // 32, 64
        if is_packed:
            assert isinstance(anchor.operator, FusedMatmul)
            scales = preparation.packed_weights(anchor)[1 : anchor.operator.packing[2]]
            slot += sum(_THREADS * np.dtype(str(each.dtype)).itemsize for each in scales) + 16
            step = 128 // anchor.operator.packing[0]
        turns = math.ceil(product.depth / step / (_THREADS // 32 // tiles))
        ring = min(turns, min(_RING_BYTES, shared_limit(target) - shared) // slot)
        ring -= ring % 2 * (6 < ring < turns)
        source.constants(RING=ring)
        shared += ring * slot
        weights = f"few_rows/{'packed' if is_packed else 'dense'}.cuh"
        headers = ["pairs.cuh", "few_rows/rows.cuh", weights]
        return source.launch("few_rows", target, blocks, _THREADS, shared, headers=headers)


def _width(anchor: Anchor, product: GemmOperands, target: Target) -> int:
    if "unpacked" in anchor.roles:
        return 32
    return 8 if not product.pairing and product.columns / 8 <= multiprocessors(target) else 16


def _pitch(product: GemmOperands) -> int:
    """Of a row in shared memory. The two rows that are read at once lie in different banks."""
    return math.ceil(product.depth * product.element_bytes / 128) * 128 + 64


def _held(product: GemmOperands) -> int:
    most = product.rows if extents.is_static(product.rows) else MOST_ROWS
    return int(min(most, _HELD_BYTES // _pitch(product)))


def _describe_packing(source: CudaSource, anchor: Anchor, dtype: str) -> None:
    words, scales, zeros = preparation.packed_weights(anchor)
    source.pointers(words=words, scales=scales, zeros=zeros)
    source.types(Scale=scales, Zero=zeros, Half=dtype if dtype in HALVES else "bfloat16")
    source.constants(**preparation.packing_constants(anchor))
    source.constants(FRACTION=10 if dtype == "float16" else 7)
    source.macros(SPLIT_ROWS=int(dtype not in HALVES))
