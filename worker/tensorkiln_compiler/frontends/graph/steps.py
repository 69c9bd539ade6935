"""Quantizers, and the steps behind a real tensor that has been dequantized.

Products and look-ups ask for those steps, so a model that wraps real operators in quantizers
becomes the same integer operators as one that names them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from tvm import relax

from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import emit
from tensorkiln_compiler.frontends.graph.elementwise import clip, unary
from tensorkiln_compiler.frontends.graph.movement import permute, reshape
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.ir.dtypes import BYTES, EIGHT_BITS, FLOAT8, highest, lowest

# Stored weights of fewer bits are multiplied as bytes.
_NARROW = {f"{sign}int{bits}": f"{sign}int8" for sign in ("", "u") for bits in (2, 4)}


class Steps(NamedTuple):
    """A real tensor as `(codes - zero) * scale`. Both broadcast against the codes."""

    codes: Value
    scale: Value
    zero: Value

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.rank == self.zero.rank == 0


def quantize(x: Value, scale: Value, zero: Value, dtype: str) -> Value:
    """`x / scale` to the nearest step, plus `zero`, saturated. `x` and `scale` are float32."""
    current().traits.quantized |= not x.is_constant
    if dtype in EIGHT_BITS and _are_plain(x, scale, zero):
        return emit(relax.op.quantize, x, scale, zero.to("int32"), out_dtype=dtype)
    if dtype == FLOAT8:
        if x.is_constant and scale.is_constant:
            return clip(x / scale, lowest(dtype), highest(dtype)).to(dtype)
        return emit(relax.op.quantize, x / scale, *_neutral(), out_dtype=dtype)
    steps, limits = unary("round", x / scale) + zero.to("float32"), ml_dtypes.iinfo(dtype)
    return clip(steps, int(limits.min), int(limits.max)).to("int32").to(dtype)


def _neutral() -> tuple[Value, Value]:
    return constant(1, "float32"), constant(0, "int32")


def dequantize(codes: Value, scale: Value, zero: Value) -> Value:
    """In float32, as `scale` is."""
    if codes.dtype in EIGHT_BITS and _are_plain(codes, scale, zero):
        result = emit(relax.op.dequantize, codes, scale, zero.to("int32"))
    elif codes.dtype == FLOAT8 and codes.data is None:
        result = emit(relax.op.dequantize, codes, *_neutral()) * scale
    else:
        wide = "int32" if "int" in codes.dtype else "float32"
        result = (codes.to(wide) - zero.to(wide)).to("float32") * scale
    if codes.dtype in (*EIGHT_BITS, *_NARROW) and codes.size != 0:
        codes = codes.to(_NARROW.get(codes.dtype, codes.dtype))
        return replace(result, origin=("dequantize", codes, scale, zero))
    return result


def _are_plain(x: Value, scale: Value, zero: Value) -> bool:
    """Whether Relax's own operator can stand for the quantizer, which passes then move and fold."""
    is_fixed = all(each.is_constant and not each.rank for each in (scale, zero))
    return is_fixed and 0 < scale.scalar < np.inf and x.data is None


def steps_of(x: Value) -> Steps | None:
    """Through reshapes, transposes and casts."""
    kind, *operands = x.origin or ("",)
    if kind == "dequantize":
        return Steps(*operands)
    if kind not in ("reshape", "permute", "cast") or not x.is_float:
        return None
    steps = steps_of(operands[0])
    if steps is None or kind == "cast":
        return steps

    def moved(value: Value) -> Value:
        return permute(value, operands[1]) if kind == "permute" else reshape(value, x.shape)

    if steps.is_per_tensor:
        return steps._replace(codes=moved(steps.codes))
    if not all(each.is_constant for each in steps):
        return None
    scale, zero = (_follow(each, steps.codes, moved) for each in steps[1:])
    return Steps(moved(steps.codes), scale, zero)


def _follow(parameter: Value, codes: Value, moved: Callable[[Value], Value]) -> Value:
    if not parameter.rank:
        return parameter
    whole = constant(np.broadcast_to(parameter.array(), codes.array().shape))
    return constant(collapsed(moved(whole).array()))


def rearranged_filters(weights: Value, move: Callable[[Value], Value]) -> Value:
    """`move` may add zeros. The result keeps the steps, if each filter then has one scale."""
    result, steps = move(weights), steps_of(weights) if weights.is_constant else None
    if steps is None or steps.codes.dtype not in BYTES:
        return result
    shape = steps.codes.array().shape
    codes, scale, zero = (move(constant(np.broadcast_to(x.array(), shape))) for x in steps)
    scales = scale.array()
    largest = scales.max(tuple(range(1, scales.ndim)), keepdims=True)
    if not ((scales == largest) | (scales == 0) & (codes.array() == zero.array())).all():
        return result
    return replace(result, origin=("dequantize", codes, constant(largest), zero))


def collapsed(array: np.ndarray) -> np.ndarray:
    """With one entry along each axis whose entries are all the same."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if not array.strides[axis] or (array == first).all():
            array = first
    return array


def eight_bit_operands(x: Value, weights: Value, axis: int) -> tuple[Value, Value, Value] | None:
    """The operands of a product in steps, and a vector or number that scales its sums.

    `axis` is that of the weights along which the result's channels lie.
    """
    right = steps_of(weights) if weights.is_constant and x.data is None else None
    left = steps_of(x) if right else None
    if left is None or right is None or not left.is_per_tensor or x.dtype == "float64":
        return None
    scale = collapsed(np.broadcast_to(right.scale.array(), right.codes.array().shape))
    if scale.size != scale.shape[axis]:
        return None
    factor = left.scale * constant(scale.reshape(-1 if scale.size > 1 else ()))
    if left.codes.dtype == right.codes.dtype == FLOAT8:
        return left.codes, right.codes, factor
    if left.codes.dtype in BYTES and right.codes.dtype in BYTES:
        centred = [each.codes.to("int16") - each.zero.to("int16") for each in (left, right)]
        return centred[0], centred[1], factor
    return None
