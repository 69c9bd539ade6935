"""What our operators have in common."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import accumulator
from tensorkiln_compiler.ir.extents import Extent

ANCHOR = "tensorkiln.anchor"
ROLE = "tensorkiln.role"
# A PrimFunc with this attribute exists to store its result, and must not be fused.
STORED = "tensorkiln.stored"

# Values of TVM's OpPatternKind, which decide what FuseOps joins.
ELEMENTWISE, BROADCAST, INJECTIVE, REDUCES, TAKES_EPILOGUE, OPAQUE = 0, 1, 2, 3, 4, 8


@dataclasses.dataclass(frozen=True)
class Operator:
    name: ClassVar[str]
    fusion: ClassVar[int] = TAKES_EPILOGUE
    _by_name: ClassVar[dict[str, type[Operator]]] = {}

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Operator._by_name[cls.name] = cls

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        raise NotImplementedError

    def annotation(self) -> dict[str, str]:
        return {ANCHOR: json.dumps({"name": self.name, **dataclasses.asdict(self)})}

    @staticmethod
    def from_annotation(text: str) -> Operator:
        fields = json.loads(text)
        return Operator._by_name[fields.pop("name")](**fields)


@dataclasses.dataclass(frozen=True)
class Windowed(Operator):
    """Slides a window over an NHWC image. `padding` is top, left, bottom, right."""

    window: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def output_size(self, height: Extent, width: Extent) -> list[Extent]:
        return [
            extents.simplify(
                (size + self.padding[i] + self.padding[i + 2] - self.reach(i)) // self.strides[i]
                + 1
            )
            for i, size in enumerate((extents.plain(height), extents.plain(width)))
        ]

    def reach(self, axis: int) -> int:
        return (self.window[axis] - 1) * self.dilation[axis] + 1

    def taps(self) -> list[tirx.IterVar]:
        return [reduce_axis(self.window[0], "ky"), reduce_axis(self.window[1], "kx")]

    def position(self, y: Any, x: Any, ky: Any, kx: Any) -> tuple[Any, Any]:
        """Where a tap of an output pixel falls in the padded image."""
        return (
            y * self.strides[0] + ky * self.dilation[0],
            x * self.strides[1] + kx * self.dilation[1],
        )

    def padded(self, image: te.Tensor, value: tirx.Expr) -> te.Tensor:
        if not any(self.padding):
            return image
        top, left, bottom, right = self.padding
        batch, height, width, channels = image.shape

        def pixel(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            inside = tirx.all(y >= top, y < height + top, x >= left, x < width + left)
            return tirx.if_then_else(inside, image[n, y - top, x - left, c], value)

        shape = [batch, height + (top + bottom), width + (left + right), channels]
        return te.compute(shape, pixel, "padded", attrs={ROLE: "padded"})


def side_by_side(parts: Sequence[te.Tensor]) -> te.Tensor:
    """Their concatenation along the last axis, which a kernel may read with no copy."""
    if len(parts) == 1:
        return parts[0]
    starts = [0, *itertools.accumulate(extents.plain(part.shape[-1]) for part in parts)]

    def element(*index: Any) -> tirx.Expr:
        *rest, column = index
        *earlier, value = (part(*rest, column - n) for part, n in zip(parts, starts, strict=False))
        for own, end in reversed(list(zip(earlier, starts[1:], strict=False))):
            value = tirx.if_then_else(column < end, own, value)
        return value

    return tensor([*parts[0].shape[:-1], starts[-1]], element, "joined", {ROLE: "joined"})


def reduce_axis(extent: Extent, name: str) -> tirx.IterVar:
    return te.reduce_axis((extents.as_expression(0), extents.as_expression(extent)), name)


def wide(value: Any) -> tirx.Expr:
    return value.astype("float32")


def times(left: Any, right: Any) -> tirx.Expr:
    """One term of a product's sum. Each operand has its own type."""
    dtype = accumulator(left.ty.dtype)
    return left.astype(dtype) * right.astype(dtype)


def tensor(shape: Sequence[Extent], value: Any, name: str, attrs: Any = None) -> te.Tensor:
    return te.compute([extents.as_expression(size) for size in shape], value, name, attrs=attrs)
