"""Stores a 16-bit layer's bias in 16 bits where that loses nothing, as cuBLASLt needs it."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.graph import Graph, Node


def narrow_biases(graph: Graph, node: Node) -> Node | None:
    if node.op != "add" or node.inputs[0].op != "dense":
        return None
    product, bias = node.inputs
    dtype = product.inputs[0].dtype
    if not isinstance(bias.array, np.ndarray) or bias.array.size == 1 or dtype not in HALVES:
        return None
    narrow = bias.array.astype(dtype)
    if not np.array_equal(narrow.astype("float32"), bias.array):
        return None
    widened = graph.call(relax.op.astype, graph.constant(narrow), "float32")
    return graph.like(node, [product, widened])
