"""The element types that a library can take, return and compute in."""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy "bfloat16" and "float8_e4m3fn")


class ElementType(NamedTuple):
    bits: int
    lowest: float
    highest: float
    # Those of a float, with the one that is not stored. An integer has none.
    significant_bits: int = 0


FLOAT8 = "float8_e4m3fn"
TYPES = {
    FLOAT8: ElementType(8, -448, 448, 4),
    "float16": ElementType(16, -math.inf, math.inf, 11),
    "bfloat16": ElementType(16, -math.inf, math.inf, 8),
    "float32": ElementType(32, -math.inf, math.inf, 24),
    "float64": ElementType(64, -math.inf, math.inf, 53),
    "bool": ElementType(8, 0, 1),
    **{f"int{n}": ElementType(n, -(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
    **{f"uint{n}": ElementType(n, 0, 2**n - 1) for n in (8, 16, 32, 64)},
}
# A float of eight bits lies only between a quantizer and a product. Nothing computes in it.
DTYPES = tuple(name for name in TYPES if name != FLOAT8)
FLOATS = tuple(name for name in DTYPES if TYPES[name].significant_bits)
BYTES = ("int8", "uint8")
EIGHT_BITS = (*BYTES, FLOAT8)
HALVES = tuple(name for name in FLOATS if TYPES[name].bits == 16)
# What our own operators and kernels take. They accumulate in float32, too narrow for float64.
SINGLE_AND_HALVES = tuple(name for name in FLOATS if TYPES[name].bits <= 32)
# The half type of a spec's `precision`.
HALF_OF = {"fp16": "float16", "bf16": "bfloat16"}
EIGHT_BITS_OF = {"int8": "int8", "fp8": FLOAT8}


def is_float(dtype: object) -> bool:
    """Of a name, or of NumPy's or TVM's type. A vector, as float32x8, counts as its element."""
    return str(dtype).partition("x")[0] in FLOATS


def accumulator(operand: object) -> str:
    """The type that a product of such operands is summed in. Integers are summed exactly."""
    return "float32" if TYPES[str(operand)].significant_bits else "int32"


def lowest(dtype: str) -> float:
    return TYPES[dtype].lowest


def highest(dtype: str) -> float:
    return TYPES[dtype].highest
