"""Gives the products of quantized models to the CPU's integer kernels. Every result stays exact."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from tvm import relax

from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.pack_weights import cut_panels
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators import IntegerConv, IntegerMatmul, PadChannels
from tensorkiln_compiler.passes.integer_ranges import EXACT_IN_FP32, magnitude
from tensorkiln_compiler.passes.sink_layouts import TO_NCHW, TO_NHWC

_INT16_MAX = 2**15 - 1


@dataclasses.dataclass(frozen=True)
class PackIntegers:
    machine: Machine

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        if node.op not in ("matmul", "nn.conv2d") or node.dtype != "int32":
            return None
        source, weights = node.inputs[0], node.inputs[1].array
        if weights is None or not weights.size or max(map(magnitude, node.inputs)) > _INT16_MAX:
            return None
        if node.op == "nn.conv2d":
            return self._conv(graph, node, weights)
        if weights.ndim < 2 or math.prod(weights.shape[:-2]) > 1 or source.rank != node.rank:
            return None
        matrix = weights.reshape(weights.shape[-2:])
        return self._of_bytes(graph, source, matrix) or self._matmul(graph, source, matrix)

    def _of_bytes(self, graph: Graph, rows: Node, matrix: np.ndarray) -> Node | None:
        """(x - zero) @ w as x @ w - zero * sum(w), so that x stays a byte wide."""
        stored, zero = rows.inputs if rows.op == "subtract" else (rows, None)
        if not self.machine.multiplies_bytes or not _fits_int8(matrix) or stored.op != "astype":
            return None
        if stored.inputs[0].dtype != "uint8" or not extents.same_shape(stored.shape, rows.shape):
            return None
        if stored.dtype not in ("int16", "int32"):
            return None
        if zero and (magnitude(zero) > 255 or not all(map(extents.is_one, zero.shape[-1:]))):
            return None
        product = self._matmul(graph, stored.inputs[0], matrix, in_bytes=True)
        if zero is None:
            return product
        sums = graph.constant(matrix.sum(0, "int32"))
        offset = graph.call(relax.op.multiply, graph.cast(zero, "int32"), sums)
        return graph.call(relax.op.subtract, product, offset)

    def _matmul(self, graph: Graph, rows: Node, matrix: np.ndarray, in_bytes: bool = False) -> Node:
        columns = matrix.shape[1]
        matmul = IntegerMatmul(transposed=False, constant_right=True, columns=columns)
        operands = self._operands(graph, rows, matrix, in_bytes)
        return graph.apply(matmul, operands, [*rows.shape[:-1], columns], "int32")

    def _conv(self, graph: Graph, node: Node, weights: np.ndarray) -> Node | None:
        attrs, (filters, _, *window) = node.attrs, weights.shape
        if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "OIHW", "NCHW"):
            return None
        geometry = (attrs.strides, attrs.padding, attrs.dilation)
        strides, padding, dilation = ([int(size) for size in sizes] for sizes in geometry)
        if attrs.groups > 1:
            # A group has so few weights that fp32 usually holds its sum.
            largest = np.abs(weights.astype("int64")).reshape(filters, -1).sum(axis=1).max()
            if largest * magnitude(node.inputs[0]) > EXACT_IN_FP32:
                return None
            wide = [graph.cast(item, "float32") for item in node.inputs]
            sums = graph.call(relax.op.nn.conv2d, *wide, strides, padding, dilation, attrs.groups)
            return graph.cast(sums, "int32")
        image, taps = graph.permute(node.inputs[0], TO_NHWC), weights.transpose(2, 3, 1, 0)
        if [*window, *strides] == [1] * 4 and not any(padding):
            return graph.permute(self._matmul(graph, image, taps[0, 0]), TO_NCHW)
        conv = IntegerConv(window, strides, padding, dilation, False, True, filters=filters)
        shape = [node.shape[axis] for axis in TO_NHWC]
        sums = graph.apply(conv, self._operands(graph, image, taps), shape, "int32")
        return graph.permute(sums, TO_NCHW)

    def _operands(
        self, graph: Graph, source: Node, weights: np.ndarray, in_bytes: bool = False
    ) -> list[Node]:
        """The source, and weights `[..., K, N]` as `[panels, ..., runs, width, run]`."""
        run = 4 if in_bytes else 2 if self.machine.is_x86 else 1
        source = source if in_bytes else graph.cast(source, "int16")
        *outer, depth, columns = weights.shape
        if spare := -depth % run:
            weights = np.pad(weights, [(0, 0)] * len(outer) + [(0, spare), (0, 0)])
            shape = [*source.shape[:-1], depth + spare]
            source = graph.apply(PadChannels(depth + spare), [source], shape, source.dtype)
        dtype = "int8" if _fits_int8(weights) else "int16"
        runs = weights.astype(dtype).reshape(*outer, -1, run, columns)
        panels = cut_panels(self.machine.for_integers(), runs).swapaxes(-2, -1)
        return [source, graph.constant(panels)]


def _fits_int8(weights: np.ndarray) -> bool:
    return np.array_equal(weights.astype("int8"), weights)
