"""The launch of `kernels/persistent.cu`, and the tensor maps that describe its operands."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.gemm_operands import GemmOperands, Window
from tensorkiln_compiler.backends.cuda.gemm_space import GemmProblem, Tiling, best_box
from tensorkiln_compiler.backends.cuda.source import CudaSource
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, TensorMap, at_least_one
from tensorkiln_compiler.ir import extents


def persistent_launch(
    source: CudaSource,
    product: GemmOperands,
    problem: GemmProblem,
    tiling: Tiling,
    target: Target,
    macros: Mapping[str, str],
) -> Launch:
    window, tile_k = product.window, 128 // product.element_bytes
    permuted = product.transposed and product.columns % 32 == 0
    source.constants(TURNS=tiling.turns, CLUSTER=tiling.cluster, PERMUTED=permuted)
    source.macros(STAGED=int(tiling.staged), RESULT_MAP="map2" if tiling.staged else "map0")
    if window:
        box = best_box(problem.pixels, problem.strides, tiling.rows)
        source.constants(**{f"BOX_{axis}": side for axis, side in zip("NZYX", box, strict=True)})
        joined = window.joined_taps
        source.constants(RUN=joined * window.channels, TAPS_X=window.taps[2] // joined)
        left = _image_map(product, window, box)
        down = extents.product(map(extents.ceil_div, [window.images, *window.steps], box))
    else:
        shape = [product.depth, product.rows, product.batches]
        left = TensorMap.of_dense(product.left, shape, [tile_k, tiling.rows, 1], 128)
        down = extents.product([product.batches, extents.ceil_div(product.rows, tiling.rows)])
    maps = [left, _right_map(product, tiling, permuted)]
    if tiling.staged:
        shape = [source.columns, product.rows, product.batches]
        maps.append(TensorMap.of_dense(source.result, shape, [32, 16, 1]))
    across = math.ceil(product.columns / tiling.columns) * product.groups
    clusters = extents.as_expression(extents.ceil_div(down, tiling.cluster) * across)
    blocks = tirx.min(clusters, max(problem.multiprocessors // tiling.cluster, 1)) * tiling.cluster
    parts = ["tiles", "rows_image" if window else "rows_matrix", "right", "epilogue"]
    headers = ["pairs.cuh", "wgmma.cuh", *(f"persistent/{name}.cuh" for name in parts)]
    shared = tiling.shared_bytes(problem)
    return source.launch(
        "persistent", target, blocks, 384, shared, tiling.cluster, maps, macros, headers
    )


def _image_map(product: GemmOperands, window: Window, box: tuple[int, ...]) -> TensorMap:
    """Where taps are joined, each pixel's run overlaps those of the pixels after it."""
    joined, (slices, height, width) = window.joined_taps, window.sizes
    shape = [window.channels, width, height, slices, window.images]
    steps = [1, *reversed(window.strides), 1]
    sides = [128 // product.element_bytes, *reversed(box)]
    return TensorMap(
        product.left,
        [joined * window.channels, *map(at_least_one, [width - joined + 1, *shape[2:]])],
        TensorMap.of_dense(product.left, shape, sides).byte_strides,
        [side * step for side, step in zip(sides, steps, strict=True)],
        swizzle_bytes=128,
        element_strides=steps,
    )


def _right_map(product: GemmOperands, tiling: Tiling, permuted: bool) -> TensorMap:
    count, tile_k = product.batches * product.groups, 128 // product.element_bytes
    depth, columns, row = product.depth, product.columns, product.depth * product.element_bytes
    if permuted:
        # Row 8j + 2q + e of a stage is column 8q + 2j + e.
        shape = [depth, 2, 4, 4, at_least_one(count * (columns // 32))]
        box = [tile_k, 2, 4, 4, tiling.columns // 32]
        return TensorMap(product.right, shape, [row, 8 * row, 2 * row, 32 * row], box, 128)
    if product.transposed:
        box = [tile_k, tiling.columns, 1]
        return TensorMap.of_dense(product.right, [depth, columns, count], box, 128)
    return TensorMap.of_dense(product.right, [columns, depth, count], [64, tile_k, 1], 128)
