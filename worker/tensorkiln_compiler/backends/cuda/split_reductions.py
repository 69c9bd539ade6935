"""Shares out a long reduction in float64, which `cuda.reduction` does not take, as two."""

from __future__ import annotations

import math
from itertools import pairwise

from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node

# A block of threads takes each row, so a row must have work for one.
_SHORTEST_ROW, _USUAL_ROW = 64, 4096
# Up to here the one block that takes a whole reduction is as fast as two launches.
_SMALL = 1 << 14
# So many results keep a card busy with a thread each, which should have so many elements to take.
_MANY_RESULTS, _LEAST_EACH, _LONG_AXIS = 1 << 16, 32, 1024


def split_reductions(graph: Graph, node: Node) -> Node | None:
    if node.op not in ("sum", "min", "max", "mean") or node.dtype != "float64":
        return None
    if not all(map(extents.is_one, node.shape)):
        return _split_axis(graph, node)
    source = node.inputs[0]
    if source.op == node.op or (length := _row_length(source.shape)) is None:
        return None
    reduce = getattr(relax.op, node.op)
    count = extents.simplify(extents.product(source.shape) // length)
    rows = graph.call(reduce, graph.reshape(source, [count, length]), [1])
    return graph.reshape(graph.call(reduce, rows), node.shape)


def _split_axis(graph: Graph, node: Node) -> Node | None:
    """First down many adjacent columns, which hold interleaved parts of the long axes."""
    source = node.inputs[0]
    axes = sorted(int(axis) % source.rank for axis in node.attrs.axis or ())
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return None
    cuts = (0, axes[0], axes[-1] + 1, source.rank)
    outer, length, inner = (extents.product(source.shape[a:b]) for a, b in pairwise(cuts))
    if not extents.is_static(length, inner) or length < _LONG_AXIS:
        return None
    results = inner * (outer if extents.is_static(outer) else 1)
    if results * length <= 2 * _SMALL or results * _LEAST_EACH > _MANY_RESULTS:
        return None
    counts = range(min(_MANY_RESULTS // results, length // _LEAST_EACH), 7, -1)
    if (parts := next((count for count in counts if length % count == 0), None)) is None:
        return None
    reduce = getattr(relax.op, node.op)
    columns = graph.call(
        reduce, graph.reshape(source, [outer, length // parts, parts * inner]), [1]
    )
    result = graph.call(reduce, graph.reshape(columns, [outer, parts, inner]), [1])
    return graph.reshape(result, node.shape)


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
