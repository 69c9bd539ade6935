"""The element types that a library can take, return and compute in."""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")


class ElementType(NamedTuple):
    bits: int
    lowest: float
    highest: float
    # Those of a float, with the one that is not stored. An integer has none.
    significant_bits: int = 0


TYPES = {
    "float16": ElementType(16, -math.inf, math.inf, 11),
    "bfloat16": ElementType(16, -math.inf, math.inf, 8),
    "float32": ElementType(32, -math.inf, math.inf, 24),
    "float64": ElementType(64, -math.inf, math.inf, 53),
    "bool": ElementType(8, 0, 1),
    **{f"int{n}": ElementType(n, -(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{f"uint{n}": ElementType(n, 0, 2**n - 1) for n in (8, 16, 32, 64)},
}
DTYPES = tuple(TYPES)
FLOATS = tuple(name for name, each in TYPES.items() if each.significant_bits)
HALVES = tuple(name for name in FLOATS if TYPES[name].bits == 16)
# What our own operators and kernels take. They accumulate in float32, too narrow for float64.
SINGLE_AND_HALVES = tuple(name for name in FLOATS if TYPES[name].bits <= 32)
# The half type of a spec's `precision`.
HALF_OF = {"fp16": "float16", "bf16": "bfloat16"}


def is_float(dtype: object) -> bool:
    """Of a name, or of NumPy's or TVM's type. A vector, as float32x8, counts as its element."""
    return str(dtype).partition("x")[0] in FLOATS


def lowest(dtype: str) -> float:
    return TYPES[dtype].lowest


def highest(dtype: str) -> float:
    return TYPES[dtype].highest
