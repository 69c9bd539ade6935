"""Matrix products and convolutions.

Each gives fp32, or int32 if its operands are integers. Scales, bias and the final cast or
requantization are its epilogue. `Matmul` and `Conv` may have their first operand in several parts.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir.operator import (
    Operator,
    Windowed,
    reduce_axis,
    side_by_side,
    tensor,
    times,
    wide,
)


@dataclass(frozen=True)
class Matmul(Operator):
    """`left[..., M, K]` times `right`, which is one matrix or one for each of left's.

    `right` is `[N, K]` where `transposed`, as tensor cores read it, and otherwise `[K, N]`.
    """

    name: ClassVar[str] = "dense"
    transposed: bool
    constant_right: bool
    tf32: bool = False

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        left, right = side_by_side(inputs[:-1]), inputs[-1]
        k = reduce_axis(left.shape[-1], "k")

        def element(*index: Any) -> tirx.Expr:
            *row, n = index
            batch = row[: len(right.shape) - 2]
            weight = right(*batch, n, k) if self.transposed else right(*batch, k, n)
            return te.sum(times(left(*row, k), weight), axis=k)

        shape = [*left.shape[:-1], right.shape[-2 if self.transposed else -1]]
        return tensor(shape, element, self.name, self.annotation())


@dataclass(frozen=True)
class Conv(Windowed):
    """An NHWC convolution. Weights are OHWI where `transposed`, and otherwise HWIO."""

    name: ClassVar[str] = "conv"
    transposed: bool
    constant_right: bool
    groups: int = 1
    tf32: bool = False

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, weights = side_by_side(inputs[:-1]), inputs[-1]
        padded = self.padded(image, tirx.const(0, image.dtype))
        filters = weights.shape[0 if self.transposed else 3]
        depth = weights.shape[3 if self.transposed else 2]
        ky, kx = self.taps()
        k = reduce_axis(depth, "k")

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            channel = k if self.groups == 1 else c // (filters // self.groups) * depth + k
            pixel = padded(n, *self.position(y, x, ky, kx), channel)
            weight = weights[c, ky, kx, k] if self.transposed else weights[ky, kx, k, c]
            return te.sum(times(pixel, weight), axis=[ky, kx, k])

        shape = [image.shape[0], *self.output_size(*image.shape[1:3]), filters]
        return tensor(shape, element, self.name, self.annotation())


@dataclass(frozen=True)
class Depthwise(Windowed):
    """An NHWC convolution of each channel by itself. Weights are HWC."""

    name: ClassVar[str] = "depthwise"
    constant_right: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, weights = inputs
        padded = self.padded(image, tirx.const(0, image.dtype))
        ky, kx = self.taps()

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            pixel = padded(n, *self.position(y, x, ky, kx), c)
            return te.sum(times(pixel, weights[ky, kx, c]), axis=[ky, kx])

        shape = [image.shape[0], *self.output_size(*image.shape[1:3]), image.shape[3]]
        return tensor(shape, element, self.name, self.annotation())


@dataclass(frozen=True, kw_only=True)
class CentredDepthwise(Depthwise):
    """Of steps less their `zero` point, which the border holds. fp32 has its sums exactly."""

    name: ClassVar[str] = "centred_depthwise"
    zero: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, weights = inputs
        padded, (ky, kx) = self.padded(image, tirx.const(self.zero, image.dtype)), self.taps()

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            pixel = wide(padded(n, *self.position(y, x, ky, kx), c)) - float(self.zero)
            return te.sum(times(pixel, weights[ky, kx, c]), axis=[ky, kx])

        shape = [image.shape[0], *self.output_size(*image.shape[1:3]), image.shape[3]]
        return tensor(shape, element, self.name, self.annotation())
