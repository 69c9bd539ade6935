"""Copies that bring a tensor into the shape that a vectorized contraction needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir.operator import INJECTIVE, Operator, tensor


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
