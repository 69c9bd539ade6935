"""Keeps tensors in eight bits between layers, and in the type of byte that the target multiplies.

Every rule here gives exactly the steps that the model has.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.dtypes import BYTES
from tensorkiln_compiler.ir.graph import Graph, Node, Rule
from tensorkiln_compiler.operators import FlipSign, Pool
from tensorkiln_compiler.operators.quantizers import flipped

# Over 255 steps, scales that differ by less move no value by a tenth of a step.
_SAME_SCALE = 1e-4


def parameters(quantizer: Node) -> tuple[float, int]:
    """The scale and zero point of a `quantize` or a `dequantize`."""
    scale, zero = (each.scalar for each in quantizer.inputs[1:])
    assert scale is not None and zero is not None
    return scale, int(zero)


def hoist_quantizers(graph: Graph, node: Node) -> Node | None:
    """Quantizes before what only picks or moves values, until a dequantizer cancels it."""
    if node.op != "quantize" or node.dtype not in BYTES:
        return None
    source, (scale, zero), factor = node.inputs[0], parameters(node), None
    if source.op == "multiply" and source.only_user and (source.inputs[1].scalar or 0) > 0:
        source, factor = source.inputs
        scale /= factor.scalar or 1

    def quantized(value: Node) -> Node:
        value = graph.call(relax.op.multiply, value, factor) if factor else value
        return graph.like(node, [value, *node.inputs[1:]])

    if source.op == "dequantize" and source.shape == node.shape:
        (step, centre), steps = parameters(source), source.inputs[0]
        is_same = (centre, steps.dtype) == (zero, node.dtype)
        return steps if is_same and abs(step / scale - 1) < _SAME_SCALE else None
    if source.only_user is None or source.rank != node.rank:
        return None
    if _is_maximum(source) and source.inputs[0].dtype == "float32":
        return _pooled(graph, source, quantized(source.inputs[0]))
    if source.op == "concat":
        return graph.like(source, [quantized(part) for part in source.inputs])
    if source.op == "nn.pad" and (source.attrs.pad_mode, source.attrs.pad_value) == ("constant", 0):
        widths = list(source.attrs.pad_width)
        return graph.call(relax.op.nn.pad, quantized(source.inputs[0]), widths, "constant", zero)
    return None


def choose_signs(wanted: Callable[[str, int], str]) -> Rule:
    """`wanted` gives the type of byte for a quantizer's type and zero point.

    A flip gives the model's own steps to whatever else reads them. It sinks to the products and
    dequantizers, which only change their zero point.
    """

    def rule(graph: Graph, node: Node) -> Node | None:
        source = node.inputs[0]
        if node.op == "quantize" and node.dtype in BYTES:
            zero, (dtype, shift) = parameters(node)[1], flipped(node.dtype)
            if wanted(node.dtype, zero) == node.dtype:
                return None
            moved = graph.constant(np.int32(zero + shift))
            steps = graph.call(relax.op.quantize, *node.inputs[:2], moved, out_dtype=dtype)
            return flip(graph, steps)
        if node.op == "astype" and _is_maximum(source) and source.inputs[0].op == FlipSign.name:
            return flip(graph, _pooled(graph, source, source.inputs[0].inputs[0]))
        if source.op != FlipSign.name:
            return None
        if node.op == "dequantize":
            moved = graph.constant(np.int32(parameters(node)[1] + flipped(source.dtype)[1]))
            return graph.like(node, [source.inputs[0], node.inputs[1], moved])
        if node.op in ("reshape", "permute_dims"):
            return flip(graph, graph.like(node, source.inputs))
        return None

    return rule


def flip(graph: Graph, steps: Node) -> Node:
    if steps.op == FlipSign.name:
        return steps.inputs[0]
    return graph.apply(FlipSign(), [steps], steps.shape, flipped(steps.dtype)[0])


def _is_maximum(node: Node) -> bool:
    return isinstance(node.operator, Pool) and node.operator.maximum


def _pooled(graph: Graph, pool: Node, steps: Node) -> Node:
    return graph.cast(graph.apply(pool.operator, [steps], pool.shape, "float32"), steps.dtype)
