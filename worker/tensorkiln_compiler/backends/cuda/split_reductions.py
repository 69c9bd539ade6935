"""Gives a GPU many rows to reduce at once, where the model asks for one number."""

from __future__ import annotations

import math

from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node

# A block of threads takes each row, so a row must have work for one.
_SHORTEST_ROW, _USUAL_ROW = 64, 4096
# Up to here the one block that takes a whole reduction is as fast as two launches.
_SMALL = 1 << 14


def split_reductions(graph: Graph, node: Node) -> Node | None:
    if node.op not in ("sum", "min", "max", "mean") or not all(map(extents.is_one, node.shape)):
        return None
    source = node.inputs[0]
    if source.op == node.op or (length := _row_length(source.shape)) is None:
        return None
    reduce = getattr(relax.op, node.op)
    count = extents.simplify(extents.product(source.shape) // length)
    rows = graph.call(reduce, graph.reshape(source, [count, length]), [1])
    return graph.reshape(graph.call(reduce, rows), node.shape)


def _row_length(shape: list[extents.Extent]) -> int | None:
    """A divisor of the last sizes that are known."""
    known = []
    for size in reversed(shape):
        if not extents.is_static(size):
            break
        known.append(int(size))
    count = math.prod(known)
    if len(known) == len(shape) and count <= _SMALL:
        return None
    lengths = range(min(count, _USUAL_ROW), _SHORTEST_ROW - 1, -1)
    return next((length for length in lengths if count % length == 0), None)
