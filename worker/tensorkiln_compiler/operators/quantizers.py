"""The elementwise operators around the products of quantized models."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import FLOAT8, highest
from tensorkiln_compiler.ir.operator import ELEMENTWISE, Operator, tensor, wide

# Adding this leaves the nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_FLOAT8 = ml_dtypes.finfo(FLOAT8)


@dataclass(frozen=True)
class Requantize(Operator):
    """Rounds a real tensor, adds `zero`, and keeps the result between `low` and `high`.

    The tensor is the one input, or `x1 * k1 + x2 * k2 + ... + c` of inputs in that order, which
    broadcast. So a product's sums, their bias and a residual become steps in one expression.
    """

    name: ClassVar[str] = "requantize"
    fusion: ClassVar[int] = ELEMENTWISE
    dtype: str
    zero: int
    low: float
    high: float
    by_bits: bool = False
    """Round by an addition, which spares a CPU two conversions."""

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        rank = max(len(each.shape) for each in inputs)
        sizes = zip(*([1] * (rank - len(x.shape)) + list(x.shape) for x in inputs), strict=True)
        shape = [next((n for n in axis if not extents.is_one(n)), 1) for axis in sizes]

        def element(*index: Any) -> tirx.Expr:
            *pairs, total = (wide(_broadcast(each, shape, index)) for each in inputs)
            # Each sum has one product, so there is one way to fuse it, wherever the kernel ends.
            for value, factor in zip(pairs[::2], pairs[1::2], strict=True):
                total = value * factor + total
            return self._rounded(total)

        return tensor(shape, element, self.name)

    def _rounded(self, value: tirx.Expr) -> tirx.Expr:
        within = _clamped(value, self.low - self.zero, self.high - self.zero)
        if self.dtype == FLOAT8:
            return within.astype(FLOAT8)
        if not self.by_bits:
            return (tirx.nearbyint(within).astype("int32") + self.zero).astype(self.dtype)
        # Ties go to the even step before the zero point is added.
        odd = self.zero % 2
        raised = within + _number(_ROUNDER + self.zero - odd)
        return tirx.reinterpret("int32", raised + _number(1) if odd else raised).astype(self.dtype)


@dataclass(frozen=True)
class FlipSign(Operator):
    """int8 as uint8 that is 128 larger, or the other way round."""

    name: ClassVar[str] = "flip_sign"
    fusion: ClassVar[int] = ELEMENTWISE

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (steps,) = inputs
        dtype, shift = flipped(str(steps.dtype))
        return tensor(
            steps.shape, lambda *i: (steps(*i).astype("int32") + shift).astype(dtype), self.name
        )


def flipped(dtype: str) -> tuple[str, int]:
    """The other type of byte, and what a step gains in it."""
    return ("uint8", 128) if dtype == "int8" else ("int8", -128)


@dataclass(frozen=True)
class RoundToFloat8(Operator):
    """The nearest finite float8, as float32, for targets that have no such type."""

    name: ClassVar[str] = "round_to_float8"
    fusion: ClassVar[int] = ELEMENTWISE

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (values,) = inputs

        def element(*index: Any) -> tirx.Expr:
            value = _clamped(values(*index), -highest(FLOAT8), highest(FLOAT8))
            # By comparisons, which every target's epilogues have.
            size, step = tirx.abs(values(*index)), _number(2.0 ** (_FLOAT8.minexp - _FLOAT8.nmant))
            for exponent in range(_FLOAT8.minexp + 1, _FLOAT8.maxexp):
                own = _number(2.0 ** (exponent - _FLOAT8.nmant))
                step = tirx.Select(size >= _number(2.0**exponent), own, step)
            return tirx.nearbyint(value / step) * step

        return tensor(values.shape, element, self.name)


@dataclass(frozen=True)
class WholeSums(Operator):
    """The cast to int32 of an integer product that was summed in fp32."""

    name: ClassVar[str] = "whole_sums"
    fusion: ClassVar[int] = ELEMENTWISE

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (sums,) = inputs
        return tensor(sums.shape, lambda *index: sums(*index).astype("int32"), self.name)


def _broadcast(source: te.Tensor, shape: list[Any], index: tuple[Any, ...]) -> tirx.Expr:
    """TVM fuses it as an epilogue only if an operand of the whole shape gets the index itself."""
    first = len(shape) - len(source.shape)
    axes = zip(source.shape, shape[first:], index[first:], strict=True)
    zero = extents.as_expression(0)
    return source(*(zero if extents.is_one(n) > extents.is_one(m) else i for n, m, i in axes))


def _clamped(value: tirx.Expr, low: float, high: float) -> tirx.Expr:
    return tirx.min(tirx.max(value, _number(low)), _number(high))


def _number(value: float) -> tirx.Expr:
    return tirx.const(float(value), "float32")
