"""Makes softmax(f(Q Kᵀ)) V one operator, and Q, K and V one product where they share an input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, Rule, reduced_axes
from tensorkiln_compiler.ir.replaceable import Array, is_uniform
from tensorkiln_compiler.operators import Attention, ScoreStep, Softmax
from tensorkiln_compiler.operators.attention import SCORE_OPS, Safety
from tensorkiln_compiler.operators.spans import HIDDEN
from tensorkiln_compiler.passes.fold_scales import find_layer, with_bias
from tensorkiln_compiler.passes.views import merged_runs, through_broadcasts, trace_view

_SWAP_HEADS = [0, 2, 1, 3]
_MAX_STEPS = 8
_VIEWS = ("reshape", "permute_dims", "multiply")

Accepts = Callable[[str, int, Sequence[extents.Extent]], bool]
"""Whether the target has a fused kernel for this type, head depth and shape of the scores."""


def fuse_attention(accepts: Accepts) -> Rule:
    def rule(graph: Graph, node: Node) -> Node | None:
        if node.op != "matmul" or node.rank not in (3, 4) or node.dtype not in SINGLE_AND_HALVES:
            return None
        chain, safe = find_scores(node.inputs[0])
        if chain is None:
            return None
        query, key = chain[0].inputs
        value, depth = node.inputs[1], node.shape[-1]
        heads = node.shape[1] if node.rank == 4 else 1
        if not extents.is_static(heads, depth) or not accepts(value.dtype, depth, chain[0].shape):
            return None
        if query.dtype != value.dtype or not extents.same_shape(query.shape, node.shape):
            return None
        if not all(extents.same_shape(n.shape[:-2], node.shape[:-2]) for n in (key, value)):
            return None
        return _build(graph, node, chain, heads, safe)

    return rule


def find_scores(weights: Node) -> tuple[list[Node] | None, Safety]:
    """The nodes from Q Kᵀ to the scores behind these weights, and which rows become zero."""
    softmax, safe = find_softmax(weights)
    if softmax is None:
        return None, False
    # The test for empty rows is a second user of the scores.
    scores = before_casts(softmax.inputs[0]) if safe == "empty" else softmax.inputs[0]
    return _score_chain(scores, _MAX_STEPS, shared=safe == "empty"), safe


def find_softmax(node: Node) -> tuple[Node | None, Safety]:
    """The softmax over the last axis behind the weights, and which of its rows become zero."""
    node = before_casts(node)
    if node.op != "where":
        return (node if _is_softmax(node) else None), False
    condition, zero, node = node.inputs
    node = before_casts(node)
    if not _is_softmax(node) or zero.array is None or not is_uniform(zero.array, 0):
        return None, False
    if condition.op == "isnan" and before_casts(condition.inputs[0]) is node:
        return node, True
    return (node, "empty") if _finds_empty_rows(condition, node.inputs[0]) else (None, False)


def _is_softmax(node: Node) -> bool:
    if node.op == "nn.softmax":
        return node.attrs.axis in (-1, node.rank - 1)
    return node.op == Softmax.name


def _finds_empty_rows(condition: Node, scores: Node) -> bool:
    if condition.op != "equal" or condition.inputs[1].scalar != -math.inf:
        return False
    peak = before_casts(condition.inputs[0])
    if peak.op != "max" or not peak.attrs.keepdims or reduced_axes(peak) != [scores.rank - 1]:
        return False
    return before_casts(peak.inputs[0]) is before_casts(scores)


def before_casts(node: Node) -> Node:
    while node.op == "astype" and node.inputs[0].dtype in SINGLE_AND_HALVES:
        node = node.inputs[0]
    return node


def _score_chain(node: Node, steps: int, shared: bool = False) -> list[Node] | None:
    """The nodes from Q Kᵀ to the scores."""
    if not (shared or node.only_user) or not node.has_shape or node.dtype not in SINGLE_AND_HALVES:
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


def _build(graph: Graph, node: Node, chain: list[Node], heads: int, safe: Safety) -> Node:
    rank, depth = node.rank, node.shape[-1]
    query, key = chain[0].inputs
    key = graph.permute(key, [*range(rank - 2), rank - 1, rank - 2])
    # Exporters scale Q and K by the root of the scale, anywhere among their transposes.
    located = [
        _stored_by_head(item, index < 2)
        or _locate(graph, _by_position(graph, item, heads), index < 2)
        for index, item in enumerate((query, key, node.inputs[1]))
    ]
    scale = located[0][2] * located[1][2]
    places = [(source, first) for source, first, _ in located]
    if all(source.shape[2:] == [heads * depth] for source, _ in places):
        places = merge_projections(graph, [source for source, _ in places]) or places
    inputs = list(dict.fromkeys(source for source, _ in places))
    steps = [ScoreStep("multiply", [None, scale])] if scale != 1 else []
    steps += score_steps(graph, chain, inputs)
    sources = [(inputs.index(source), first) for source, first in places]
    batch, queries = node.shape[0], node.shape[-2]
    attention = Attention(heads, depth, sources, steps, safe)
    result = graph.apply(attention, inputs, [batch, queries, heads * depth], "float32")
    result = graph.cast(result, node.dtype)
    if rank == 3:
        return result
    return graph.permute(graph.reshape(result, [batch, queries, heads, depth]), _SWAP_HEADS)


def score_steps(graph: Graph, chain: list[Node], inputs: list[Node]) -> list[ScoreStep]:
    """Adds their operands to `inputs`."""

    def operand(item: Node, score: Node) -> int | float | None:
        if item is score:
            return None
        while item.op == "broadcast_to" and item.inputs[0].has_shape:
            item = item.inputs[0]
        if item.scalar is not None and item.dtype != "bool":
            return item.scalar
        if score.rank == 3 and item.rank == 3:
            item = graph.reshape(item, [item.shape[0], 1, *item.shape[1:]])
        inputs.append(item)
        return len(inputs) - 1

    return [
        ScoreStep(step.op, [operand(item, score) for item in step.inputs])
        for score, step in pairwise(chain)
        if step.op != "astype"
    ]


def last_mask(steps: Sequence[ScoreStep]) -> tuple[int | None, bool]:
    """The input with which the last step hides keys, and whether it is true for those."""

    def hides(operand: int | float | None) -> bool:
        return isinstance(operand, float) and operand <= HIDDEN

    match steps[-1] if steps else None:
        case ("add", [int() as mask, None] | [None, int() as mask]):
            return mask, False
        case ("where", [int() as mask, None, fill]) if hides(fill):
            return mask, False
        case ("where", [int() as mask, fill, None]) if hides(fill):
            return mask, True
    return None, False


def _stored_by_head(node: Node, scalable: bool) -> tuple[Node, int, float] | None:
    """As `_locate`, for a tensor that is in memory anyway, such as a decoder's earlier keys."""
    view = trace_view(node, through_broadcasts)
    base = view.base
    if node.rank != 4 or base.rank != 4 or (base.inputs and base.only_user):
        return None
    heads = merged_runs(view.axes[1])
    heads = heads[:-1] if heads and extents.equal(heads[-1][1], 0) else heads
    shape = [node.shape[0], heads[0][0] if heads else 1, *node.shape[2:]]
    view = replace(view, axes=[view.axes[0], heads, *view.axes[2:]])
    in_order = all(view.stride(axis, extents.product(shape[axis + 1 :])) for axis in range(4))
    fits = in_order and extents.same_shape(base.shape, shape) and (scalable or view.scale == 1)
    return (base, 0, view.scale) if fits else None


