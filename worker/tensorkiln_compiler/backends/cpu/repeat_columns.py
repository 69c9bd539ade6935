"""Nearest-neighbour upsampling along memory as a formula, which needs no gather."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node


def repeat_columns(graph: Graph, node: Node) -> Node | None:
    if node.op != "take" or node.attrs.axis is None or not node.inputs[0].has_shape:
        return None
    source, places = node.inputs[0], node.inputs[1].array
    if node.attrs.axis % source.rank != source.rank - 1 or not isinstance(places, np.ndarray):
        return None
    if not extents.is_static(length := source.shape[-1]) or not 0 < 2 * length <= places.size:
        return None
    times = places.size // length
    if not np.array_equal(places, np.arange(length).repeat(times)):
        return None
    return graph.call(relax.op.repeat, source, times, source.rank - 1)
