"""Gives the products of quantized models to CUDA's fp16 kernels. Every result stays exact.

fp16 holds every integer up to 2048, and the kernels add in fp32, which holds those up to 2^24.
"""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.passes.integer_ranges import EXACT_IN_FP32, magnitude

_EXACT_IN_FP16 = 2048
_DIGIT = 16


def float_integers(graph: Graph, node: Node) -> Node | None:
    if node.op not in ("matmul", "nn.conv2d") or node.dtype != "int32":
        return None
    source, weights = node.inputs[0], node.inputs[1].array
    if weights is None or not weights.size or max(map(magnitude, node.inputs)) > _EXACT_IN_FP16:
        return None
    if node.op == "matmul" and min(weights.ndim, source.rank) < 2:
        return None
    if node.op == "nn.conv2d" and node.attrs.kernel_layout != "OIHW":
        return None
    summed = (-2,) if node.op == "matmul" else (1, 2, 3)

    def is_exact(part: np.ndarray) -> bool:
        return bool(np.abs(part).sum(summed).max() * magnitude(source) <= EXACT_IN_FP32)

    whole = weights.astype("int64")
    # A sum that could grow too large is taken for each digit of the weights.
    high = (whole + _DIGIT // 2) // _DIGIT
    parts = [whole] if is_exact(whole) else [high, whole - high * _DIGIT]
    if not all(map(is_exact, parts)):
        return None
    halves = graph.cast(source, "float16")
    first, *rest = (_product(graph, node, halves, part) for part in parts)
    if not rest:
        return first
    shifted = graph.call(relax.op.multiply, first, graph.constant(np.int32(_DIGIT)))
    return graph.call(relax.op.add, shifted, *rest)


def _product(graph: Graph, node: Node, source: Node, weights: np.ndarray) -> Node:
    operands = source, graph.constant(weights.astype("float16"))
    if node.op == "matmul":
        return graph.cast(graph.call(relax.op.matmul, *operands, "float32"), "int32")
    kept = ("strides", "padding", "dilation", "groups", "data_layout", "out_layout")
    options = {name: getattr(node.attrs, name) for name in kept}
    sums = graph.call(relax.op.nn.conv2d, *operands, out_dtype="float32", **options)
    return graph.cast(sums, "int32")
