"""Takes an integer product with constant weights apart, for the back ends that multiply bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import BYTES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators import Conv
from tensorkiln_compiler.operators.quantizers import flipped
from tensorkiln_compiler.passes.integer_ranges import magnitude
from tensorkiln_compiler.passes.move_quantizers import flip

_WIDE = ("int16", "int32")


@dataclass(frozen=True)
class IntegerLayer:
    """`source - zero` times `weights`, which are `[K, N]`, or HWIO for a convolution."""

    source: Node
    weights: np.ndarray
    conv: Conv | None
    zero: Node | None = None

    @classmethod
    def of(cls, node: Node) -> IntegerLayer | None:
        if node.op not in ("matmul", "nn.conv2d") or node.dtype != "int32":
            return None
        source, weights = node.inputs[0], node.inputs[1].array
        if weights is None or not weights.size or source.dtype not in _WIDE:
            return None
        if node.op == "matmul":
            if weights.ndim < 2 or math.prod(weights.shape[:-2]) > 1 or source.rank != node.rank:
                return None
            return cls(source, weights.reshape(weights.shape[-2:]), None)
        attrs, taps = node.attrs, weights.transpose(1, 2, 3, 0)
        if (attrs.data_layout, attrs.kernel_layout) != ("NHWC", "OHWI"):
            return None
        geometry = (taps.shape[:2], attrs.strides, attrs.padding, attrs.dilation)
        window, strides, padding, dilation = ([int(size) for size in each] for each in geometry)
        if [*window, *strides, attrs.groups] == [1] * 5 and not any(padding):
            return cls(source, taps[0, 0], None)
        return cls(
            source, taps, Conv(window, strides, padding, dilation, False, True, attrs.groups)
        )

    @property
    def groups(self) -> int:
        return self.conv.groups if self.conv else 1

    @property
    def fill(self) -> int:
        """What the border of the source reads as."""
        return int(self.zero.scalar or 0) if self.zero else 0

    @property
    def shape(self) -> list[extents.Extent]:
        *outer, _ = self.source.shape
        if self.conv:
            outer = [outer[0], *self.conv.output_size(*outer[1:])]
        return [*outer, self.weights.shape[-1]]

    def in_bytes(self, graph: Graph, wanted: Callable[[str, int], str]) -> IntegerLayer | None:
        """With the bytes that the source was widened from, in the `wanted` type."""
        found = _bytes_behind(graph, self.source)
        if found is None:
            return None
        steps, zero = found
        zero = graph.cast(zero, "int32") if zero else graph.constant(np.int32(0))
        if self.conv and zero.scalar is None and (any(self.conv.padding) or zero.rank):
            return None
        if wanted(steps.dtype, int(zero.scalar or 0)) != steps.dtype:
            shift = np.int32(flipped(steps.dtype)[1])
            steps = flip(graph, steps)
            if zero.array is None:
                zero = graph.call(relax.op.add, zero, graph.constant(shift))
            else:
                zero = graph.constant(zero.array + shift)
        return replace(self, source=steps, zero=zero)._with_border()

    def _with_border(self) -> IntegerLayer:
        """Padding with the zero point is the convolution's own."""
        image = self.source
        if not self.conv or image.op != "nn.pad" or self.zero is None:
            return self
        widths = [int(size) for size in image.attrs.pad_width]
        is_border = min(widths) >= 0 and not any(widths[:2] + widths[6:])
        if (image.attrs.pad_mode, image.attrs.pad_value) != ("constant", self.zero.scalar):
            return self
        padding = [own + widths[i] for own, i in zip(self.conv.padding, (2, 4, 3, 5), strict=True)]
        padded = replace(self, source=image.inputs[0], conv=replace(self.conv, padding=padding))
        return padded if is_border else self

    def sums(self, graph: Graph, multiply: Callable[[IntegerLayer], Node]) -> Node | None:
        """`multiply` takes int8 weights, and subtracts no zero point.

        Weights that have a zero point of their own are moved into int8's range. What that takes
        from the sums is a multiple of the sum of the source, which is a product with ones.
        """
        columns = self.weights.reshape(-1, self.weights.shape[-1]).astype("int32")
        moves = np.maximum(columns.max(0) - 127, 0) + np.minimum(columns.min(0) + 128, 0)
        if not fits_int8(self.weights - moves) or (moves.any() and self.groups > 1):
            return None
        total = self._centred(graph, multiply, self.weights - moves)
        if not moves.any():
            return total
        plain = self._centred(graph, multiply, np.ones_like(self.weights[..., :1]))
        taken = graph.call(relax.op.multiply, plain, graph.constant(moves))
        return graph.call(relax.op.add, total, taken)

    def _centred(
        self, graph: Graph, multiply: Callable[[IntegerLayer], Node], weights: np.ndarray
    ) -> Node:
        """(x - zero) @ w as x @ w - zero * sum(w), so that x stays a byte wide."""
        product = multiply(replace(self, weights=weights.astype("int8")))
        sums = weights.reshape(-1, weights.shape[-1]).sum(0, "int32")
        if self.zero is None or self.zero.scalar == 0:
            return product
        if self.zero.scalar is None:
            offset = graph.call(relax.op.multiply, self.zero, graph.constant(sums))
        else:
            offset = graph.constant(sums * self.fill)
        return graph.call(relax.op.subtract, product, offset)


def fits_int8(weights: np.ndarray) -> bool:
    return np.array_equal(weights.astype("int8"), weights)


def _bytes_behind(graph: Graph, node: Node) -> tuple[Node, Node | None] | None:
    """Steps, and a zero point for the whole of each of their rows."""
    if node.op in ("reshape", "permute_dims") and node.inputs[0].has_shape:
        found = _bytes_behind(graph, node.inputs[0])
        if found is None or (found[1] and found[1].rank):
            return None
        steps = found[0]
        if steps.op == "flip_sign":
            return flip(graph, graph.like(node, steps.inputs)), found[1]
        return graph.like(node, [steps]), found[1]
    stored, zero = node.inputs if node.op == "subtract" else (node, None)
    if stored.op != "astype" or stored.dtype not in _WIDE or stored.inputs[0].dtype not in BYTES:
        return None
    if not stored.has_shape or not extents.same_shape(stored.shape, node.shape):
        return None
    if zero and (magnitude(zero) > 255 or not all(map(extents.is_one, zero.shape[-1:]))):
        return None
    if zero and all(map(extents.is_one, zero.shape)):
        zero = graph.reshape(zero, [])
    return stored.inputs[0], zero
