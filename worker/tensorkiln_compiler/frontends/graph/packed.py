"""Products with weights that stay packed: a model's own, or those that `weight_precision` makes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import apply, conform
from tensorkiln_compiler.frontends.graph.reductions import matmul
from tensorkiln_compiler.frontends.graph.steps import eight_bit_operands, steps_of
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.ir.arrays import in_bands
from tensorkiln_compiler.ir.dtypes import BYTES, SINGLE_AND_HALVES
from tensorkiln_compiler.operators.packed import BlockWeights, PackedMatmul

_BLOCK = 32
_STORED_BLOCKS = (256, 128, 64, 32, 16)
# With fewer, padding would take what packing saves.
_LEAST_COLUMNS = 16


def weight_product(x: Value, matrix: Value) -> Value:
    """`matmul`, which keeps a matrix of steps packed, and rounds another if the spec asks."""
    graph = current()
    if stored := _stored_blocks(x, matrix):
        return packed_product(x, stored)
    is_asked = graph.weight_bits and graph.is_outermost and not graph.is_kept
    if not (is_asked and _can_round(x, matrix)):
        return matmul(x, matrix)
    weights = round_weights(matrix.array(), graph.weight_bits)
    if not np.isfinite(weights.scales).all():
        return matmul(x, matrix)
    graph.traits.rounded[graph.node] = weights
    return packed_product(x, weights)


def _stored_blocks(x: Value, matrix: Value) -> BlockWeights | None:
    """For weights that are quantized, in a product that cannot be made of integers."""
    steps = steps_of(matrix) if matrix.is_constant and matrix.rank == 2 else None
    if steps is None or steps.codes.dtype not in BYTES or eight_bit_operands(x, matrix, -1):
        return None
    codes, (depth, columns) = steps.codes.array(), matrix.array().shape
    least = min(int(codes.min()), 0)
    bits = 4 if int(codes.max()) - least < 16 else 8
    parameters = [np.broadcast_to(each.array(), codes.shape) for each in steps[1:]]
    for block in (size for size in _STORED_BLOCKS if size <= depth and columns >= _LEAST_COLUMNS):
        scales, zeros = firsts = [each[::block] for each in parameters]
        pairs = zip(firsts, parameters, strict=True)
        is_even = all(np.array_equal(a.repeat(block, 0)[:depth], b) for a, b in pairs)
        if is_even and x.dtype == matrix.dtype and can_pack(x, bits, block):
            shifted = np.pad(
                (codes.astype(np.int16) - least).astype(np.uint8), [(0, -depth % block), (0, 0)]
            )
            return BlockWeights(
                bits, depth, x.dtype, shifted, scales, zeros.astype(np.float32) - least
            )
    return None


def _can_round(x: Value, matrix: Value) -> bool:
    is_matrix = matrix.is_constant and matrix.rank == 2 and x.dtype == matrix.dtype
    if not is_matrix or not can_pack(x, current().weight_bits, _BLOCK):
        return False
    depth, columns = matrix.array().shape
    return depth >= _BLOCK and columns >= _LEAST_COLUMNS


def can_pack(x: Value, bits: int, block: int) -> bool:
    graph = current()
    if x.data is not None or x.rank < 2 or x.dtype not in SINGLE_AND_HALVES:
        return False
    # Tensor cores take four words of a column at a time, and rows of whole vectors.
    depth = x.shape[-1]
    suits_gpu = bits >= 4 and block * bits % 128 == 0 and isinstance(depth, int) and depth % 8 == 0
    return "packed_product" in graph.whole and (suits_gpu or not graph.on_gpu)


def round_weights(matrix: np.ndarray, bits: int) -> BlockWeights:
    """To the nearest step. The largest weight of a block gets the code furthest from zero."""
    (depth, columns), middle = matrix.shape, 2 ** (bits - 1)
    count = -(-depth // _BLOCK)
    codes = np.empty((count * _BLOCK, columns), np.uint8)
    scales = np.empty((count, columns), ml_dtypes.bfloat16)

    def round_columns(band: slice) -> None:
        blocks = np.zeros((count, _BLOCK, scales[:, band].shape[1]), np.float32)
        blocks.reshape(len(codes), -1)[:depth] = matrix[:, band]
        low, high = blocks.min(1), blocks.max(1)
        steps = scales[:, band] = (np.where(-low > high, low, high) / -middle).astype(scales.dtype)
        with np.errstate(invalid="ignore"):
            blocks /= np.where(steps == 0, 1, steps.astype(np.float32))[:, None]
            np.clip(np.rint(blocks, out=blocks), -middle, middle - 1, out=blocks)
            blocks += middle
            codes[:, band] = blocks.reshape(len(codes), -1)

    in_bands(round_columns, columns)
    return BlockWeights(bits, depth, matrix.dtype.name, codes, scales)


def packed_product(x: Value, weights: BlockWeights) -> Value:
    columns, x = weights.codes.shape[1], conform(x, [*x.shape[:-1], weights.depth])
    operator, operands = PackedMatmul(weights.bits, weights.block, columns), weights.operands()
    return apply(operator, [x, *map(constant, operands)], [*x.shape[:-1], columns]).to(x.dtype)
