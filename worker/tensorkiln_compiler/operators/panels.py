"""Products whose constant weights are cut into panels of columns, as the CPU kernels read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir.operator import reduce_axis, tensor, times, wide
from tensorkiln_compiler.operators.contraction import Conv, Matmul


@dataclass(frozen=True, kw_only=True)
class PanelMatmul(Matmul):
    """Weights are `[panels, K, width]`, with zeros after the last of the `columns`."""

    name: ClassVar[str] = "panel_dense"
    columns: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        left, panels = inputs
        k, width = reduce_axis(left.shape[-1], "k"), panels.shape[-1]

        def element(*index: Any) -> tirx.Expr:
            *row, n = index
            return te.sum(wide(left(*row, k)) * wide(panels[n // width, k, n % width]), axis=k)

        return tensor([*left.shape[:-1], self.columns], element, self.name, self.annotation())


@dataclass(frozen=True, kw_only=True)
class DotMatmul(PanelMatmul):
    """Of integers, which are summed exactly in int32, or of bfloat16, which is summed in fp32.

    Weights are `[panels, K / run, width, run]`: one instruction multiplies and adds a run of them.
    """

    name: ClassVar[str] = "dot_dense"

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        left, panels = inputs
        k, (width, run) = reduce_axis(left.shape[-1], "k"), panels.shape[-2:]

        def element(*index: Any) -> tirx.Expr:
            *row, n = index
            weight = panels[n // width, k // run, n % width, k % run]
            return te.sum(times(left(*row, k), weight), axis=k)

        return tensor([*left.shape[:-1], self.columns], element, self.name, self.annotation())


@dataclass(frozen=True, kw_only=True)
class PanelConv(Conv):
    """Weights are `[groups, panels, H, W, I, width]`, with zeros after each group's filters."""

    name: ClassVar[str] = "panel_conv"
    filters: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, panels = inputs
        padded = self.padded(image, tirx.const(0, image.dtype))
        depth, width = panels.shape[4:]
        (ky, kx), k = self.taps(), reduce_axis(depth, "k")
        each = self.filters // self.groups

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            group, own = c // each, c % each
            pixel = padded(n, *self.position(y, x, ky, kx), group * depth + k)
            weight = panels[group, own // width, ky, kx, k, own % width]
            return te.sum(wide(pixel) * wide(weight), axis=[ky, kx, k])

        shape = [image.shape[0], *self.output_size(*image.shape[1:3]), self.filters]
        return tensor(shape, element, self.name, self.annotation())


@dataclass(frozen=True, kw_only=True)
class DotConv(PanelConv):
    """As `DotMatmul`. Weights are `[groups, panels, H, W, I / run, width, run]`."""

    name: ClassVar[str] = "dot_conv"
    fill: int = 0
    """What the border of the image reads as."""

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, panels = inputs
        padded = self.padded(image, tirx.const(self.fill, image.dtype))
        runs, width, run = panels.shape[-3:]
        (ky, kx), k = self.taps(), reduce_axis(runs * run, "k")
        each = self.filters // self.groups

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            group, own = c // each, c % each
            pixel = padded(n, *self.position(y, x, ky, kx), group * runs * run + k)
            weight = panels[group, own // width, ky, kx, k // run, own % width, k % run]
            return te.sum(times(pixel, weight), axis=[ky, kx, k])

        shape = [image.shape[0], *self.output_size(*image.shape[1:3]), self.filters]
        return tensor(shape, element, self.name, self.annotation())
