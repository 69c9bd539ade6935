"""Finds the 64-bit dividends that fit in a word, as nearly all do that make up an index.

A full division is a loop, and a driver takes minutes to compile a kernel with hundreds of those.
"""

from __future__ import annotations

import math
from typing import Any

from tvm import tirx

# The runtime keeps a tensor's bytes, and a grid's threads, within this: see `runtime/vulkan/`.
MOST_ELEMENTS = 2**30


class Bounds:
    """On the sizes of integers, whatever their signs."""

    def __init__(self) -> None:
        self.known: dict[tirx.Var, float] = {}

    def note_length(self, length: Any) -> None:
        """That of a buffer, which none of its factors exceeds."""
        if isinstance(length, tirx.Var):
            self.known.setdefault(length, MOST_ELEMENTS)
        elif isinstance(length, tirx.Mul):
            self.note_length(length.a)
            self.note_length(length.b)

    def fits_word(self, node: Any) -> bool:
        return self(node) < 2**31

    def __call__(self, node: Any) -> float:
        match node:
            case tirx.IntImm():
                return abs(int(node.value))
            case tirx.Var():
                return self.known.get(node, math.inf)
            case tirx.Add() | tirx.Sub():
                return self(node.a) + self(node.b)
            case tirx.Mul():
                return max(self(node.a), 1) * max(self(node.b), 1)
            case tirx.Div() if isinstance(node.b, tirx.IntImm):
                return self(node.a) / max(self(node.b), 1)
            case tirx.Div() | tirx.RShift():
                return self(node.a)
            case tirx.Mod():
                return min(self(node.a), self(node.b))
            case tirx.BitwiseAnd() if isinstance(node.b, tirx.IntImm) and node.b.value >= 0:
                return self(node.b)
            case tirx.Min() | tirx.Max():
                return max(self(node.a), self(node.b))
            case tirx.Select():
                return max(self(node.true_value), self(node.false_value))
            case tirx.Let():
                self.known[node.var] = self(node.value)
                return self(node.body)
            case tirx.Cast() if str(node.ty.dtype) == "int64":
                source = str(node.value.ty.dtype)
                return min(self(node.value), 2**31 - 1) if source == "int32" else math.inf
        return math.inf
