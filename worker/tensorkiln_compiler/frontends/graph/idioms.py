"""Recognises layers that a model spells out as formulas, and gives the one operator for each.

Old opsets have no LayerNormalization or Gelu, and many PyTorch models write their own. The
formula's own operations are then unused, and are dropped when the module is finished.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph.elementwise import binary, mish, unary
from tensorkiln_compiler.frontends.graph.reductions import layer_norm, rms_norm
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.ir.dtypes import HALVES


def recognise(value: Value) -> Value:
    if value.is_float and value.origin:
        for idiom in (_normalization, _affine, _narrowed_normalization, _gelu, _mish):
            if found := idiom(value):
                return found
    return value


def _made_by(value: Value, name: str) -> tuple[Any, ...]:
    return value.origin[1:] if value.origin[:1] == (name,) else ()


def _either_way(value: Value, name: str) -> list[tuple[Any, ...]]:
    operands = _made_by(value, name)
    return [operands, operands[::-1]] if operands else []


def _mean_over_last_axes(value: Value) -> tuple[Any, ...]:
    """The operand and the first of the axes."""
    x, axes, keep = _made_by(value, "mean") or (None, None, False)
    return (x, axes[0]) if keep and axes == list(range(axes[0], x.rank)) else ()


def _over_root(value: Value) -> tuple[Any, ...]:
    """`a` and `b`, if the value is a / sqrt(b)."""
    if (quotient := _made_by(value, "divide")) and (root := _made_by(quotient[1], "sqrt")):
        return quotient[0], root[0]
    for a, factor in _either_way(value, "multiply"):
        if root := _made_by(factor, "rsqrt"):
            return a, root[0]
        if _made_by(factor, "divide") and (inner := _over_root(factor)) and inner[0].scalar == 1:
            return a, inner[1]
    return ()


def _normalization(value: Value) -> Value | None:
    x, below = _over_root(value) or (None, None)
    # In half precision a tiny epsilon is zero, and so is not added at all.
    for spread, epsilon in [*_either_way(below, "add"), (below, constant(0))] if below else ():
        squares, axis = _mean_over_last_axes(spread) or (None, None)
        if epsilon.scalar is None or not squares or _made_by(squares, "multiply") != (x, x):
            continue
        original, centre = _made_by((_made_by(x, "cast") or (x,))[0], "subtract") or (None, None)
        if centre and _mean_over_last_axes(centre) == (original, axis):
            return layer_norm(original, axis, None, None, float(epsilon.scalar)).to(x.dtype)
        return rms_norm(x, axis, None, float(epsilon.scalar))
    return None


def _affine(value: Value) -> Value | None:
    for normal, given in _either_way(value, "multiply") + _either_way(value, "add"):
        if normal.origin[:1] not in (("layer_norm",), ("rms_norm",)):
            continue
        kind, x, axis, *parameters, epsilon = normal.origin
        if not given.is_constant or given.shape != x.shape[axis:]:
            continue
        if value.origin[0] == "multiply" and not any(parameters):
            if kind == "rms_norm":
                return rms_norm(x, axis, given, epsilon)
            return layer_norm(x, axis, given, None, epsilon)
        if value.origin[0] == "add" and kind == "layer_norm" and parameters[1] is None:
            return layer_norm(x, axis, parameters[0], given, epsilon)
    return None


def _narrowed_normalization(value: Value) -> Value | None:
    """Widening around an RMS norm is what the operator does by itself."""
    (normal,) = _made_by(value, "cast") or (value,)
    wide, axis, scale, epsilon = _made_by(normal, "rms_norm") or (value, 0, value, 0)
    (x,) = _made_by(wide, "cast") or (None,)
    if x and scale is None and x.dtype == value.dtype and x.dtype in HALVES:
        return rms_norm(x, axis, None, epsilon)
    return None


def _factors(value: Value, depth: int = 2) -> list[Value]:
    operands = _made_by(value, "multiply") if depth else ()
    return [*operands, *[inner for outer in operands for inner in _factors(outer, depth - 1)]]


def _evaluate(value: Value, x: Value, points: Value, used: list[str]) -> Value | None:
    """The value if `x` were `points`, provided that it is a short smooth formula in `x` alone."""
    if value is x:
        return points
    if value.scalar is not None:
        return constant(float(value.scalar), "float64")
    name, *operands = value.origin or ("",)
    used.append(name)
    if name not in ("add", "multiply", "divide", "erf", "tanh") or len(used) > 16:
        return None
    results = []
    for operand in operands:
        if (result := _evaluate(operand, x, points, used)) is None:
            return None
        results.append(result)
    return unary(name, *results) if len(results) == 1 else binary(name, *results)


def _gelu(value: Value) -> Value | None:
    points = constant(np.linspace(-6, 6, 49))
    for x in _factors(value):
        used: list[str] = []
        if x.data is not None or x.shape != value.shape:
            continue
        curve = _evaluate(value, x, points, used)
        if curve is None or ("erf" in used) == ("tanh" in used):
            continue
        name = "gelu" if "erf" in used else "gelu_tanh"
        slack = {"float16": 5e-4, "bfloat16": 4e-3, "float32": 1e-6}.get(value.dtype, 1e-12)
        if np.allclose(curve.array(), unary(name, points).array(), rtol=0, atol=slack):
            return unary(name, x)
    return None


def _mish(value: Value) -> Value | None:
    for x, factor in _either_way(value, "multiply"):
        if (inner := _made_by(factor, "tanh")) and _made_by(inner[0], "softplus") == (x,):
            return mish(x)
    return None
