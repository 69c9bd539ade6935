"""Undoes the cutting of a tensor into parts that are only stacked again, as complex ones are."""

from __future__ import annotations

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.passes.views import merged_runs, trace_view


def rejoin_slices(graph: Graph, node: Node) -> Node | None:
    if node.op != "concat" or not all(map(extents.is_one, node.shape[: node.attrs.axis])):
        return None
    base, start = trace_view(node.inputs[0]).base, 0
    for part in node.inputs:
        view = trace_view(part)
        runs = merged_runs([run for axis in view.axes for run in axis])
        is_next = view.base is base and view.scale == 1 and extents.equal(view.offset, start)
        if not is_next or len(runs) != 1 or not extents.is_one(runs[0][1]):
            return None
        start += extents.product(part.shape)
    is_whole = extents.equal(start, extents.product(base.shape))
    return graph.reshape(base, node.shape) if is_whole else None
