"""Makes attention over a cache that is written in place one operator, which reads it where it is.

The rows that a query needs are found from its mask, on the device. So any mask will do, and no
size changes from one token to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, Rule
from tensorkiln_compiler.ir.replaceable import is_uniform
from tensorkiln_compiler.operators import CachedAttention, MaskEdge, ScoreStep
from tensorkiln_compiler.operators.cache import FIRST_ROWS
from tensorkiln_compiler.passes.fuse_attention import before_casts, find_scores, score_steps
from tensorkiln_compiler.passes.views import View, merged_runs, sliced, trace_view

# Masks hide a key with the lowest number of their type. After any as low as this, its weight is 0.
_HIDDEN = -60000.0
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
        query, (_, heads, queries, depth) = before_casts(chain[0].inputs[0]), node.shape
        keys = _cache_behind(chain[0].inputs[1], heads, transposed=True)
        values = _cache_behind(node.inputs[1], heads, transposed=False)
        if keys is None or values is None or values.scale != 1:
            return None
        if keys.base.shape[1] != values.base.shape[1] or not accepts(keys.base.shape[3], depth):
            return None
        if not extents.same_shape(query.shape[:-1], [1, heads, queries]):
            return None
        inputs = [query, keys.base, values.base, query, query]
        steps = [ScoreStep("multiply", [None, keys.scale])] * (keys.scale != 1)
        steps += score_steps(graph, chain, inputs)
        place, inverted = _last_mask(steps)
        if place is None or not extents.same_shape(inputs[place].shape[-1:], chain[0].shape[-1:]):
            return None
        inputs[_EDGES] = [
            _edge(graph, inputs[place], MaskEdge(end, _HIDDEN, inverted), queries)
            for end in (False, True)
        ]
        attention = CachedAttention(steps, place, safe)
        result = graph.apply(attention, inputs, [1, queries, heads * depth], "float32")
        result = graph.reshape(graph.cast(result, node.dtype), [1, queries, heads, depth])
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
    _, shared, room, depth = view.base.shape
    length_axis, depth_axis = (3, 2) if transposed else (2, 3)
    repeated = [(shared, room * depth), (heads // shared, 0)]
    is_plain = (
        extents.equal(view.offset, 0)
        and extents.equal(node.shape[depth_axis], depth)
        and view.stride(depth_axis, 1)
        and view.stride(length_axis, depth)
        and merged_runs(view.axes[1]) in (merged_runs(repeated), [] if shared == 1 else None)
    )
    return view if is_plain else None


def _further(node: Node) -> View | None:
    is_first_rows = node.op == "call_tir" and FIRST_ROWS in node.expression.args[0].name_hint
    is_cast = node.op == "astype" and node.dtype in SINGLE_AND_HALVES
    if not (is_first_rows or is_cast or node.op == "broadcast_to"):
        return None
    source = node.inputs[0]
    view = trace_view(source, _further)
    if is_first_rows:
        return sliced(view, 2, 0, node.shape[2])
    if source.rank != node.rank:
        return None
    sizes = zip(view.axes, source.shape, node.shape, strict=True)
    axes = [runs if extents.equal(old, new) else [(new, 0)] for runs, old, new in sizes]
    return replace(view, axes=axes)


def _last_mask(steps: Sequence[ScoreStep]) -> tuple[int | None, bool]:
    """The input with which the last step hides keys, and whether it is true for those."""

    def hides(operand: int | float | None) -> bool:
        return isinstance(operand, float) and operand <= _HIDDEN

    match steps[-1] if steps else None:
        case ("add", [int() as mask, None] | [None, int() as mask]):
            return mask, False
        case ("where", [int() as mask, None, fill]) if hides(fill):
            return mask, False
        case ("where", [int() as mask, fill, None]) if hides(fill):
            return mask, True
    return None, False


def _edge(graph: Graph, mask: Node, edge: MaskEdge, queries: extents.Extent) -> Node:
    """The layers that share a mask share this too."""
    for user in mask.users:
        if user.operator == edge:
            return graph.expand(user, [queries])
    rows = mask.shape[-2] if mask.rank > 1 else 1
    return graph.expand(graph.apply(edge, [mask], [rows], "int32"), [queries])
