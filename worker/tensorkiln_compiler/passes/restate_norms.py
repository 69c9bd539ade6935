"""Normalizes a tensor in the layout that it has, as two transposes cost more than the norm."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, inverse, permutation

# So many channels of a pixel stay in registers.
_LONGEST = 512


def norm_in_place(graph: Graph, node: Node) -> Node | None:
    """A layer norm or RMS norm between two transposes that cancel."""
    norm = node.inputs[0]
    if node.op != "permute_dims" or norm.op not in ("nn.layer_norm", "nn.rms_norm"):
        return None
    moved, scale, *shift = norm.inputs
    if moved.op != "permute_dims" or permutation(node) != inverse(permutation(moved)):
        return None
    length, axis, centred = norm.shape[-1], permutation(moved)[-1], norm.op == "nn.layer_norm"
    is_short = extents.is_static(length) and 1 < length <= _LONGEST
    is_last = [int(each) % norm.rank for each in norm.attrs.axes] == [norm.rank - 1]
    if not (is_short and is_last and norm.only_user and norm.dtype in SINGLE_AND_HALVES):
        return None

    def along(parameter: Node) -> Node:
        return graph.reshape(
            graph.cast(parameter, "float32"), [length, *[1] * (norm.rank - axis - 1)]
        )

    x, op = graph.cast(moved.inputs[0], "float32"), relax.op
    if centred:
        x = graph.call(op.subtract, x, graph.call(op.mean, x, [axis], keepdims=True))
    variance = graph.call(op.mean, graph.call(op.multiply, x, x), [axis], keepdims=True)
    epsilon = graph.constant(np.array(norm.attrs.epsilon, "float32"))
    x = graph.call(op.multiply, x, graph.call(op.rsqrt, graph.call(op.add, variance, epsilon)))
    if not centred or norm.attrs.scale:
        x = graph.call(op.multiply, x, along(scale))
    if centred and norm.attrs.center:
        x = graph.call(op.add, x, along(shift[0]))
    return graph.cast(x, node.dtype)
