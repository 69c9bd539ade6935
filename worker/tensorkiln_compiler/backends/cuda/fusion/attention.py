"""Makes attention a `SpanAttention` where Hopper's kernel is the better one."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from hashlib import sha256

import numpy as np

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.attention import accepts
from tensorkiln_compiler.backends.cuda.fusion.heads import by_position, locate
from tensorkiln_compiler.backends.cuda.fusion.masks import spans_from_positions
from tensorkiln_compiler.backends.cuda.span_attention import has_span_attention
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, permutation
from tensorkiln_compiler.operators import CachedAttention, ScoreStep, SpanAttention
from tensorkiln_compiler.operators.spans import Heads, MaskSpans
from tensorkiln_compiler.passes.fuse_attention import (
    find_scores,
    last_mask,
    merge_projections,
    score_steps,
)

_SWAP_HEADS = [0, 2, 1, 3]
# With fewer scores, a call is mostly latency, of which the kernel for older cards has less.
_MANY_SCORES = 1 << 23


@dataclass
class FuseSpanAttention:
    target: Target
    # The layers that share a mask share its spans, and whether those stand for it.
    _spans: dict[tuple[object, bool, bool], tuple[Node, bool]] = field(default_factory=dict)

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        if node.op != "matmul" or node.rank not in (3, 4):
            return None
        chain, safe = find_scores(node.inputs[0])
        if chain is None or not self._is_better(node, chain[0]):
            return None
        query, key, value = (
            each if each.rank == 4 else graph.reshape(each, [each.shape[0], 1, *each.shape[1:]])
            for each in (*chain[0].inputs, node.inputs[1])
        )
        inputs, places, scale = _operands(graph, query, graph.permute(key, [0, 1, 3, 2]), value)
        steps = [ScoreStep("multiply", [None, scale])] * (scale != 1)
        steps += score_steps(graph, chain, inputs)
        (place, inverted), spans, masked = last_mask(steps), None, False
        if place is not None and extents.same_shape(inputs[place].shape[-1:], key.shape[-1:]):
            is_infinite = steps[-1].op == "where" and -math.inf in steps[-1].operands
            found, masked = self._spans_of(graph, inputs[place], inverted, is_infinite)
            if not masked:
                del steps[-1], inputs[place]
            spans, inputs = len(inputs), [*inputs, found]
        batch, heads, queries, depth = *query.shape[:3], node.shape[-1]
        attention = SpanAttention(places, steps, safe, spans, masked)
        result = graph.apply(attention, inputs, [batch, queries, heads * depth], "float32")
        result = graph.cast(result, node.dtype)
        if node.rank == 3:
            return result
        return graph.permute(graph.reshape(result, [batch, queries, heads, depth]), _SWAP_HEADS)

    def _is_better(self, mixing: Node, dots: Node) -> bool:
        (query, key), value = dots.inputs, mixing.inputs[1]
        depths, heads = (query.shape[-1], value.shape[-1]), mixing.shape[1:-2]
        if not extents.is_static(*depths, *heads) or query.dtype != value.dtype:
            return False
        if not all(
            extents.same_shape(n.shape[:-2], mixing.shape[:-2]) for n in (query, key, value)
        ):
            return False
        if not extents.same_shape(dots.shape, mixing.inputs[0].shape):
            return False
        scores = extents.product(dots.shape)
        is_small = extents.is_static(scores) and scores < _MANY_SCORES and len(set(depths)) == 1
        if is_small and accepts(self.target, value.dtype, depths[0]):
            return False
        return has_span_attention(self.target, value.dtype, *depths)

    def _spans_of(
        self, graph: Graph, mask: Node, inverted: bool, is_infinite: bool
    ) -> tuple[Node, bool]:
        """The spans, and whether the mask is still needed."""
        # Each use of a constant is a node of its own.
        same = (
            (mask.array.shape, mask.dtype, sha256(mask.array.tobytes()).digest())
            if isinstance(mask.array, np.ndarray)
            else mask
        )
        key = same, inverted, is_infinite
        if key not in self._spans or not self._spans[key][0].users:
            exact = spans_from_positions(graph, mask) if is_infinite and not inverted else None
            whole = graph.reshape(mask, [1] * (4 - mask.rank) + mask.shape)
            spans = exact or graph.apply(
                MaskSpans(inverted), [whole], [*whole.shape[:3], 4], "int32"
            )
            self._spans[key] = spans, exact is None
        return self._spans[key]


def _operands(graph: Graph, *nodes: Node) -> tuple[list[Node], list[Heads], float]:
    # Exporters scale Q and K by the root of the scale, anywhere among their transposes.
    located = [locate(graph, node, scalable=index < 2) for index, node in enumerate(nodes)]
    if located[0][1].number != nodes[0].shape[1]:
        located[0] = nodes[0], Heads(0, 0, nodes[0].shape[1], nodes[0].shape[3], True), 1.0
    sources, places, scales = map(list, zip(*located, strict=True))
    query = places[0]
    is_apart = all(n.rank == 3 and n.shape[2] == query.number * query.depth for n in sources)
    if is_apart and len(set(places)) == 1 and (merged := merge_projections(graph, sources)):
        sources = [source for source, _ in merged]
        places = [query._replace(first=first // query.depth) for _, first in merged]
    inputs = list(dict.fromkeys(sources))
    places = [p._replace(source=inputs.index(n)) for p, n in zip(places, sources, strict=True)]
    return inputs, places, scales[0] * scales[1]


def store_by_head(graph: Graph, node: Node) -> Node | None:
    """Where nothing has cancelled the transpose after attention."""
    if node.op != "permute_dims" or permutation(node) != _SWAP_HEADS:
        return None
    source = node
    while source.op in ("permute_dims", "reshape", "astype") and source.inputs[0].only_user:
        source = source.inputs[0]
        if source.op == "permute_dims" or source.dtype not in SINGLE_AND_HALVES:
            return None
    operator = source.operator
    if not isinstance(operator, SpanAttention) or operator.by_head:
        return None
    batch, queries, _ = source.shape
    shape = [
        batch,
        Heads._make(operator.sources[0]).number,
        queries,
        Heads._make(operator.sources[2]).depth,
    ]
    if not extents.same_shape(shape, node.shape):
        return None
    result = graph.apply(replace(operator, by_head=True), source.inputs, shape, "float32")
    return graph.cast(result, node.dtype)


def read_queries_in_place(graph: Graph, node: Node) -> Node | None:
    operator = node.operator
    if not isinstance(operator, CachedAttention) or operator.heads:
        return None
    query, *others = node.inputs
    (source, first), (_, heads, _, depth) = by_position(graph, query), query.shape
    operator = replace(operator, heads=heads, first=first // depth)
    return graph.apply(operator, [source, *others], node.shape, node.dtype)
