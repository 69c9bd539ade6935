"""Gives the integer products that no eight-bit kernel takes to CUDA's fp16 kernels.

fp16 holds every integer up to 2048, and the kernels add in fp32, which holds those up to 2^24.
"""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.dtypes import BYTES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.passes.fold_scales import widened
from tensorkiln_compiler.passes.integer_ranges import EXACT_IN_FP32, magnitude
from tensorkiln_compiler.passes.widen_products import (
    PRODUCTS,
    is_read_as_real,
    largest_sum,
    whole_sums,
)

_EXACT_IN_FP16 = 2048
_DIGIT = 16


def float_integers(graph: Graph, node: Node) -> Node | None:
    if node.op not in PRODUCTS or node.dtype != "int32" or node.inputs[0].dtype in BYTES:
        return None
    source, weights = node.inputs[0], node.inputs[1].array
    if weights is None or not weights.size or max(map(magnitude, node.inputs)) > _EXACT_IN_FP16:
        return None
    if min(weights.ndim, source.rank) < 2:
        return None

    def will_do(part: np.ndarray) -> bool:
        return is_read_as_real(node) or largest_sum(node, part) <= EXACT_IN_FP32

    whole = weights.astype("int64")
    # A sum that could grow too large is taken for each digit of the weights.
    high = (whole + _DIGIT // 2) // _DIGIT
    parts = [whole] if will_do(whole) else [high, whole - high * _DIGIT]
    if not all(map(will_do, parts)):
        return None
    halves = graph.cast(source, "float16")
    first, *rest = (
        whole_sums(graph, widened(graph, node, halves, graph.constant(part.astype("float16"))))
        for part in parts
    )
    if not rest:
        return first
    shifted = graph.call(relax.op.multiply, first, graph.constant(np.int32(_DIGIT)))
    return graph.call(relax.op.add, shifted, *rest)
