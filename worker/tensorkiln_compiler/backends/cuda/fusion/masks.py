"""Reads the spans of a mask from the comparisons of positions that it is built of.

A causal or sliding mask is then never written out. Any other has its spans found on the device.
"""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.ir.replaceable import is_uniform

# For `key OP limit`: whether that bounds the keys from above, and what to add to the limit.
_BOUNDS = {
    "less": (True, 0),
    "less_equal": (True, 1),
    "greater": (False, 1),
    "greater_equal": (False, 0),
}
_MIRRORED = dict(zip(_BOUNDS, ("greater", "greater_equal", "less", "less_equal"), strict=True))
_LONGEST = 2**31 - 1

Interval = tuple[Node, Node]
"""The first key that is seen and the place after the last, as int64 with a last size of 1."""


def drop_true_mask(graph: Graph, node: Node) -> Node | None:
    """transformers makes one where it is given none."""
    if (
        node.op != "where"
        or node.inputs[0].array is None
        or not is_uniform(node.inputs[0].array, 1)
    ):
        return None
    return node.inputs[1] if extents.same_shape(node.inputs[1].shape, node.shape) else None


def spans_from_positions(graph: Graph, mask: Node) -> Node | None:
    found = _interval(graph, mask, mask.shape[-1])
    if found is None:
        return None
    # Each becomes one of the four numbers of a span.
    first, end = (
        graph.call(
            relax.op.multiply, graph.call(relax.op.clip, bound, 0, _LONGEST), graph.constant(row)
        )
        for bound, row in zip(found, np.eye(2, 4, dtype="int64"), strict=True)
    )
    plain = graph.call(relax.op.add, first, graph.constant(np.array([0, 0, 1, 1], "int64")))
    spans = graph.cast(graph.call(relax.op.add, plain, end), "int32")
    return graph.reshape(spans, [1] * (4 - spans.rank) + spans.shape) if spans.has_shape else None


def _interval(graph: Graph, mask: Node, keys: extents.Extent) -> Interval | None:
    everything = graph.constant(np.zeros(1, "int64")), graph.constant(np.full(1, _LONGEST, "int64"))
    if isinstance(mask.array, np.ndarray):
        return everything if mask.array.all() else _constant_interval(graph, mask.array, keys)
    if not mask.inputs or not all(each.has_shape for each in mask.inputs):
        return None
    source = mask.inputs[0]
    adds_axes = mask.op == "reshape" and extents.same_shape(
        [1] * (mask.rank - source.rank) + source.shape, mask.shape
    )
    if mask.op == "broadcast_to" or adds_axes:
        return _interval(graph, source, keys)
    if mask.op in ("logical_and", "bitwise_and"):
        left, right = (_interval(graph, each, keys) for each in mask.inputs)
        if left is None or right is None:
            return None
        first = graph.call(relax.op.maximum, left[0], right[0])
        return first, graph.call(relax.op.minimum, left[1], right[1])
    if mask.op not in _BOUNDS or source.dtype != "int64":
        return None
    for (places, limit), op in ((mask.inputs, mask.op), (mask.inputs[::-1], _MIRRORED[mask.op])):
        start = _first_position(places, keys)
        if start is not None and all(map(extents.is_one, limit.shape[-1:])):
            is_end, more = _BOUNDS[op]
            # Clipped first, so that the sum cannot overflow.
            limit = graph.call(relax.op.clip, limit, -(2**62), 2**62)
            bound = graph.call(
                relax.op.add, limit, graph.constant(np.full(1, more - start, "int64"))
            )
            return (everything[0], bound) if is_end else (bound, everything[1])
    return None


def _constant_interval(graph: Graph, mask: np.ndarray, keys: extents.Extent) -> Interval | None:
    if not mask.ndim or not extents.equal(mask.shape[-1], keys):
        return None
    first, count = mask.argmax(-1, keepdims=True), mask.sum(-1, keepdims=True)
    end = np.where(count, keys - mask[..., ::-1].argmax(-1, keepdims=True), 0)
    return (graph.constant(first), graph.constant(end)) if (end - first == count).all() else None


def _first_position(node: Node, keys: extents.Extent) -> int | None:
    """If the node counts the keys up along its last axis, the number that it starts from."""
    if not extents.same_shape(node.shape, [1] * (node.rank - 1) + [keys]):
        return None
    if isinstance(node.array, np.ndarray):
        counted = node.array.ravel()
        return int(counted[0]) if counted.size and (np.diff(counted) == 1).all() else None
    if node.op == "reshape":
        return _first_position(node.inputs[0], keys) if node.inputs[0].has_shape else None
    is_count = (
        node.op == "call_tir" and node.expression.args[0].name_hint.rstrip("0123456789") == "arange"
    )
    return 0 if is_count and not node.inputs else None
