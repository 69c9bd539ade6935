"""Attention that knows which keys each query can see, and the operators that find that out.

Spans are int32 `[batch, heads, queries, 4]`, where any of the three may be 1. A query's are the
first key that it sees, the place after the last, and whether its mask leaves all between unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.operator import OPAQUE, ROLE, Operator, reduce_axis, tensor, wide
from tensorkiln_compiler.operators.attention import Safety, ScoreStep, change_score, normalized

# Masks hide a key with the lowest number of their type. After any as low as this, its weight is 0.
HIDDEN = -60000.0


class Heads(NamedTuple):
    """Where Q, K or V is: `number` heads of `depth` in an input, from the head numbered `first`.

    The input is `[batch, heads, length, depth]` if `by_head`, and else `[batch, length, columns]`.
    """

    source: int
    first: int
    number: int
    depth: int
    by_head: bool


@dataclass(frozen=True)
class MaskSpans(Operator):
    """The spans of a mask of rank 4. A query that sees no key gets them all, and its mask."""

    name: ClassVar[str] = "mask_spans"
    fusion: ClassVar[int] = OPAQUE
    inverted: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (mask,) = inputs
        *rows, length = mask.shape
        keys, is_bool = length.astype("int32"), str(mask.dtype) == "bool"

        def over_keys(reduce: Any, value: Any, name: str) -> te.Tensor:
            j = reduce_axis(length, "j")

            def element(*row: Any) -> tirx.Expr:
                entry = tirx.Not(mask(*row, j)) if self.inverted else mask(*row, j)
                hides = tirx.Not(entry) if is_bool else wide(entry) <= HIDDEN
                keeps = entry if is_bool else wide(entry).equal(0.0)
                return reduce(value(hides, keeps, j.var.astype("int32")), j)

            return tensor(rows, element, name, {ROLE: name})

        first = over_keys(te.min, lambda hides, _, j: tirx.Select(hides, keys, j), "first")
        end = over_keys(te.max, lambda hides, _, j: tirx.Select(hides, 0, j + 1), "end")
        kept = over_keys(te.sum, lambda _, keeps, j: keeps.astype("int32"), "kept")

        def element(*index: Any) -> tirx.Expr:
            low, high, count = (each(*index[:3]) for each in (first, end, kept))
            sees = low < high
            plain = tirx.all(sees, count.equal(high - low)).astype("int32")
            bound = tirx.Select(
                index[3] < 1, tirx.Select(sees, low, 0), tirx.Select(sees, high, keys)
            )
            return tirx.Select(index[3] < 2, bound, plain)

        return tensor([*rows, 4], element, self.name, self.annotation())


@dataclass(frozen=True)
class SpanAttention(Operator):
    """As `Attention`, but several queries' heads may share one of the keys or the values.

    The result is laid out as an input that is `by_head`, or as one that is not. With `spans`, keys
    outside them have no weight. If `masked`, they are those of the last step's mask.
    """

    name: ClassVar[str] = "span_attention"
    sources: Sequence[Sequence[int]]
    steps: Sequence[ScoreStep]
    safe: Safety
    spans: int | None
    masked: bool
    by_head: bool = False

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        query, key, value = (Heads._make(each) for each in self.sources)

        def read(of: Heads, b: Any, h: Any, position: Any, column: Any) -> tirx.Expr:
            source, head = inputs[of.source], of.first + h // (query.number // of.number)
            if of.by_head:
                return wide(source[b, head, position, column])
            return wide(source[b, position, head * of.depth + column])

        batch, depth = inputs[query.source].shape[0], value.depth
        queries, keys = (inputs[each.source].shape[-2] for each in (query, key))
        rows, d = [batch, query.number, queries], reduce_axis(query.depth, "d")
        j1, j2, j3 = (reduce_axis(keys, "j") for _ in range(3))

        def dot(b: Any, h: Any, i: Any, j: Any) -> tirx.Expr:
            return te.sum(read(query, b, h, i, d) * read(key, b, h, j, d), d)

        def score(*index: Any) -> tirx.Expr:
            return change_score(self.steps, dots(*index), inputs, index)

        dots = tensor([*rows, keys], dot, "dots", {ROLE: "dots"})
        scores = tensor(dots.shape, score, "scores", {ROLE: "scores"})
        seen = scores if self.spans is None else _within(inputs[self.spans], scores)
        peak = tensor(rows, lambda *i: te.max(seen(*i, j1), j1), "peak")
        weights = tensor(dots.shape, lambda *i: tirx.exp(seen(*i) - peak(*i[:3])), "weights")
        total = tensor(rows, lambda *i: te.sum(weights(*i, j2), j2), "total")
        mixed = tensor(
            [*rows, depth],
            lambda b, h, i, c: te.sum(weights[b, h, i, j3] * read(value, b, h, j3, c), j3),
            "mixed",
            {ROLE: "mixed"},
        )

        def element(*index: Any) -> tirx.Expr:
            if not self.by_head:
                index = index[0], index[2] // depth, index[1], index[2] % depth
            return normalized(mixed(*index), total(*index[:3]), peak(*index[:3]), self.safe)

        shape = mixed.shape if self.by_head else [batch, queries, query.number * depth]
        return tensor(shape, element, self.name, self.annotation())


def _within(spans: te.Tensor, scores: te.Tensor) -> te.Tensor:
    def element(*index: Any) -> tirx.Expr:
        row = [0 if extents.is_one(n) else i for n, i in zip(spans.shape[:3], index, strict=False)]
        inside = tirx.all(spans(*row, 0) <= index[3], index[3] < spans(*row, 1))
        return tirx.Select(inside, scores(*index), tirx.const(-math.inf, "float32"))

    return tensor(scores.shape, element, "seen", {ROLE: "seen"})
