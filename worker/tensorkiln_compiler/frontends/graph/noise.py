"""Random numbers for a library that keeps no state: a hash of each element's position.

The formulas use only what every runtime does alike, and take any kind of tensor that has Python's
operators. The original model is verified with the very same numbers in place of its own.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import unary
from tensorkiln_compiler.frontends.graph.movement import iota, reshape
from tensorkiln_compiler.frontends.graph.value import Value

_PRIME = 2**31 - 1
_MULTIPLIERS = (1583458089, 784588716, 1954369643)
LEVELS = 2**23

# Applies "float32", "log", "sqrt" or "cos" to a tensor.
Apply = Callable[[str, Any], Any]


def _uniform(positions: Any, seed: str, apply: Apply) -> Any:
    stream = zlib.crc32(seed.encode()) % _PRIME
    for multiplier in _MULTIPLIERS:
        positions = (positions * multiplier + stream) % _PRIME
        positions = (positions * positions + positions // 7) % _PRIME
    return (apply("float32", positions % LEVELS) + 0.5) * (1 / LEVELS)


def formula(normal: bool, positions: Any, seed: str, apply: Apply) -> Any:
    """float32 from int64 positions: standard normal, or uniform strictly between 0 and 1."""
    first = _uniform(positions, seed, apply)
    if not normal:
        return first
    angle = _uniform(positions, f"{seed}/angle", apply) * (2 * math.pi)
    return apply("sqrt", apply("log", first) * -2.0) * apply("cos", angle)


def draw(normal: bool, shape: Sequence[Dim], seed: str) -> Value:
    def apply(name: str, x: Value) -> Value:
        return x.to(name) if name == "float32" else unary(name, x)

    current().traits.random = True
    return reshape(formula(normal, iota(dims.product(shape)), seed, apply), shape)
