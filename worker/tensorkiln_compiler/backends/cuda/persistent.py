"""The launch of `kernels/persistent.cu`, and the tensor maps that describe its operands."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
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
    window, line, span = product.window, tiling.line, tiling.span(problem)
    tile_k = line // product.element_bytes
    permuted = product.transposed and product.columns % 32 == 0
    source.constants(TURNS=tiling.turns, CLUSTER=tiling.cluster, PERMUTED=permuted)
    source.constants(LINE=line, SPAN=span)
    has_map = tiling.staged and not problem.narrow_stores
    source.constants(STAGED=tiling.staged)
    source.macros(STORES_BY_TMA=int(has_map), RESULT_MAP="map2" if has_map else "map0")
    if window:
        box = best_box(problem.pixels, problem.strides, tiling.rows)
        source.constants(**{f"BOX_{axis}": side for axis, side in zip("NZYX", box, strict=True)})
        joined = window.joined_taps
        source.constants(RUN=joined * window.channels, TAPS_X=window.taps[2] // joined)
        lefts = [_image_map(part, window, box, line) for part in product.parts]
        down = extents.product(map(extents.ceil_div, [window.images, *window.steps], box))
    else:
        rest, sides = [product.rows, product.batches], [tile_k, tiling.rows, 1]
        lefts = [TensorMap.of_dense(p, [p.shape[-1], *rest], sides, line) for p in product.parts]
        down = extents.product([product.batches, extents.ceil_div(product.rows, tiling.rows)])
    maps = [_right_map(product, tiling, span * permuted)]
    shape = [source.columns, product.rows, product.batches]
    if has_map:
        maps.append(TensorMap.of_dense(source.result, shape, [span, 16, 1]))
    # Warpgroups that take turns each fetch their next tile's residual to L2.
    residuals = product.residuals(source.kernel) * (product.columns % 16 == 0)
    if fetches := tiling.turns and bool(residuals) and not (window or product.pairing):
        maps.append(TensorMap.of_dense(residuals[0], shape, [tiling.columns, tiling.rows, 1]))
    source.macros(FETCHES_RESIDUAL=int(fetches), RESIDUAL_MAP=f"map{len(maps)}")
    maps = product.with_other_maps(source, lefts, maps)
    across = math.ceil(product.columns / tiling.columns) * product.groups
    clusters = extents.as_expression(extents.ceil_div(down, tiling.cluster) * across)
    blocks = tirx.min(clusters, max(problem.multiprocessors // tiling.cluster, 1)) * tiling.cluster
    parts = ["tiles", "rows_image" if window else "rows_matrix", "right", "epilogue"]
    headers = ["pairs.cuh", "wgmma.cuh", *(f"persistent/{name}.cuh" for name in parts)]
    shared = tiling.shared_bytes(problem)
    return source.launch(
        "persistent", target, blocks, 384, shared, tiling.cluster, maps, macros, headers
    )


def _image_map(image: tirx.Var, window: Window, box: tuple[int, ...], line: int) -> TensorMap:
    """Where taps are joined, each pixel's run overlaps those of the pixels after it."""
    joined, (slices, height, width) = window.joined_taps, window.sizes
    shape = [extents.plain(image.shape[-1]), width, height, slices, window.images]
    steps = [1, *reversed(window.strides), 1]
    sides = [line // np.dtype(str(image.dtype)).itemsize, *reversed(box)]
    return TensorMap(
        image,
        [joined * shape[0], *map(at_least_one, [width - joined + 1, *shape[2:]])],
        TensorMap.of_dense(image, shape, sides).byte_strides,
        [side * step for side, step in zip(sides, steps, strict=True)],
        swizzle_bytes=line,
        element_strides=steps,
    )


def _right_map(product: GemmOperands, tiling: Tiling, span: int) -> TensorMap:
    """It reorders each `span` columns, unless that is 0."""
    count, tile_k = product.batches * product.groups, tiling.line // product.element_bytes
    depth, columns, row = product.depth, product.columns, product.depth * product.element_bytes
    if span:
        # Row 8j + 2q + e of a stage is column q * span / 4 + 2j + e.
        shape = [depth, 2, 4, span // 8, at_least_one(count * (columns // span))]
        box = [tile_k, 2, 4, span // 8, tiling.columns // span]
        strides = [row, span // 4 * row, 2 * row, span * row]
        return TensorMap(product.right, shape, strides, box, tiling.line)
    if product.transposed:
        box = [tile_k, tiling.columns, 1]
        return TensorMap.of_dense(product.right, [depth, columns, count], box, tiling.line)
    return TensorMap.of_dense(product.right, [columns, depth, count], [64, tile_k, 1], 128)
