"""Restates the products that have no CPU kernel as ones that do, at the price of a copy."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node


def expand_batches(graph: Graph, node: Node) -> Node | None:
    """Spells out the broadcast of a batched product's operands."""
    if node.op != "matmul" or node.dtype not in SINGLE_AND_HALVES:
        return None
    left, right = node.inputs
    if left.rank < 2 or right.rank < 3 or extents.same_shape(left.shape[:-2], right.shape[:-2]):
        return None
    if left.rank == node.rank and all(map(extents.is_one, right.shape[:-2])):
        return graph.like(node, [left, graph.reshape(right, right.shape[-2:])])
    operands = [graph.expand(item, [*node.shape[:-2], *item.shape[-2:]]) for item in node.inputs]
    return graph.like(node, operands)


def unfold_depth(graph: Graph, node: Node) -> Node | None:
    """A 3-D convolution as a 2-D one of each output slice, whose input slices become channels."""
    if node.op != "nn.conv3d" or node.dtype not in SINGLE_AND_HALVES:
        return None
    attrs, (volume, weights) = node.attrs, node.inputs
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCDHW", "OIDHW", "NCDHW"):
        return None
    batch, channels, _, height, width = volume.shape
    filters, _, taps, *window = weights.shape
    slices, (stride, *strides) = node.shape[2], map(int, attrs.strides)
    front, top, left, back, bottom, right = map(int, attrs.padding)
    if not extents.is_static(slices, *weights.shape):
        return None
    if front or back:
        volume = graph.call(relax.op.nn.pad, volume, [0, 0, 0, 0, front, back, 0, 0, 0, 0])
    starts = np.arange(slices)[:, None] * stride + np.arange(taps) * int(attrs.dilation[0])
    unfolded = graph.call(relax.op.take, volume, graph.constant(starts), 2, "clip")
    images = graph.reshape(
        graph.permute(unfolded, [0, 2, 1, 3, 4, 5]),
        [extents.product([batch, slices]), channels * taps, height, width],
    )
    flat = graph.call(
        relax.op.nn.conv2d,
        images,
        graph.reshape(weights, [filters, weights.shape[1] * taps, *window]),
        strides=strides,
        padding=[top, left, bottom, right],
        dilation=attrs.dilation[1:],
        groups=attrs.groups,
        out_dtype=node.dtype,
    )
    stacked = graph.reshape(flat, [batch, slices, filters, *node.shape[3:]])
    return graph.permute(stacked, [0, 2, 1, 3, 4])
