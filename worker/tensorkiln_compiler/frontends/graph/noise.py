"""Random numbers, from Widynski's counter-based generator Squares.

An element's counter is its position plus an offset for its operator, and each call has its own
key. Verification fixes the key, and gives the original model the same numbers in place of its own.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tensorkiln.loading.seeding import REFERENCE_KEY
from tensorkiln_compiler.frontends.graph import dims, team_kernel
from tensorkiln_compiler.frontends.graph.builder import NeedsKey, current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import unary
from tensorkiln_compiler.frontends.graph.movement import reshape
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value

WORD = 2**32
# float32 holds the middle of each of this many steps between 0 and 1.
_LEVELS = 2**23

# From the name of a stream: an int64 tensor of words, each below WORD.
Words = Callable[[str], Any]
# Applies "float32", "log", "sqrt" or "cos" to a tensor.
Apply = Callable[[str, Any], Any]


def formula(normal: bool, words: Words, stream: str, apply: Apply) -> Any:
    """float32: standard normal, or uniform strictly between 0 and 1. It takes any kind of tensor
    that has Python's operators."""

    def uniform(name: str) -> Any:
        return (apply("float32", words(name) // (WORD // _LEVELS)) + 0.5) * (1 / _LEVELS)

    if not normal:
        return uniform(stream)
    angle = uniform(f"{stream}/angle") * (2 * math.pi)
    return apply("sqrt", apply("log", uniform(stream)) * -2.0) * apply("cos", angle)


def draw(normal: bool, shape: Sequence[Dim], stream: str) -> Value:
    def apply(name: str, x: Value) -> Value:
        return x.to(name) if name == "float32" else unary(name, x)

    return formula(normal, lambda name: draw_words(shape, name), stream, apply)


def draw_words(shape: Sequence[Dim], stream: str) -> Value:
    graph = current()
    if graph.key is None:
        raise NeedsKey
    # A function that is called twice, or a step of a loop, must not repeat its numbers.
    repeats = [graph.draws[graph.node, stream], *graph.steps]
    graph.draws[graph.node, stream] += 1

    def write(kernel: TeamKernel, out: Array) -> None:
        def held(value: tirx.Expr) -> tirx.Expr:
            return kernel.variable(value, "uint64")[0]

        half = _unsigned(32)
        with kernel.each(out.shape[0]) as position:
            key, counter = held(kernel.size(graph.key)), _unsigned(_offset(stream))
            for level, count in enumerate(repeats):
                shift = kernel.size(count).astype("uint64") * _unsigned(_offset(f"level {level}"))
                counter += tirx.Select(key == _unsigned(REFERENCE_KEY), _unsigned(0), shift)
            x = first = held((counter + position.astype("uint64")) * key)
            for term in (first, first + key, first):
                x = held(x * x + term)
                x = held(x >> half | x << half)
            out[position] = (x * x + first + key) >> half

    return reshape(
        team_kernel.run("random_bits", write, [], [([dims.product(shape)], "int64")])[0], shape
    )


def reference_words(positions: Any, stream: str) -> Any:
    """What `draw_words` gives with REFERENCE_KEY, in signed arithmetic that any runtime has."""

    def high(x: Any) -> Any:
        return (x - x % WORD) // WORD % WORD

    x = first = (positions + _offset(stream)) * REFERENCE_KEY
    for term in (first, first + REFERENCE_KEY, first):
        x = x * x + term
        x = x * WORD + high(x)
    return high(x * x + first + REFERENCE_KEY)


def _offset(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 2 | 1


def _unsigned(number: int) -> tirx.Expr:
    return tirx.const(number, "uint64")
