"""Moves transposes and reshapes towards the outputs, where they meet and cancel.

Each convolution is wrapped in a pair of transposes (`use_channels_last`); sinking them leaves the
whole network channels-last. Sinking reshapes brings a product next to its bias, activation and
residual, so that they fuse.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.graph import (
    ELEMENTWISE,
    Graph,
    Node,
    inverse,
    permutation,
    reduced_axes,
)
from tensorkiln_compiler.passes.simplify_views import keeps_order

TO_NHWC, TO_NCHW, TO_NDHWC = [0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 3, 4, 1]
_REDUCTIONS = {"mean": relax.op.mean, "sum": relax.op.sum, "max": relax.op.max, "min": relax.op.min}


def sink_permute(graph: Graph, node: Node) -> Node | None:
    moved = next((n for n in node.inputs if n.op == "permute_dims"), None)
    if moved is None:
        return None
    axes, source = permutation(moved), moved.inputs[0]
    if node.op == "reshape":
        return _reshape_first(graph, node, source, axes)
    if node.op in _REDUCTIONS:
        return _reduce_first(graph, node, source, axes)
    if node.op == "strided_slice":
        _, sliced, *bounds = node.expression.args
        along = [axes[int(axis.value)] for axis in sliced.fields]
        inner = graph.call(
            relax.op.strided_slice, source, along, *bounds, assume_inbound=node.attrs.assume_inbound
        )
    elif node.op == "nn.pad" and node.attrs.pad_mode == "constant":
        widths = [
            node.attrs.pad_width[2 * axis + side] for axis in inverse(axes) for side in (0, 1)
        ]
        inner = graph.call(relax.op.nn.pad, source, widths, "constant", node.attrs.pad_value)
    elif (node.op in ELEMENTWISE or node.op == "concat") and moved.rank == node.rank:
        inputs = [_unpermuted(graph, item, axes, node.op == "concat") for item in node.inputs]
        found = [item for item in inputs if item is not None]
        if len(found) < len(inputs):
            return None
        if node.op == "concat":
            inner = graph.call(relax.op.concat, found, axes[node.attrs.axis])
        else:
            inner = graph.like(node, found)
    else:
        return None
    return graph.permute(inner, axes) if inner.has_shape else None


def sink_reshape(graph: Graph, node: Node) -> Node | None:
    if node.op == "matmul":
        return _multiply_first(graph, node)
    if node.op not in ELEMENTWISE:
        return None
    for item in node.inputs:
        if item.op != "reshape" or not extents.same_shape(item.shape, node.shape):
            continue
        source = item.inputs[0]
        if not (source.op in ELEMENTWISE or source.op == "matmul" or source.operator):
            continue
        # Only the operand that is computed last can take this node as its epilogue.
        rivals = [other for other in node.inputs if other.depth >= item.depth]
        if any(other.op != "reshape" or other.depth > item.depth for other in rivals):
            continue
        inputs = [_unreshaped(graph, other, node, source) for other in node.inputs]
        found = [other for other in inputs if other is not None]
        if len(found) == len(inputs):
            return graph.reshape(graph.like(node, found), node.shape)
    return None


def _unpermuted(graph: Graph, node: Node, axes: list[int], whole: bool) -> Node | None:
    """The operand as it would be before the transpose, where that costs no kernel."""
    if node.op == "permute_dims" and permutation(node) == axes:
        return node.inputs[0]
    if not whole and all(map(extents.is_one, node.shape)):
        return graph.reshape(node, [])
    aligned = graph.reshape(node, [1] * (len(axes) - node.rank) + node.shape)
    if aligned.array is not None:
        return graph.permute(aligned, inverse(axes))
    if keeps_order(aligned, inverse(axes)):
        return graph.reshape(aligned, [aligned.shape[axis] for axis in inverse(axes)])
    return None


def _unreshaped(graph: Graph, node: Node, result: Node, source: Node) -> Node | None:
    if all(map(extents.is_one, node.shape)):
        return graph.reshape(node, [])
    if extents.same_shape(node.shape, result.shape):
        return graph.reshape(node, source.shape)
    is_row = all(map(extents.is_one, node.shape[:-1]))
    if is_row and source.rank and extents.equal(source.shape[-1], result.shape[-1]):
        return graph.reshape(node, node.shape[-1:])
    # As the scales of channels, after an operator that took each image as a row.
    sizes = [1] * (result.rank - node.rank) + node.shape
    while sizes and extents.is_one(sizes[-1]):
        sizes.pop()
    leading = len(sizes)
    if node.array is None or leading >= source.rank:
        return None
    if not extents.same_shape(source.shape[:leading], result.shape[:leading]):
        return None
    return graph.reshape(node, sizes + [1] * (source.rank - leading))


def _multiply_first(graph: Graph, node: Node) -> Node | None:
    """Undoes the flattening of batch axes that exporters put around a product."""
    left, right = node.inputs
    if left.op != "reshape" or left.rank < 2 or left.inputs[0].rank <= left.rank:
        return None
    rows = left.inputs[0]
    pooled = extents.is_one(rows.shape[-2])  # The reshape after a classifier would be a copy.
    if right.rank == 2 and extents.equal(rows.shape[-1], left.shape[-1]) and not pooled:
        return graph.reshape(graph.like(node, [rows, right]), node.shape)
    keeps_matrices = right.rank > 2 and extents.same_shape(rows.shape[-2:], left.shape[-2:])
    if keeps_matrices and extents.same_shape(left.shape[:-2], right.shape[:-2]):
        columns = graph.reshape(right, rows.shape[:-2] + right.shape[-2:])
        return graph.reshape(graph.like(node, [rows, columns]), node.shape)
    return None


def _reduce_first(graph: Graph, node: Node, source: Node, axes: list[int]) -> Node:
    gone = [axes[axis] for axis in reduced_axes(node)]
    inner = graph.call(_REDUCTIONS[node.op], source, sorted(gone), node.attrs.keepdims)
    if not node.attrs.keepdims:
        kept = [axis for axis in axes if axis not in gone]
        axes = [sorted(kept).index(axis) for axis in kept]
    return graph.permute(inner, axes)


def _reshape_first(graph: Graph, node: Node, source: Node, axes: list[int]) -> Node | None:
    """Swaps a transpose with a reshape that merges only axes which lie together in memory."""
    if keeps_order(source, axes):
        return graph.reshape(source, node.shape)
    axes = [axis for axis in axes if not extents.is_one(source.shape[axis])]
    groups = _match_axes([source.shape[axis] for axis in axes], node.shape)
    if groups is None:
        return None
    in_memory = sorted(axes)
    places: dict[int, float] = {}
    for old, new in groups:
        run = [in_memory.index(axes[position]) for position in old]
        if run != list(range(run[0], run[0] + len(run))):
            return None
        places.update(dict.fromkeys(new, run[0]))
    order = sorted(range(node.rank), key=lambda axis: places.get(axis, -1))
    return graph.permute(graph.reshape(source, [node.shape[a] for a in order]), inverse(order))


def _match_axes(old: Sequence[Extent], new: Sequence[Extent]) -> list[tuple[range, range]] | None:
    """Pairs the shortest runs of axes of two shapes that hold equally many elements."""
    groups, i, j = [], 0, 0
    while i < len(old):
        while j < len(new) and extents.is_one(new[j]):
            j += 1
        ends = (
            (a, b)
            for a in range(i + 1, len(old) + 1)
            for b in range(j + 1, len(new) + 1)
            if extents.equal(extents.product(old[i:a]), extents.product(new[j:b]))
        )
        end = next(ends, None)
        if end is None:
            return None
        groups.append((range(i, end[0]), range(j, end[1])))
        i, j = end
    return groups if all(map(extents.is_one, new[j:])) else None
