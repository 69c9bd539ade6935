"""Copies that bring a tensor into the shape that a kernel needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.operator import INJECTIVE, OPAQUE, Operator, tensor


@dataclass(frozen=True)
class PadChannels(Operator):
    """Extends the last axis to `channels` with zeros."""

    name: ClassVar[str] = "pad_channels"
    fusion: ClassVar[int] = INJECTIVE
    channels: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (source,) = inputs
        zero = tirx.const(0, source.dtype)
        return tensor(
            [*source.shape[:-1], self.channels],
            lambda *i: tirx.if_then_else(i[-1] < source.shape[-1], source(*i), zero),
            self.name,
        )


@dataclass(frozen=True)
class SpaceToDepth(Operator):
    """Makes each `block` of pixels of an NHWC image one pixel of `channels` channels.

    The image is first shifted by `offset`; what lies outside it, and spare channels, are zero.
    """

    name: ClassVar[str] = "space_to_depth"
    fusion: ClassVar[int] = INJECTIVE
    block: Sequence[int]
    offset: Sequence[int]
    size: Sequence[int]
    channels: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (image,) = inputs
        batch, height, width, depth = image.shape
        rows, columns = self.block

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            row = y * rows + c // (depth * columns) - self.offset[0]
            column = x * columns + c // depth % columns - self.offset[1]
            inside = tirx.all(
                c < depth * (rows * columns), row >= 0, row < height, column >= 0, column < width
            )
            zero = tirx.const(0, image.dtype)
            return tirx.if_then_else(inside, image[n, row, column, c % depth], zero)

        return tensor([batch, *self.size, self.channels], element, self.name)


@dataclass(frozen=True)
class UnfoldDepth(Operator):
    """Gives each of `slices` windows along the depth of an NDHWC volume as one image.

    The result is `[batch, slices, height, width, groups, taps, channels of a group]`. `front`
    slices of zeros come before the volume.
    """

    name: ClassVar[str] = "unfold_depth"
    # Alone, it copies whole runs of channels, and the reshape after it is free.
    fusion: ClassVar[int] = OPAQUE
    slices: int
    taps: int
    stride: int
    dilation: int
    front: int
    groups: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (volume,) = inputs
        batch, depth, height, width, channels = volume.shape
        run = channels // self.groups

        def element(n: Any, s: Any, y: Any, x: Any, group: Any, tap: Any, c: Any) -> tirx.Expr:
            z = s * self.stride + tap * self.dilation - self.front
            value, zero = volume[n, z, y, x, group * run + c], tirx.const(0, volume.dtype)
            return tirx.if_then_else(tirx.all(z >= 0, z < depth), value, zero)

        shape = [batch, self.slices, height, width, self.groups, self.taps, run]
        return tensor(shape, element, self.name)


@dataclass(frozen=True)
class TakeEvenly(Operator):
    """`take` along an axis, at the indices `first + steps · position` of a tensor of `sizes`."""

    name: ClassVar[str] = "take_evenly"
    fusion: ClassVar[int] = INJECTIVE
    axis: int
    first: int
    steps: Sequence[int]
    sizes: Sequence[int]

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        (source,), axis, end = inputs, self.axis, self.axis + len(self.sizes)

        def element(*index: Any) -> tirx.Expr:
            terms = (i * step for i, step in zip(index[axis:end], self.steps, strict=True))
            return source(
                *index[:axis], sum(terms, extents.as_expression(self.first)), *index[end:]
            )

        shape = list(source.shape)
        return tensor([*shape[:axis], *self.sizes, *shape[axis + 1 :]], element, self.name)
