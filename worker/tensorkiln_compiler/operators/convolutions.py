"""Convolutions that would otherwise begin with a copy of their input. Each gives fp32."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.operator import ROLE, Windowed, reduce_axis, tensor, times


@dataclass(frozen=True)
class VolumeConv(Windowed):
    """An NDHWC convolution with ODHWI weights. `padding` is the three starts, then the ends."""

    name: ClassVar[str] = "volume_conv"
    constant_right: bool
    tf32: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        volume, weights = inputs
        batch, *sizes, channels = volume.shape
        taps = [reduce_axis(size, f"k{axis}") for axis, size in enumerate(self.window)]
        k, pads = reduce_axis(channels, "k"), self.padding
        wider = [extents.simplify(n + (pads[i] + pads[i + 3])) for i, n in enumerate(sizes)]

        def voxel(n: Any, *rest: Any) -> tirx.Expr:
            place = [rest[axis] - pads[axis] for axis in range(3)]
            inside = [tirx.all(at >= 0, at < size) for at, size in zip(place, sizes, strict=True)]
            zero = tirx.const(0, volume.dtype)
            return tirx.if_then_else(tirx.all(*inside), volume(n, *place, rest[3]), zero)

        padded = tensor([batch, *wider, channels], lambda *i: voxel(*i), "padded", {ROLE: "padded"})

        def element(*index: Any) -> tirx.Expr:
            n, *place, c = index
            under = [place[i] * self.strides[i] + taps[i] * self.dilation[i] for i in range(3)]
            return te.sum(times(padded(n, *under, k), weights(c, *taps, k)), axis=[*taps, k])

        steps = [(n - self.reach(i)) // self.strides[i] + 1 for i, n in enumerate(wider)]
        shape = [batch, *map(extents.simplify, steps), weights.shape[0]]
        return tensor(shape, element, self.name, self.annotation())


@dataclass(frozen=True)
class UpsampledConv(Windowed):
    """A 3 x 3 convolution of an NHWC image whose pixels are first repeated 2 x 2.

    Such a window covers only 2 x 2 of the image's own pixels. So each of the four places in a
    repeat has a 2 x 2 convolution of its own, and the weights are `[4 * filters, 2, 2, channels]`.
    """

    name: ClassVar[str] = "upsampled_conv"
    constant_right: ClassVar[bool] = True
    tf32: bool

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, weights = inputs
        batch, height, width, channels = image.shape
        padded = self.padded(image, tirx.const(0, image.dtype))
        filters, (ky, kx) = extents.plain(weights.shape[0]) // 4, self.taps()
        k = reduce_axis(channels, "k")

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            pixel = padded(n, (y + 1) // 2 + ky, (x + 1) // 2 + kx, k)
            weight = weights[(y % 2 * 2 + x % 2) * filters + c, ky, kx, k]
            return te.sum(times(pixel, weight), axis=[ky, kx, k])

        shape = [batch, height * 2, width * 2, filters]
        return tensor(shape, element, self.name, self.annotation())
