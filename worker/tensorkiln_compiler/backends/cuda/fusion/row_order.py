"""Multiplies rows where they lie, and reorders the result instead.

`nn.MultiheadAttention` puts the sequence before the batch for its products, and back again after
them. Once both transposes are on the same side of a product, they cancel.
"""

from __future__ import annotations

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import ELEMENTWISE, Graph, Node, inverse, permutation
from tensorkiln_compiler.passes.views import merged_runs, trace_view


def multiply_in_memory_order(graph: Graph, node: Node) -> Node | None:
    if node.op != "matmul" or node.inputs[1].array is None or node.inputs[1].rank != 2:
        return None
    left, weights = node.inputs
    view, depth = trace_view(left), left.shape[-1]
    if (
        left.rank < 2
        or view.scale != 1
        or not extents.equal(view.offset, 0)
        or not view.stride(-1, 1)
    ):
        return None
    runs = merged_runs([run for axis in view.axes[:-1] for run in axis])
    order: list[int] = []
    for _ in runs:
        stride = extents.product([depth, *(runs[place][0] for place in order)])
        found = [
            n for n, run in enumerate(runs) if n not in order and extents.equal(run[1], stride)
        ]
        order = found[:1] + order
    is_whole = extents.equal(extents.product(left.shape), extents.product(view.base.shape))
    if len(order) < len(runs) or order == sorted(order) or not is_whole:
        return None
    rows = graph.reshape(view.base, [*(runs[place][0] for place in order), depth])
    product = graph.like(node, [rows, weights])
    return graph.reshape(graph.permute(product, [*inverse(order), len(order)]), node.shape)


def finish_before_reordering(graph: Graph, node: Node) -> Node | None:
    """A bias or a cast goes back to the product, before its rows are reordered and flattened."""
    flat, *others = node.inputs
    if node.op not in ELEMENTWISE or flat.op != "reshape" or flat.inputs[0].op != "permute_dims":
        return None
    moved = flat.inputs[0]
    keeps_rows = permutation(moved)[-1] == moved.rank - 1 and extents.same_shape(
        moved.shape[-1:], flat.shape[-1:]
    )
    if not keeps_rows or any(each.rank > 1 for each in others) or not flat.only_user:
        return None
    if not extents.same_shape(flat.shape, node.shape):
        return None
    finished = graph.like(node, [moved.inputs[0], *others])
    return graph.reshape(graph.permute(finished, permutation(moved)), node.shape)
