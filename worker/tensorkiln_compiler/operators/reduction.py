"""Pooling, norms and softmax. Each gives fp32; scale, shift and the cast are its epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import lowest
from tensorkiln_compiler.ir.operator import (
    ROLE,
    Operator,
    Windowed,
    reduce_axis,
    side_by_side,
    tensor,
    wide,
)

_FIRST = {ROLE: "first"}


@dataclass(frozen=True)
class Pool(Windowed):
    """The maximum or the sum of each window of an NHWC image."""

    name: ClassVar[str] = "pool"
    maximum: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (image,) = inputs
        border = lowest(str(image.dtype)) if self.maximum else 0
        padded = self.padded(image, tirx.const(border, image.dtype))
        ky, kx = self.taps()
        reduce = te.max if self.maximum else te.sum

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            return reduce(wide(padded(n, *self.position(y, x, ky, kx), c)), axis=[ky, kx])

        shape = [image.shape[0], *self.output_size(*image.shape[1:3]), image.shape[3]]
        return tensor(shape, element, self.name, self.annotation())


@dataclass(frozen=True)
class SpatialMean(Operator):
    """The mean over the height and width of an NHWC image."""

    name: ClassVar[str] = "spatial_mean"
    keepdims: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (image,) = inputs
        batch, height, width, channels = image.shape
        y, x = reduce_axis(height, "y"), reduce_axis(width, "x")
        total = tensor(
            [batch, channels], lambda n, c: te.sum(wide(image[n, y, x, c]), [y, x]), "total", _FIRST
        )
        shape = [batch, 1, 1, channels] if self.keepdims else [batch, channels]
        count = wide(height * width)
        return tensor(shape, lambda *i: total[i[0], i[-1]] / count, self.name, self.annotation())


@dataclass(frozen=True)
class Normalize(Operator):
    """Layer norm over the last axis, or RMS norm where not `centred`."""

    name: ClassVar[str] = "normalize"
    epsilon: float
    centred: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        return self.standardized(inputs[0], self.annotation())

    def standardized(self, rows: te.Tensor, annotation: dict[str, str]) -> te.Tensor:
        width = wide(rows.shape[-1])
        total = None
        if self.centred:
            total = _over_rows(rows, te.sum, lambda *i: wide(rows(*i)), "total", _FIRST)

        # The deviations are squared, not the values: E[x²] - E[x]² cancels when the mean is large.
        def deviation(*index: Any) -> tirx.Expr:
            value = wide(rows(*index))
            return value if total is None else value - total(*index[:-1]) / width

        role = None if self.centred else _FIRST
        squares = _over_rows(
            rows, te.sum, lambda *i: deviation(*i) * deviation(*i), "squares", role
        )

        def element(*index: Any) -> tirx.Expr:
            return deviation(*index) * tirx.rsqrt(squares(*index[:-1]) / width + self.epsilon)

        return tensor(rows.shape, element, self.name, annotation)


@dataclass(frozen=True)
class GroupNormalize(Operator):
    """Standardizes each of `groups` runs of channels, over all pixels of a channels-last image."""

    name: ClassVar[str] = "group_normalize"
    groups: int
    epsilon: float

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image = side_by_side(inputs)
        batch, *sizes, channels = image.shape
        run = extents.plain(channels) // self.groups
        count = wide(extents.as_expression(extents.product([*sizes, run])))

        def over_group(value: Any, name: str, attrs: Any = None) -> te.Tensor:
            axes = [reduce_axis(size, f"k{axis}") for axis, size in enumerate([*sizes, run])]

            def element(n: Any, g: Any) -> tirx.Expr:
                return te.sum(value(wide(image(n, *axes[:-1], g * run + axes[-1])), n, g), axes)

            return tensor([batch, self.groups], element, name, attrs)

        def square(value: tirx.Expr, n: Any, g: Any) -> tirx.Expr:
            return (value - total[n, g] / count) * (value - total[n, g] / count)

        total = over_group(lambda value, *_: value, "total", _FIRST)
        squares = over_group(square, "squares")

        def element(*index: Any) -> tirx.Expr:
            group = index[0], index[-1] // run
            deviation = wide(image(*index)) - total(*group) / count
            return deviation * tirx.rsqrt(squares(*group) / count + self.epsilon)

        return tensor(image.shape, element, self.name, self.annotation())


@dataclass(frozen=True)
class Softmax(Operator):
    """Softmax over the last axis."""

    name: ClassVar[str] = "row_softmax"
    safe: ClassVar[bool] = False

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (rows,) = inputs
        peak = _over_rows(rows, te.max, lambda *i: wide(rows(*i)), "peak", _FIRST)

        def weight(*index: Any) -> tirx.Expr:
            return tirx.exp(wide(rows(*index)) - peak(*index[:-1]))

        total = _over_rows(rows, te.sum, weight, "total")

        def element(*index: Any) -> tirx.Expr:
            share, is_empty = (
                weight(*index) / total(*index[:-1]),
                peak(*index[:-1]).equal(-math.inf),
            )
            return tirx.Select(is_empty, tirx.const(0, "float32"), share) if self.safe else share

        return tensor(rows.shape, element, self.name, self.annotation())


@dataclass(frozen=True)
class SafeSoftmax(Softmax):
    """Gives zeros, and not NaN, for a row that is all minus infinity."""

    name: ClassVar[str] = "safe_softmax"
    safe: ClassVar[bool] = True


@dataclass(frozen=True)
class LogSoftmax(Operator):
    """Over the last axis."""

    name: ClassVar[str] = "row_log_softmax"

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (rows,) = inputs
        peak = _over_rows(rows, te.max, lambda *i: wide(rows(*i)), "peak", _FIRST)

        def shifted(*index: Any) -> tirx.Expr:
            return wide(rows(*index)) - peak(*index[:-1])

        total = _over_rows(rows, te.sum, lambda *i: tirx.exp(shifted(*i)), "total")
        return tensor(
            rows.shape,
            lambda *i: shifted(*i) - tirx.log(total(*i[:-1])),
            self.name,
            self.annotation(),
        )


def _over_rows(rows: te.Tensor, reduce: Any, value: Any, name: str, attrs: Any = None) -> te.Tensor:
    k = reduce_axis(rows.shape[-1], "k")
    return tensor(rows.shape[:-1], lambda *row: reduce(value(*row, k), axis=k), name, attrs)
