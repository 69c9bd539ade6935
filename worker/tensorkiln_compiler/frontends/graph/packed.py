"""Products with weights that stay packed: a model's own, or those that `weight_precision` makes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.kernels import as_expr
from tensorkiln_compiler.frontends.graph.reductions import matmul
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.graph.wrapping import wrap
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.operators.packed import BlockWeights, PackedMatmul

_BLOCK = 32
# With fewer, padding would take what packing saves.
_LEAST_COLUMNS = 16


def weight_product(x: Value, matrix: Value) -> Value:
    """`matmul`, which rounds a constant matrix if the spec asks for that."""
    graph = current()
    if not (graph.weight_bits and graph.is_outermost and _can_round(x, matrix)):
        return matmul(x, matrix)
    weights = round_weights(matrix.array(), graph.weight_bits)
    graph.traits.rounded[graph.node] = weights
    return packed_product(x, weights)


def _can_round(x: Value, matrix: Value) -> bool:
    if not matrix.is_constant or matrix.rank != 2 or x.dtype != matrix.dtype or not can_pack(x):
        return False
    depth, columns = matrix.array().shape
    return depth >= _BLOCK and columns >= _LEAST_COLUMNS and bool(np.isfinite(matrix.array()).all())


def can_pack(x: Value) -> bool:
    """Only CPUs have a kernel for it."""
    is_fit = x.data is None and x.rank > 1 and x.dtype in SINGLE_AND_HALVES
    return is_fit and not current().on_gpu


def round_weights(matrix: np.ndarray, bits: int) -> BlockWeights:
    """To the nearest step. The largest weight of a block gets the code furthest from zero."""
    (depth, columns), middle = matrix.shape, 2 ** (bits - 1)
    blocks = np.zeros((-(-depth // _BLOCK), _BLOCK, columns), np.float32)
    blocks.reshape(-1, columns)[:depth] = matrix
    low, high = blocks.min(1), blocks.max(1)
    scales = (np.where(-low > high, low, high) / -middle).astype(ml_dtypes.bfloat16)
    blocks /= np.where(scales == 0, 1, scales.astype(np.float32))[:, None]
    np.clip(np.rint(blocks, out=blocks), -middle, middle - 1, out=blocks)
    blocks += middle
    codes = blocks.astype(np.uint8).reshape(-1, columns)
    return BlockWeights(bits, depth, matrix.dtype.name, codes, scales)


def packed_product(x: Value, weights: BlockWeights) -> Value:
    graph, columns = current(), weights.codes.shape[1]
    operator = PackedMatmul(weights.bits, weights.block, columns)
    x = conform(x, [*x.shape[:-1], weights.depth])
    call = graph.blocks.call_te(
        operator.compute,
        *map(as_expr, [x, *map(constant, weights.operands())]),
        primfunc_name_hint=operator.name,
        primfunc_attrs={"op_pattern": operator.fusion},
    )
    return wrap(graph.bind(call), [*x.shape[:-1], columns]).to(x.dtype)
