"""Attention over a cache of keys and values, of which only a part holds anything yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import Anchor
from tensorkiln_compiler.ir.operator import ROLE, Operator, reduce_axis, tensor, wide
from tensorkiln_compiler.operators.attention import Safety, ScoreStep, change_score, normalized

# Starts the name of a kernel that gives the first rows of a cache.
FIRST_ROWS = "first_rows"


@dataclass(frozen=True)
class MaskEdge(Operator):
    """For each text and query, the first key that any head may see, or the place after the last.

    The mask broadcasts to `[texts, heads, queries, keys]`. If it is of numbers, one that is at most
    `floor` hides a key.
    """

    name: ClassVar[str] = "mask_edge"
    end: bool
    floor: float
    inverted: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (mask,) = inputs
        texts, heads, queries, keys = [*map(extents.as_expression, (1, 1, 1)), *mask.shape][-4:]
        h, j = reduce_axis(heads, "h"), reduce_axis(keys, "j")

        def edge(b: Any, i: Any) -> tirx.Expr:
            entry = mask(*(b, h, i, j)[-len(mask.shape) :])
            hides = tirx.Not(entry) if str(mask.dtype) == "bool" else wide(entry) <= self.floor
            hides, place = tirx.Not(hides) if self.inverted else hides, j.var.astype("int32")
            if self.end:
                return te.max(tirx.Select(hides, 0, place + 1), [h, j])
            return te.min(tirx.Select(hides, keys.astype("int32"), place), [h, j])

        return tensor([texts, queries], edge, self.name)


@dataclass(frozen=True)
class CachedAttention(Operator):
    """Gives `[texts, queries, heads * depth]` in fp32, and reads no row of the cache that is
    hidden before or after those that a query sees.

    It takes the queries `[texts, heads, queries, depth]`; the keys and values `[texts, shared
    heads, max_length, depth]`; the two `MaskEdge`s; and the operands of `steps`, as `Attention`
    does. The input `mask` has one column for each key. A query that sees no key reads them all.
    With `heads`, the queries are that many heads of `[texts, queries, columns]`, from `first`.
    """

    name: ClassVar[str] = "cached_attention"
    steps: Sequence[ScoreStep]
    mask: int
    safe: Safety
    heads: int = 0
    first: int = 0

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        query, key, value, first, end = inputs[:5]
        batch, heads, queries = query.shape[0], self.heads or query.shape[1], query.shape[-2]
        keys, depth = inputs[self.mask].shape[-1], extents.plain(value.shape[3])
        rows, group = [batch, heads, queries], extents.plain(heads) // extents.plain(key.shape[1])
        d, zero = reduce_axis(key.shape[3], "d"), tirx.const(0, "float32")
        j1, j2, j3 = (reduce_axis(keys, "j") for _ in range(3))

        low = tensor(
            [batch, queries], lambda *i: first(*i).astype("int64"), "first", {ROLE: "first"}
        )
        high = tensor([batch, queries], lambda *i: end(*i).astype("int64"), "end", {ROLE: "end"})

        def is_read(b: Any, i: Any, j: Any) -> tirx.Expr:
            return tirx.any(low[b, i] >= high[b, i], tirx.all(low[b, i] <= j, j < high[b, i]))

        read = tensor([batch, queries, keys], is_read, "read")

        def dot(b: Any, h: Any, i: Any, j: Any) -> tirx.Expr:
            own = (
                query[b, i, (self.first + h) * key.shape[3] + d]
                if self.heads
                else query[b, h, i, d]
            )
            product = wide(own) * wide(key[b, h // group, j, d])
            return te.sum(tirx.if_then_else(read[b, i, j], product, zero), d)

        def mix(b: Any, h: Any, i: Any, c: Any) -> tirx.Expr:
            product = weights[b, h, i, j3] * wide(value[b, h // group, j3, c])
            return te.sum(tirx.if_then_else(read[b, i, j3], product, zero), j3)

        def score(*index: Any) -> tirx.Expr:
            return change_score(self.steps, dots(*index), inputs, index)

        dots = tensor([*rows, keys], dot, "dots", {ROLE: "dots"})
        scores = tensor(dots.shape, score, "scores", {ROLE: "scores"})
        peak = tensor(rows, lambda *i: te.max(scores(*i, j1), j1), "peak")
        weights = tensor(dots.shape, lambda *i: tirx.exp(scores(*i) - peak(*i[:3])), "weights")
        total = tensor(rows, lambda *i: te.sum(weights(*i, j2), j2), "total")
        mixed = tensor([*rows, depth], mix, "mixed", {ROLE: "mixed"})

        def element(b: Any, i: Any, c: Any) -> tirx.Expr:
            row = b, c // depth, i
            return normalized(mixed(*row, c % depth), total(*row), peak(*row), self.safe)

        return tensor([batch, queries, heads * depth], element, self.name, self.annotation())


@dataclass(frozen=True)
class CacheWrite(Operator):
    """Writes rows into several caches in place, each from the columns of an input that start at its
    entry of `firsts`. Its buffers are the caches, each one's input, and the rows' places."""

    name: ClassVar[str] = "write_caches"
    firsts: Sequence[int]


@dataclass(frozen=True)
class ProductAndWrite(Operator):
    """A fused product, and then a `CacheWrite` from its result into two caches. Its buffers are the
    product's inputs, the caches, the rows' places and the result."""

    name: ClassVar[str] = "product_and_write"
    firsts: Sequence[int]


def cache_operands(anchor: Anchor) -> list[tirx.Var]:
    """In a fused kernel: the queries, keys, values, and the two edges."""
    edges = [*anchor.operands("first"), *anchor.operands("end")]
    return [*anchor.operands("dots")[-2:], anchor.operands("mixed")[-1], *edges]
