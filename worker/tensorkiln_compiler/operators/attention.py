"""Scaled dot-product attention, with any elementwise change to the scores."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.operator import ROLE, Operator, reduce_axis, tensor, wide

SCORE_OPS: dict[str, Callable[..., tirx.Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": tirx.max,
    "minimum": tirx.min,
    "tanh": tirx.tanh,
    "where": tirx.Select,
}
Safety = bool | Literal["empty"]


class ScoreStep(NamedTuple):
    """One of `SCORE_OPS`. An operand is None (the score so far), a float or an input's index."""

    op: str
    operands: Sequence[int | float | None]


@dataclass(frozen=True)
class Attention(Operator):
    """Gives `[batch, queries, heads * depth]` in fp32.

    `sources` places Q, K and V, each as an input's index and a first column: the input is
    `[batch, length, columns]`, so one merged projection can serve all three without a copy.
    Or it is `[batch, heads, length, depth]`, where adjacent heads may share one of fewer.
    Other inputs broadcast to `[batch, heads, queries, keys]`.
    Where `safe` is "empty", a row with every score at minus infinity gives zeros and not NaN, as in
    PyTorch. Where it is True, so does every row whose softmax is NaN, as in PyTorch's ONNX exports.
    """

    name: ClassVar[str] = "attention"
    heads: int
    depth: int
    sources: Sequence[Sequence[int]]
    steps: Sequence[ScoreStep]
    safe: Safety

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        def head(which: int, b: Any, h: Any, position: Any, d: Any) -> tirx.Expr:
            index, first = self.sources[which]
            if len(inputs[index].shape) == 4:
                group = self.heads // int(inputs[index].shape[1])
                return wide(inputs[index][b, h // group, position, d])
            return wide(inputs[index][b, position, first + (h * self.depth + d)])

        batch, *_, queries, _ = inputs[self.sources[0][0]].shape
        keys = inputs[self.sources[1][0]].shape[-2]
        rows, depth = [batch, self.heads, queries], self.depth
        d = reduce_axis(depth, "d")
        j1, j2, j3 = (reduce_axis(keys, "j") for _ in range(3))

        def dot(b: Any, h: Any, i: Any, j: Any) -> tirx.Expr:
            return te.sum(head(0, b, h, i, d) * head(1, b, h, j, d), d)

        dots = tensor([*rows, keys], dot, "dots", {ROLE: "dots"})
        scores = tensor(
            dots.shape,
            lambda *i: change_score(self.steps, dots(*i), inputs, i),
            "scores",
            {ROLE: "scores"},
        )
        peak = tensor(rows, lambda *i: te.max(scores(*i, j1), j1), "peak")
        weights = tensor(dots.shape, lambda *i: tirx.exp(scores(*i) - peak(*i[:3])), "weights")
        total = tensor(rows, lambda *i: te.sum(weights(*i, j2), j2), "total")
        mixed = tensor(
            [*rows, depth],
            lambda b, h, i, c: te.sum(weights[b, h, i, j3] * head(2, b, h, j3, c), j3),
            "mixed",
            {ROLE: "mixed"},
        )

        def element(b: Any, i: Any, c: Any) -> tirx.Expr:
            row = b, c // depth, i
            return normalized(mixed(*row, c % depth), total(*row), peak(*row), self.safe)

        return tensor([batch, queries, self.heads * depth], element, self.name, self.annotation())


def normalized(value: tirx.Expr, total: tirx.Expr, peak: tirx.Expr, safe: Safety) -> tirx.Expr:
    zero = tirx.const(0, "float32")
    if safe == "empty":
        return tirx.Select(peak.equal(-math.inf), zero, value / total)
    return tirx.Select(total > 0, value / total, zero) if safe else value / total


def change_score(
    steps: Sequence[ScoreStep], score: tirx.Expr, inputs: Sequence[te.Tensor], index: Any
) -> tirx.Expr:
    def read(operand: int | float | None) -> tirx.Expr:
        if operand is None:
            return score
        if isinstance(operand, float):
            return tirx.const(operand, "float32")
        source = inputs[operand]
        sizes = zip(source.shape, index[4 - len(source.shape) :], strict=True)
        value = source(*(0 if extents.is_one(size) else i for size, i in sizes))
        return value if str(source.dtype) == "bool" else wide(value)

    for op, operands in steps:
        score = SCORE_OPS[op](*map(read, operands))
    return score
