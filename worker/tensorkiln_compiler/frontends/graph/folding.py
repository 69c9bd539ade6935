"""The elementwise operators on what is known at compile time: arrays of numbers, and sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.value import Value, constant, exact_entries
from tensorkiln_compiler.ir.dtypes import HALVES


def truncated(a: Dim, b: Dim) -> Dim | None:
    return a // b if dims.at_most(0, a) and dims.at_most(0, b) else None


def _low_bits(size: Dim, mask: Dim) -> Dim | None:
    """For a mask that keeps the last bits, as 7 does, or clears them, as ~7 does."""
    if not isinstance(mask, int):
        return _low_bits(mask, size) if isinstance(size, int) else None
    if mask >= 0:
        return size % (mask + 1) if mask & (mask + 1) == 0 else None
    return size // -mask * -mask if (-mask).bit_count() == 1 else None


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# Each operator on arrays, and on sizes (None where the result is no size).
BINARY: dict[str, tuple[Callable[..., Any], Callable[[Any, Any], Any] | None]] = {
    "add": (np.add, operator.add),
    "subtract": (np.subtract, operator.sub),
    "multiply": (np.multiply, operator.mul),
    "divide": (_divide, truncated),
    "floor_divide": (np.floor_divide, operator.floordiv),
    "floor_mod": (np.mod, operator.mod),
    "mod": (np.fmod, lambda a, b: None if truncated(a, b) is None else a % b),
    "power": (np.power, None),
    "atan2": (np.arctan2, None),
    "minimum": (np.minimum, dims.minimum),
    "maximum": (np.maximum, dims.maximum),
    "equal": (np.equal, dims.equal),
    "not_equal": (np.not_equal, lambda a, b: 1 - dims.equal(a, b)),
    "less": (np.less, dims.less),
    "greater": (np.greater, lambda a, b: dims.less(b, a)),
    "less_equal": (np.less_equal, lambda a, b: 1 - dims.less(b, a)),
    "greater_equal": (np.greater_equal, lambda a, b: 1 - dims.less(a, b)),
    "logical_and": (np.logical_and, operator.mul),
    "logical_or": (np.logical_or, dims.maximum),
    "bitwise_and": (np.bitwise_and, _low_bits),
    "bitwise_or": (np.bitwise_or, None),
    "bitwise_xor": (np.bitwise_xor, None),
    "left_shift": (np.left_shift, lambda a, b: a * 2**b if b in range(31) else None),
    "right_shift": (np.right_shift, lambda a, b: a // 2**b if b in range(31) else None),
}


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(x)


UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{
        name: getattr(np, name)
        for name in ("abs", "ceil", "floor", "trunc", "round", "sign", "sqrt", "exp", "log",
                     "sin", "cos", "tan", "sinh", "cosh", "tanh", "expm1", "log1p", "isnan",
                     "logical_not", "bitwise_not")
    },
    **{f"a{name}": getattr(np, f"arc{name}")
       for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": _erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}  # fmt: skip
UNARY_ON_SIZES: dict[str, Callable[[Any], Any]] = {
    "floor": lambda size: size // 1,
    "ceil": lambda size: -(-size // 1),
    "abs": lambda size: dims.maximum(size, -size),
    "relu": lambda size: dims.maximum(size, 0),
    "logical_not": lambda size: 1 - size,
}


def numbers_of(value: Value) -> np.ndarray:
    array = value.array()
    return array.astype(np.float32) if value.dtype in HALVES else array


def fold_sizes(
    function: Callable[..., Any] | None, values: Sequence[Value], dtype: str
) -> Value | None:
    entries = [exact_entries(value) for value in values]
    if function is None or any(entry is None for entry in entries):
        return None
    result = np.asarray(np.frompyfunc(function, len(values), 1)(*entries), object)
    return None if any(entry is None for entry in result.flat) else constant(result, dtype)


def is_rounded(value: Value) -> bool:
    """Whether the model holds only a rounding of an exact size, as of `n / 3`. Its floor is the
    same, but further arithmetic would let the two fall on different sides of a whole number."""
    if value.data is None or value.is_constant:
        return False
    return any(dims.denominator(entry).bit_count() > 1 for entry in value.data.flat)
