"""Stores constants in fewer bits where that loses nothing."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators.layout import TakeEvenly


def narrow_indices(graph: Graph, node: Node) -> Node | None:
    """Evenly spaced ones need no table. In 64 bits, each step of arithmetic takes two."""
    indices = node.inputs[-1].array
    if node.op != "take" or not isinstance(indices, np.ndarray) or indices.dtype != "int64":
        return None
    if not indices.size:
        return None
    source, first = node.inputs[0], int(indices.flat[0])
    steps = [
        int(np.diff(indices, axis=a).flat[0]) if n > 1 else 0 for a, n in enumerate(indices.shape)
    ]
    is_even = np.array_equal(indices, first + np.tensordot(steps, np.indices(indices.shape), 1))
    if is_even and node.attrs.axis is not None and min(steps, default=0) >= 0:
        axis = int(node.attrs.axis) % source.rank
        length = source.shape[axis]
        if extents.is_static(length) and first >= 0 and indices.max() < length:
            operator = TakeEvenly(axis, first, steps, indices.shape)
            return graph.apply(operator, [source], node.shape, node.dtype)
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
