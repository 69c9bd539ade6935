"""Attention and rotary embeddings, spelt with the plain operators that later passes look for."""

from __future__ import annotations

import numpy as np

from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import unary, where
from tensorkiln_compiler.frontends.graph.movement import (
    chunk,
    concat,
    expand,
    flatten,
    iota,
    narrow,
    reshape,
    select,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import matmul, reduce, softmax
from tensorkiln_compiler.frontends.graph.value import Value, constant


def split_heads(x: Value, heads: Dim) -> Value:
    """[batch, length, features] to [batch, heads, length, features of a head]."""
    return x if x.rank == 4 else swap_axes(reshape(x, [*x.shape[:2], heads, -1]), 1, 2)


def merge_heads(x: Value) -> Value:
    return flatten(swap_axes(x, 1, 2), 2)


def causal_mask(queries: Dim, keys: Dim, offset: Dim = 0) -> Value:
    memo = current().memo
    if ("causal", queries, keys, offset) not in memo:
        memo["causal", queries, keys, offset] = iota(keys) <= unsqueeze(iota(queries) + offset, 1)
    return memo["causal", queries, keys, offset]


def _share_heads(x: Value, heads: Dim) -> Value:
    if x.shape[-3] in (1, heads):
        return x
    repeated = expand(unsqueeze(x, -3), [heads // x.shape[-3], 1, 1])
    return flatten(repeated, x.rank - 3, x.rank - 1)


def attend(
    query: Value,
    key: Value,
    value: Value,
    masks: list[Value],
    scale: float | None = None,
    softcap: float = 0,
    safe: bool = False,
    sinks: Value | None = None,
) -> Value:
    """A boolean mask says what may be seen, and any other is added to the scores.

    With `safe`, a query that may see nothing gives zeros, where a softmax gives NaN. `sinks`
    has for each query the score of one more key, whose value is zero.
    """
    if query.rank > 3:
        key, value = _share_heads(key, query.shape[-3]), _share_heads(value, query.shape[-3])
    factor = scale or unary("rsqrt", constant(query.shape[-1], "float32")).to(query.dtype)
    scores = matmul(query, swap_axes(key)) * factor
    if softcap:
        scores = unary("tanh", scores / softcap) * softcap
    for mask in masks:
        scores = (
            where(mask, scores, -np.inf) if mask.dtype == "bool" else scores + mask.to(scores.dtype)
        )
    if sinks is not None:
        scores = concat([scores, expand(sinks, [*scores.shape[:-1], 1])], -1)
    chances = softmax(scores, -1)
    if safe and not all(map(_leaves_something, masks)):
        chances = where(reduce("max", scores, [-1], True).equals(-np.inf), 0, chances)
    return matmul(chances if sinks is None else narrow(chances, -1, 0, key.shape[-2]), value)


def _leaves_something(mask: Value) -> bool:
    visible = mask if mask.dtype == "bool" or not mask.is_constant else mask > -np.inf
    return mask.is_constant and bool(np.atleast_1d(visible.array()).any(-1).all())


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns the first features of the last axis in pairs, one pair for each angle."""
    half = cos.shape[-1]
    turned = narrow(x, -1, 0, 2 * half)
    if interleaved:
        a, b = (select(reshape(turned, [*x.shape[:-1], half, 2]), -1, side) for side in range(2))
    else:
        a, b = chunk(turned, -1, 2)
    parts = [a * cos - b * sin, a * sin + b * cos]
    turned = flatten(stack(parts, -1), x.rank - 1) if interleaved else concat(parts, -1)
    return concat([turned, narrow(x, -1, 2 * half, x.shape[-1] - 2 * half)], -1)
