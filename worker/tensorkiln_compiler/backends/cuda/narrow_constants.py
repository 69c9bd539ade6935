"""Stores constants in fewer bits where that loses nothing."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.graph import Graph, Node


def narrow_indices(graph: Graph, node: Node) -> Node | None:
    """A card takes two instructions for each step of arithmetic in 64 bits."""
    indices = node.inputs[-1].array
    if node.op != "take" or not isinstance(indices, np.ndarray) or indices.dtype != "int64":
        return None
    if not np.array_equal(narrow := indices.astype("int32"), indices):
        return None
    return graph.like(node, [node.inputs[0], graph.constant(narrow)])


def narrow_biases(graph: Graph, node: Node) -> Node | None:
    """Of a 16-bit layer, as cuBLASLt needs it."""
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
