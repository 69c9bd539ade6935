"""Finds the memory behind attention's queries, keys and values, for kernels to read in place."""

from __future__ import annotations

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators.spans import Heads
from tensorkiln_compiler.passes.views import merged_runs, through_broadcasts, trace_view


def locate(graph: Graph, node: Node, scalable: bool = False) -> tuple[Node, Heads, float]:
    """For `[batch, heads, length, depth]`: a tensor, where in it that is, and a factor.

    The tensor is the node itself if nothing behind it is laid out as a kernel needs.
    """
    view, (batch, heads, length, depth) = trace_view(node, through_broadcasts), node.shape
    runs = merged_runs(view.axes[1])
    runs = runs[:-1] if runs and extents.equal(runs[-1][1], 0) else runs
    number, step = runs[0] if runs else (1, depth)
    size = extents.product(view.base.shape)
    fits = len(runs) < 2 and view.stride(3, 1) and extents.is_static(number, view.offset)
    if fits and (scalable or view.scale == 1):
        width = extents.simplify(size // extents.product([batch, length]))
        width = width if extents.is_static(width) else view.base.shape[-1]
        layouts = [
            ([batch, length, width], width, depth),
            ([batch, number, length, depth], depth, None),
        ]
        for shape, row, head in layouts:
            head = extents.product(shape[2:]) if head is None else head
            is_inside = extents.is_static(row) and row % 8 == 0 and view.offset % depth == 0
            if (
                is_inside
                and view.offset + (number if len(shape) == 3 else 1) * depth <= row
                and extents.equal(extents.product(shape), size)
                and (number == 1 or extents.equal(step, head))
                and view.stride(2, row)
                and view.stride(0, extents.product(shape[1:]))
            ):
                place = Heads(0, view.offset // depth, number, depth, len(shape) == 4)
                return _reshaped(graph, view.base, shape), place, view.scale
    return node, Heads(0, 0, heads, depth, True), 1.0


def by_position(graph: Graph, node: Node) -> tuple[Node, int]:
    """A tensor `[batch, length, columns]`, and the column where the node's heads begin in it."""
    (batch, heads, length, depth), (source, place, _) = node.shape, locate(graph, node)
    if not place.by_head and place.number == heads:
        return source, place.first * depth
    return graph.reshape(graph.permute(node, [0, 2, 1, 3]), [batch, length, heads * depth]), 0


def _reshaped(graph: Graph, base: Node, shape: list[extents.Extent]) -> Node:
    known = (user for user in base.users if user.op == "reshape")
    same = next((user for user in known if extents.same_shape(user.shape, shape)), None)
    return same or graph.reshape(base, shape)
