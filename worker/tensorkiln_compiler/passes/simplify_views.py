"""Gives views one spelling, and drops operations that change nothing."""

from __future__ import annotations

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.graph import ELEMENTWISE, Graph, Node, permutation
from tensorkiln_compiler.ir.replaceable import is_uniform

_RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten", "nn.batch_flatten")
_NEUTRAL = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0}


def simplify_views(graph: Graph, node: Node) -> Node | None:
    source = node.inputs[0]
    if node.op in _RESHAPES:
        unchanged = extents.same_shape(source.shape, node.shape)
        if node.op != "reshape" or unchanged or source.op in ("reshape", "constant"):
            result = graph.reshape(source, node.shape)
            return None if result.op == "reshape" and result.inputs == node.inputs else result
    if node.op == "permute_dims":
        axes = permutation(node)
        if source.op in ("permute_dims", "constant") or axes == sorted(axes):
            return graph.permute(source, axes)
    if node.op == "broadcast_to" and extents.same_shape(source.shape, node.shape):
        return source
    if node.op == "astype":
        if source.dtype == node.dtype:
            return source
        if source.op == "astype" and _is_exact_widening(source):
            return graph.cast(source.inputs[0], node.dtype)
    return None


def drop_neutral_operands(graph: Graph, node: Node) -> Node | None:
    """x + 0 and x * 1, which exporters leave for absent masks, biases and scales."""
    if node.op not in _NEUTRAL:
        return None
    orders = [node.inputs, node.inputs[::-1]] if node.op in ("add", "multiply") else [node.inputs]
    for value, other in orders:
        neutral = other.array is not None and is_uniform(other.array, _NEUTRAL[node.op])
        if neutral and extents.same_shape(value.shape, node.shape):
            return value
    return None


def skip_broadcasts(graph: Graph, node: Node) -> Node | None:
    """An elementwise operator broadcasts by itself, so it need not read an expanded copy."""
    if node.op not in ELEMENTWISE:
        return None
    inputs = [item.inputs[0] if item.op == "broadcast_to" else item for item in node.inputs]
    if inputs == node.inputs or not all(item.has_shape for item in inputs):
        return None
    narrow = graph.like(node, inputs)
    if not narrow.has_shape:
        return None
    return graph.expand(narrow, node.shape)


def reshape_unit_permutes(graph: Graph, node: Node) -> Node | None:
    """A transpose that moves only axes of size one leaves memory as it is."""
    if node.op == "permute_dims" and keeps_order(node.inputs[0], permutation(node)):
        return graph.reshape(node.inputs[0], node.shape)
    return None


def keeps_order(source: Node, axes: list[int]) -> bool:
    moved = [axis for axis in axes if not extents.is_one(source.shape[axis])]
    return moved == sorted(moved)


def _is_exact_widening(cast: Node) -> bool:
    return cast.inputs[0].dtype in HALVES and cast.dtype == "float32"