def _by_position(graph: Graph, node: Node, heads: int) -> Node:
    """`[batch, heads, length, depth]` as `[batch, length, heads * depth]`."""
    if node.rank == 3:
        return node
    batch, _, length, depth = node.shape
    return graph.reshape(graph.permute(node, _SWAP_HEADS), [batch, length, heads * depth])


def _locate(graph: Graph, node: Node, scalable: bool) -> tuple[Node, int, float]:
    """The tensor that the node is a range of columns of, the first of them, and a factor."""
    view, (batch, length, width) = trace_view(node), node.shape
    base = view.base
    stride = extents.simplify(extents.product(base.shape) // extents.product([batch, length]))
    stride = stride if extents.is_static(stride) else base.shape[-1]
    whole = [batch, length, stride]
    if not extents.is_static(stride, view.offset) or view.offset + width > stride:
        return node, 0, 1.0
    in_rows = all(view.stride(axis, extents.product(whole[axis + 1 :])) for axis in range(3))
    fills = extents.equal(extents.product(whole), extents.product(base.shape))
    if not (in_rows and fills and (scalable or view.scale == 1)) or stride % 8 or view.offset % 8:
        return node, 0, 1.0
    known = (user for user in base.users if user.op == "reshape")
    source = next((user for user in known if extents.same_shape(user.shape, whole)), None)
    return source or graph.reshape(base, whole), view.offset, view.scale


def merge_projections(graph: Graph, operands: list[Node]) -> list[tuple[Node, int]] | None:
    results = [item.inputs[0] if item.op == "reshape" else item for item in operands]
    found = [layer for layer in map(find_layer, results) if layer and layer.product.op == "matmul"]
    if len(found) < 3 or len(set(results)) < 3:
        return None
    width = operands[0].shape[-1]
    if any(layer.product.shape[-1] != width for layer in found):
        return None
    if len({layer.product.inputs[0] for layer in found}) > 1 or any(map(_is_returned, results)):
        return None
    matrices: list[Array] = [layer.product.inputs[1].array for layer in found]
    weights = np.concatenate(matrices, axis=1)
    bias = np.concatenate([np.zeros(width) if b is None else b for _, b in found])
    source = found[0].product.inputs[0]
    product = graph.call(relax.op.matmul, source, graph.constant(weights), "float32")
    merged = with_bias(graph, product, bias, operands[0].dtype)
    merged = graph.reshape(merged, [*operands[0].shape[:2], 3 * width])
    return [(merged, index * width) for index in range(3)]


def _is_returned(node: Node) -> bool:
    """A key or value that also goes to a cache would be computed twice if merged."""
    return any(
        _is_returned(user) if user.op in _VIEWS else user.op != "matmul" for user in node.users
    )
