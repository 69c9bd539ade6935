"""Makes attention over a cache that is written in place one operator, which reads it where it is.

The rows that a query needs are found from its mask, on the device. So any mask will do, and no
size changes from one token to the next.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, Rule
from tensorkiln_compiler.ir.replaceable import is_uniform
from tensorkiln_compiler.operators import CachedAttention, MaskEdge, ScoreStep
from tensorkiln_compiler.operators.cache import FIRST_ROWS
from tensorkiln_compiler.operators.spans import HIDDEN
from tensorkiln_compiler.passes.fuse_attention import (
    before_casts,
    find_scores,
    last_mask,
    score_steps,
)
from tensorkiln_compiler.passes.views import View, merged_runs, repeated, sliced, trace_view

# The places of the two edges among the operator's inputs.
_EDGES = slice(3, 5)


def fuse_cached_attention(accepts: Callable[[int, int], bool]) -> Rule:
    """`accepts` says whether the target has a kernel for these depths of keys and values."""

    def rule(graph: Graph, node: Node) -> Node | None:
        if node.op != "matmul" or node.rank != 4 or node.dtype not in SINGLE_AND_HALVES:
            return None
        (chain, safe), blank = find_scores(node.inputs[0]), None
        if chain is None and _blanks_rows(weights := before_casts(node.inputs[0])):
            (chain, safe), blank = find_scores(weights.inputs[2]), weights.inputs[0]
        if chain is None:
            return None
        query, (texts, heads, queries, depth) = before_casts(chain[0].inputs[0]), node.shape
        keys = _cache_behind(chain[0].inputs[1], heads, transposed=True)
        values = _cache_behind(node.inputs[1], heads, transposed=False)
        if keys is None or values is None or values.scale != 1:
            return None
        if keys.base.shape[1] != values.base.shape[1] or not accepts(keys.base.shape[3], depth):
            return None
        if not extents.same_shape(query.shape[:-1], [texts, heads, queries]):
            return None
        inputs = [query, keys.base, values.base, query, query]
        steps = [ScoreStep("multiply", [None, keys.scale])] * (keys.scale != 1)
        steps += score_steps(graph, chain, inputs)
        place, inverted = last_mask(steps)
        if place is None or not extents.same_shape(inputs[place].shape[-1:], chain[0].shape[-1:]):
            return None
        inputs[_EDGES] = [
            _edge(graph, inputs[place], MaskEdge(end, HIDDEN, inverted), [texts, queries])
            for end in (False, True)
        ]
        attention = CachedAttention(steps, place, safe)
        result = graph.apply(attention, inputs, [texts, queries, heads * depth], "float32")
        result = graph.reshape(graph.cast(result, node.dtype), [texts, queries, heads, depth])
        result = graph.permute(result, [0, 2, 1, 3])
        if blank is None:
            return result
        zero = graph.constant(np.zeros((), node.dtype))
        return graph.call(relax.op.where, blank, zero, result)

    return rule


def _blanks_rows(weights: Node) -> bool:
    """Whether it makes whole rows zero, as ONNX's Attention does those that see no key."""
    if weights.op != "where" or not all(each.has_shape for each in weights.inputs):
        return False
    condition, zero, kept = weights.inputs
    is_zero = zero.array is not None and is_uniform(zero.array, 0)
    is_by_row = all(map(extents.is_one, condition.shape[-1:]))
    return is_zero and is_by_row and extents.same_shape(kept.shape, weights.shape)


def _cache_behind(node: Node, heads: extents.Extent, transposed: bool) -> View | None:
    """If the node is the first rows of a cache, with each head repeated for those that share it."""
    view = trace_view(node, _further)
    if view.base.op != "call_tir_inplace" or node.rank != 4 or not extents.is_static(heads):
        return None
    texts, shared, room, depth = view.base.shape
    length_axis, depth_axis = (3, 2) if transposed else (2, 3)
    shares = [(shared, room * depth), (heads // shared, 0)]
    is_plain = (
        extents.equal(view.offset, 0)
        and extents.equal(node.shape[depth_axis], depth)
        and extents.equal(node.shape[0], texts)
        and view.stride(0, shared * room * depth)
        and view.stride(depth_axis, 1)
        and view.stride(length_axis, depth)
        and merged_runs(view.axes[1]) in (merged_runs(shares), [] if shared == 1 else None)
    )
    return view if is_plain else None


def _further(node: Node) -> View | None:
    is_first_rows = node.op == "call_tir" and FIRST_ROWS in node.expression.args[0].name_hint
    is_cast = node.op == "astype" and node.dtype in SINGLE_AND_HALVES
    if not (is_first_rows or is_cast or node.op == "broadcast_to"):
        return None
    view = trace_view(node.inputs[0], _further)
    return sliced(view, 2, 0, node.shape[2]) if is_first_rows else repeated(node, view)


def _edge(graph: Graph, mask: Node, edge: MaskEdge, shape: list[extents.Extent]) -> Node:
    """The layers that share a mask share this too."""
    for user in mask.users:
        if user.operator == edge:
            return graph.expand(user, shape)
    texts, _, rows, _ = [1, 1, 1, *mask.shape][-4:]
    return graph.expand(graph.apply(edge, [mask], [texts, rows], "int32"), shape)
