"""Products of 1 to 16 rows with constant weights, by `kernels/few_rows.cu`.

Where the number of rows is symbolic, a tiled product takes any call that has more.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda import preparation
from tensorkiln_compiler.backends.cuda.cache_writes import CacheRows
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
_MOST_TILES, _HELD_BYTES = 8, 32 << 10
# Of the weights that a block has on their way. Alone on a multiprocessor it needs more, unless
# unpacking limits it. Either leaves room for the next kernel to start beside it.
_RING_BYTES, _LONE_RING_BYTES = 66 << 10, 100 << 10
# A multiprocessor runs so many of the kernel's warps at once.
_WARPS = 16
# What the tiled product is chosen for: a part of a prompt.
_MANY_ROWS = 256


def has_few_rows_kernel(target: Target, dtype: str, packed: bool) -> bool:
    return oldest_architecture(target) >= 80 and (packed or dtype in HALVES)


class FewRows(TemplateRule):
    source = "cuda.few_rows"
    operators = (Matmul, FusedMatmul)

    def __init__(self, cached: CacheRows | None = None) -> None:
        """`cached` says which columns of the result it also writes into caches."""
        self._cached = cached

    def settings(self, kernel: FusedKernel, anchor: Anchor, target: Target) -> Sequence[Settings]:
        product, packed = GemmOperands.of(anchor), "unpacked" in anchor.roles
        if product is None or not has_few_rows_kernel(target, str(product.left.dtype), packed):
            return []
        is_layer = product.is_plain and product.transposed and product.operator.constant_right
        if not is_layer or product.is_in_parts or not 0 < kernel.size(product.rows) <= MOST_ROWS:
            return []
        count = math.ceil(product.columns / _width(anchor, product, target))
        each = count / multiprocessors(target)
        usual = _WARPS if packed else _WARPS // 2

        def distance(settings: Settings) -> tuple[int, bool]:
            """From the fewest tiles with which all blocks run at once."""
            fewest = min(math.ceil(each * settings["warps"] / _WARPS), _MOST_TILES)
            return abs(settings["tiles"] - fewest), settings["warps"] != usual

        shapes = itertools.product(range(1, _MOST_TILES + 1), (_WARPS // 2, _WARPS))
        return sorted(({"tiles": tiles, "warps": warps} for tiles, warps in shapes), key=distance)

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
        write = [self._cached.launch(target)] if self._cached else []
        return launches + only_if(rows > MOST_ROWS, [*unpacked, tiled, *write])

    def launch(
        self, kernel: FusedKernel, anchor: Anchor, target: Target, settings: Settings
    ) -> Launch:
        product, norm = GemmOperands.of(anchor), getattr(anchor.operator, "norm", ())
        assert product is not None
        tiles, width, held = settings["tiles"], _width(anchor, product, target), _held(product)
        slices = settings["warps"] // tiles
        threads = 32 * tiles * slices
        cached, others = self._cached, [product.left] if norm else []
        others += [*cached.caches, cached.places] if cached else []
        source = CudaSource(kernel, product.anchors, 1, workspace=others)
        source.macros(EPILOGUE="CachingEpilogue" if cached else "Epilogue")
        if cached:
            source.declarations(*cached.header)
            source.pointers(keys=cached.caches[0], values=cached.caches[1], places=cached.places)
            source.sizes(tokens=cached.places.shape[1])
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
        source.constants(THREADS=threads, TILES=tiles, SLICES=slices, WIDTH=width, HELD=held)
        source.constants(HELD_PITCH=_pitch(product) // product.element_bytes)
        is_packed, count = "unpacked" in anchor.roles, math.ceil(product.columns / width)
        if is_packed:
            _describe_packing(source, anchor, str(product.left.dtype))
        else:
            source.pointers(right=product.right)
        step_bytes, blocks = 512 if is_packed else 128 * width, math.ceil(count / tiles)
        parts = slices * 16 * (tiles * width + 4) * 4
        shared = 4 * threads + held * _pitch(product) + 16
        slot, step = step_bytes * threads // 32, 64
        if is_packed:
            assert isinstance(anchor.operator, FusedMatmul)
            scales = preparation.packed_weights(anchor)[1 : anchor.operator.packing[2]]
            slot += sum(threads * np.dtype(str(each.dtype)).itemsize for each in scales) + 16
            step = 128 // anchor.operator.packing[0]
        turns = math.ceil(product.depth / step / slices)
        is_alone = blocks <= multiprocessors(target) and not is_packed
        room = min(_LONE_RING_BYTES if is_alone else _RING_BYTES, shared_limit(target) - shared)
        ring = min(turns, room // slot)
        ring -= ring % 2 * (6 < ring < turns)
        source.constants(RING=ring, BUFFER_BYTES=max(ring * slot, parts))
        source.constants(RESIDENT=_WARPS // settings["warps"])
        shared += max(ring * slot, parts)
        weights = f"few_rows/{'packed' if is_packed else 'dense'}.cuh"
        headers = [
            "pairs.cuh",
            "few_rows/rows.cuh",
            weights,
            *["few_rows/caches.cuh"] * bool(cached),
        ]
        return source.launch("few_rows", target, blocks, threads, shared, headers=headers)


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
