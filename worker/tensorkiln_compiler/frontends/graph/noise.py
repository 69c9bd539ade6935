"""Random numbers for a library that keeps no state: a hash of each element's position."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import unary
from tensorkiln_compiler.frontends.graph.movement import iota, reshape
from tensorkiln_compiler.frontends.graph.value import Value

# Rounds of a quadratic map modulo a prime. It needs only what every runtime can do exactly in
# 64-bit integers, so that the original model can be given the very same numbers.
PRIME = 2**31 - 1
MULTIPLIERS = (1583458089, 784588716, 1954369643)
LEVELS = 2**23


def stream_of(name: str) -> int:
    return zlib.crc32(name.encode()) % PRIME


def uniform(shape: Sequence[Dim], stream: int) -> Value:
    """float32, strictly between 0 and 1."""
    current().traits.random = True
    state = iota(dims.product(shape))
    for multiplier in MULTIPLIERS:
        state = (state * multiplier + stream) % PRIME
        state = (state * state + state // 7) % PRIME
    return reshape(((state % LEVELS).to("float32") + 0.5) / LEVELS, shape)


def normal(shape: Sequence[Dim], stream: int) -> Value:
    radius = unary("sqrt", unary("log", uniform(shape, stream)) * -2)
    return radius * unary("cos", uniform(shape, stream // 3 + 1) * (2 * math.pi))
