"""ATen's operators that make a tensor from numbers: fills, ranges and windows."""

from __future__ import annotations

import math
from typing import Any

from tensorkiln_compiler.frontends.graph import movement
from tensorkiln_compiler.frontends.graph.elementwise import maximum, unary, where
from tensorkiln_compiler.frontends.graph.movement import full, iota
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts


@converts("arange")
def _arange(*numbers: Any, out: str) -> Value:
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_whole = not any(
        isinstance(n, float) or (isinstance(n, Value) and n.is_float) for n in numbers
    )
    return movement.arange(
        *(typed(n, "int64" if is_whole else "float64") for n in (start, stop, step))
    )


def _cosine_window(length: Any, periodic: bool, *terms: float) -> Value:
    """Older PyTorch has no decomposition for these."""
    steps = movement.arange(*(typed(n, "int64") for n in (0, length, 1))).to("float64")
    span = typed(length, "float64") - (not periodic)
    angle = steps * (2 * math.pi) / maximum(span, 1)
    waves = [unary("cos", angle * k) * term for k, term in enumerate(terms)]
    return where(typed(length, "int64").equals(1), 1, sum(waves[1:], waves[0]))


@converts("hann_window")
def _hann_window(length: Any, periodic: bool = True) -> Value:
    return _cosine_window(length, periodic, 0.5, -0.5)


@converts("hamming_window")
def _hamming_window(length: Any, periodic: bool = True, a: float = 0.54, b: float = 0.46) -> Value:
    return _cosine_window(length, periodic, a, -b)


@converts("blackman_window")
def _blackman_window(length: Any, periodic: bool = True) -> Value:
    return _cosine_window(length, periodic, 0.42, -0.5, 0.08)


convert_all(
    {
        "full": lambda shape, fill, *, out: full(shape, typed(fill, out), out),
        "zeros empty.memory_format empty_strided empty_permuted": lambda shape, *_, out: full(
            shape, 0, out
        ),
        "ones": lambda shape, *, out: full(shape, 1, out),
        "full_like fill": lambda x, fill, *, out: full(x.shape, typed(fill, out), out),
        "zeros_like empty_like": lambda x, *, out: full(x.shape, 0, out),
        "ones_like": lambda x, *, out: full(x.shape, 1, out),
        "new_full": lambda _, shape, fill, *, out: full(shape, typed(fill, out), out),
        "new_zeros new_empty": lambda _, shape, *, out: full(shape, 0, out),
        "new_ones": lambda _, shape, *, out: full(shape, 1, out),
        "scalar_tensor": lambda number, *, out: typed(number, out),
        "prims.iota": lambda length, *, start, step, requires_grad: iota(length) * step + start,
    }
)
