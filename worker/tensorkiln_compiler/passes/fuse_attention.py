"""Makes softmax(f(Q Kᵀ)) V one operator, and Q, K and V one product where they share an input."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import relax

from tensorkiln_compiler import extents
from tensorkiln_compiler.operators import Attention, ScoreStep
from tensorkiln_compiler.operators.attention import SCORE_OPS
from tensorkiln_compiler.passes.fold_scales import find_layer, with_bias
from tensorkiln_compiler.passes.graph import FLOAT_TYPES, Graph, Node, Rule

_SWAP_HEADS = [0, 2, 1, 3]
_MAX_STEPS = 8

Accepts = Callable[[str, int], bool]
"""Whether the target has a fused kernel for this type and head depth."""


def fuse_attention(accepts: Accepts) -> Rule:
    def rule(graph: Graph, node: Node) -> Node | None:
        if node.op != "matmul" or node.rank not in (3, 4) or node.dtype not in FLOAT_TYPES:
            return None
        softmax, safe = _find_softmax(node.inputs[0])
        chain = _score_chain(softmax.inputs[0], _MAX_STEPS) if softmax else None
        if chain is None:
            return None
        query, key = chain[0].inputs
        value, depth = node.inputs[1], node.shape[-1]
        heads = node.shape[1] if node.rank == 4 else 1
        if not extents.is_static(heads, depth) or not accepts(value.dtype, depth):
            return None
        if query.dtype != value.dtype or not extents.same_shape(query.shape, node.shape):
            return None
        if not all(extents.same_shape(n.shape[:-2], node.shape[:-2]) for n in (key, value)):
            return None
        return _build(graph, node, chain, heads, safe)

    return rule


def _find_softmax(node: Node) -> tuple[Node | None, bool]:
    """The softmax behind the weights, and whether rows with nothing to attend to become zero."""
    safe = False
    while node.op in ("astype", "where") and node.only_user and node.dtype in FLOAT_TYPES:
        if node.op == "astype":
            node = node.inputs[0]
            continue
        condition, zero, node = node.inputs
        is_guard = condition.op == "isnan" and condition.inputs[0] is node
        if not is_guard or zero.array is None or zero.array.any() or len(node.users) != 2:
            return None, False
        safe = True
    is_softmax = node.op == "nn.softmax" and node.attrs.axis in (-1, node.rank - 1)
    return (node if is_softmax and (safe or node.only_user) else None), safe


def _score_chain(node: Node, steps: int) -> list[Node] | None:
    """The nodes from Q Kᵀ to the scores."""
    if not node.only_user or not node.has_shape or node.dtype not in FLOAT_TYPES:
        return None
    if node.op == "matmul":
        return [node] if all(item.has_shape for item in node.inputs) else None
    if steps and (node.op in SCORE_OPS or node.op == "astype"):
        for source in node.inputs:
            if all(item.has_shape for item in node.inputs):
                same = extents.same_shape(source.shape, node.shape)
                if same and (chain := _score_chain(source, steps - 1)):
                    return [*chain, node]
    return None


def _build(graph: Graph, node: Node, chain: list[Node], heads: int, safe: bool) -> Node:
    rank, depth = node.rank, node.shape[-1]
    (query, query_scale), (key, key_scale) = map(_unscaled, chain[0].inputs)
    last_two = [*range(rank - 2), rank - 1, rank - 2]
    key, inner_scale = _unscaled(graph.permute(key, last_two))
    scale = query_scale * key_scale * inner_scale
    flat = [_by_position(graph, item, heads) for item in (query, key, node.inputs[1])]
    places = _merge_projections(graph, flat) or [_columns(item) for item in flat]
    inputs = list(dict.fromkeys(source for source, _ in places))
    steps = [ScoreStep("multiply", [None, scale])] if scale != 1 else []

    def operand(item: Node, score: Node) -> int | float | None:
        if item is score:
            return None
        while item.op == "broadcast_to" and item.inputs[0].has_shape:
            item = item.inputs[0]
        if item.scalar is not None and item.dtype != "bool":
            return item.scalar
        if rank == 3 and item.rank == 3:
            item = graph.reshape(item, [item.shape[0], 1, *item.shape[1:]])
        inputs.append(item)
        return len(inputs) - 1

    for score, step in zip(chain, chain[1:], strict=False):
        if step.op != "astype":
            steps.append(ScoreStep(step.op, [operand(item, score) for item in step.inputs]))
    sources = [(inputs.index(source), first) for source, first in places]
    batch, queries = node.shape[0], node.shape[-2]
    attention = Attention(heads, depth, sources, steps, safe)
    result = graph.apply(attention, inputs, [batch, queries, heads * depth], "float32")
    result = graph.cast(result, node.dtype)
    if rank == 3:
        return result
    return graph.permute(graph.reshape(result, [batch, queries, heads, depth]), _SWAP_HEADS)


def _unscaled(node: Node) -> tuple[Node, float]:
    """Exporters scale Q and K by the root of the scale, before or after their transposes."""
    if node.op == "multiply" and node.inputs[1].scalar is not None:
        return node.inputs[0], node.inputs[1].scalar
    return node, 1.0


def _by_position(graph: Graph, node: Node, heads: int) -> Node:
    """`[batch, heads, length, depth]` as `[batch, length, heads * depth]`."""
    if node.rank == 3:
        return node
    batch, _, length, depth = node.shape
    return graph.reshape(graph.permute(node, _SWAP_HEADS), [batch, length, heads * depth])


def _columns(node: Node) -> tuple[Node, int]:
    """The tensor that the node is a range of columns of, and the first of them."""
    sliced = node.inputs[0] if node.op == "reshape" else node
    if sliced.op == "item" and sliced.inputs[0].op == "split":
        split = sliced.inputs[0]
        source, axis = split.inputs[0], split.attrs.axis % sliced.rank
        pieces = split.var.ty.fields[: sliced.expression.index]
        start = extents.simplify(sum(extents.plain(ty.shape.values[axis]) for ty in pieces))
    elif sliced.op == "strided_slice" and len(sliced.expression.args[1].fields) == 1:
        _, axes, begins, _, *strides = sliced.expression.args
        if strides and not extents.is_one(strides[0].fields[0]):
            return node, 0
        source, axis = sliced.inputs[0], axes.fields[0].value % sliced.rank
        start = extents.plain(begins.fields[0])
    else:
        return node, 0
    if not source.has_shape or not extents.is_static(start, *source.shape[axis:]) or start < 0:
        return node, 0
    if not extents.same_shape(source.shape[:axis], node.shape[:2]):
        return node, 0
    if source.op == "reshape" and source.rank > 3 and source.inputs[0].has_shape:
        whole = source.inputs[0]
        flat = [*node.shape[:2], extents.product(source.shape[2:])]
        if extents.same_shape(whole.shape, flat):
            return whole, start * extents.product(source.shape[3:])
    return (source, start) if source.rank == 3 else (node, 0)


def _merge_projections(graph: Graph, operands: list[Node]) -> list[tuple[Node, int]] | None:
    layers = [find_layer(item) for item in operands]
    found = [layer for layer in layers if layer and layer.product.op == "matmul"]
    if len(found) < 3 or len(set(operands)) < 3:
        return None
    if len({layer.product.inputs[0] for layer in found}) > 1:
        return None
    if not all(map(_feeds_only_attention, operands)):
        return None
    width = operands[0].shape[-1]
    weights = np.concatenate([layer.product.inputs[1].array for layer in found], axis=1)
    bias = np.concatenate([np.zeros(width) if b is None else b for _, b in found])
    source = found[0].product.inputs[0]
    product = graph.call(relax.op.matmul, source, graph.constant(weights), "float32")
    merged = with_bias(graph, product, bias, operands[0].dtype)
    return [(merged, index * width) for index in range(3)]


def _feeds_only_attention(node: Node) -> bool:
    """False for a key or value that is also returned as a cache: it would be computed twice."""
    while node.op != "matmul" or node.inputs[1].array is not None:
        users = {user for user in node.users if user.users}
        if len(users) != 1:
            return False
        node = users.pop()
    return True
