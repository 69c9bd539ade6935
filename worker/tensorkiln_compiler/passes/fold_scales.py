"""Folds a batch norm, or any constant scale and shift of each channel, into the layer before."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.ir.replaceable import Array, is_uniform, values


class Layer(NamedTuple):
    """A product with constant weights, and the bias added to its fp32 result."""

    product: Node
    bias: Array | None


def with_bias(graph: Graph, product: Node, bias: Array, dtype: str) -> Node:
    if not is_uniform(bias, 0):
        product = graph.call(relax.op.add, product, graph.constant(bias.astype("float32")))
    return graph.cast(product, dtype)


def find_layer(node: Node) -> Layer | None:
    """The layer that computes `node`, if nothing else uses its intermediate values."""
    while (
        node.op == "astype" and node.dtype in SINGLE_AND_HALVES and node.inputs[0].only_user is node
    ):
        node = node.inputs[0]
    bias = None
    if node.op == "add" and node.inputs[0].only_user is node:
        bias = _per_channel(node.inputs[1], node.inputs[0])
        if bias is None:
            return None
        node = node.inputs[0]
    is_conv = node.op == "nn.conv2d" and node.attrs.kernel_layout == "OHWI"
    is_dense = node.op == "matmul" and node.inputs[1].rank == 2
    if (
        (is_conv or is_dense)
        and node.inputs[1].array is not None
        and all(each.dtype in SINGLE_AND_HALVES for each in (node, node.inputs[1]))
    ):
        return Layer(node, bias)
    return None


def fold_scales(graph: Graph, node: Node) -> Node | None:
    if (
        node.op not in ("add", "subtract", "multiply", "divide")
        or node.dtype not in SINGLE_AND_HALVES
    ):
        return None
    value, constant = node.inputs
    if value.array is not None and node.op in ("add", "multiply"):
        value, constant = constant, value
    if value.only_user is not node:
        return None
    layer, factor = find_layer(value), _per_channel(constant, value)
    if layer is None or factor is None or not np.isfinite(values(factor)).all():
        return None
    if node.op == "add" and value is layer.product is node.inputs[0] and node.dtype == "float32":
        return None  # already in the form that this pass makes
    source, weights = layer.product.inputs
    bias = np.zeros(factor.shape, "float32") if layer.bias is None else layer.bias
    if node.op in ("add", "subtract"):
        bias = bias + factor if node.op == "add" else bias - factor
    else:
        if node.op == "divide" and not values(factor).all():
            return None
        factor = factor if node.op == "multiply" else 1 / factor
        scaled = _scaled(weights, factor if weights.rank == 2 else factor.reshape(-1, 1, 1, 1))
        if scaled is None:
            return None
        weights, bias = graph.constant(scaled), bias * factor
    return with_bias(graph, widened(graph, layer.product, source, weights), bias, node.dtype)


def widened(graph: Graph, product: Node, left: Node, right: Node) -> Node:
    """The same matrix product or convolution of other operands, with an fp32 result."""
    if product.op == "matmul":
        return graph.call(relax.op.matmul, left, right, "float32")
    kept = ("strides", "padding", "dilation", "groups", "data_layout", "kernel_layout")
    options = {name: getattr(product.attrs, name) for name in kept}
    return graph.call(relax.op.nn.conv2d, left, right, out_dtype="float32", **options)


def _scaled(weights: Node, factor: Array) -> Array | None:
    """The scaled weights, unless their type is too narrow to hold them."""
    assert weights.array is not None
    exact = weights.array.astype("float32") * factor
    if weights.dtype == "float16":
        peak = np.abs(values(exact)).max(initial=0)
        if peak > 6e4 or 0 < peak < 1e-3:
            return None
    return exact.astype(weights.dtype, copy=False)


def _per_channel(constant: Node, value: Node) -> Array | None:
    """The constant as one number for each position on the value's last axis."""
    if constant.array is None or not value.rank or constant.rank > value.rank:
        return None
    channels = value.shape[-1]
    if not extents.is_static(channels) or any(size != 1 for size in constant.shape[:-1]):
        return None
    if constant.array.size not in (1, channels):
        return None
    return np.broadcast_to(constant.array.astype("float32").reshape(-1), [channels])
