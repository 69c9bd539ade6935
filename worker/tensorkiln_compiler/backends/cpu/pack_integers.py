"""Gives the products of quantized models to the CPU's integer kernels. Every result stays exact."""

from __future__ import annotations

import dataclasses
from functools import partial

from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.pack_weights import dot_product
from tensorkiln_compiler.ir.dtypes import BYTES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators import CentredDepthwise
from tensorkiln_compiler.passes.integer_layers import IntegerLayer, fits_int8
from tensorkiln_compiler.passes.integer_ranges import EXACT_IN_FP32, magnitude
from tensorkiln_compiler.passes.widen_products import INT16_MAX, largest_sum, whole_sums


@dataclasses.dataclass(frozen=True)
class PackIntegers:
    machine: Machine

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        layer = IntegerLayer.of(node)
        if layer is None or max(map(magnitude, node.inputs)) > INT16_MAX:
            return None
        in_bytes = layer.in_bytes(graph, self.machine.byte_type)
        depth, columns = layer.weights.shape[-2:]
        if layer.groups == columns > 1 and depth == 1:
            is_exact = largest_sum(node, layer.weights.transpose(3, 0, 1, 2)) <= EXACT_IN_FP32
            return _depthwise(graph, node, in_bytes) if in_bytes and is_exact else None
        if layer.groups > 1 and (depth % 4 or columns // layer.groups < self.machine.lanes):
            return None
        multiply = partial(self._multiply, graph, node)
        sums = in_bytes.sums(graph, multiply) if in_bytes else None
        return sums or multiply(
            dataclasses.replace(layer, source=graph.cast(layer.source, "int16"))
        )

    def _multiply(self, graph: Graph, node: Node, layer: IntegerLayer) -> Node:
        source, weights, machine = layer.source, layer.weights, self.machine
        in_fours = source.dtype in BYTES and machine.multiplies_bytes
        run = 4 if in_fours else 2 if machine.is_x86 else 1
        weights = weights.astype("int8" if fits_int8(weights) else "int16")
        shape = [*node.shape[:-1], weights.shape[-1]]
        return dot_product(graph, machine, source, weights, run, shape, layer.conv, layer.fill)


def _depthwise(graph: Graph, node: Node, layer: IntegerLayer) -> Node | None:
    conv, taps = layer.conv, layer.weights[:, :, 0]
    if conv is None or layer.zero is None or layer.zero.scalar is None:
        return None
    geometry = conv.window, conv.strides, conv.padding, conv.dilation
    operator = CentredDepthwise(*geometry, constant_right=True, zero=layer.fill)
    weights = graph.constant(taps.astype("int8" if fits_int8(taps) else "int16"))
    return whole_sums(graph, graph.apply(operator, [layer.source, weights], node.shape, "float32"))
