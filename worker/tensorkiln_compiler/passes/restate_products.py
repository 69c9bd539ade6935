"""Restates the products that have no kernel of ours as ones that do, at the price of a copy."""

from __future__ import annotations

import functools
import math

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, inverse
from tensorkiln_compiler.operators import UnfoldDepth
from tensorkiln_compiler.passes.sink_layouts import TO_NCHW, TO_NDHWC, TO_NHWC

# Thinner products have kernels of their own.
_DEEP, _LEAST_SIDE = 8192, 4
# The tiles of more results, each shared by a cluster, fill a card.
_FEW_RESULTS = 1 << 13
# Lengths of a part, the best first. Each is whole 16-byte loads.
_PARTS = (*range(512, 1024, 8), *range(504, 248, -8))
# More filters for a channel fill the vectors of a grouped product.
_MOST_COPIES = 4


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


def multiply_outer(graph: Graph, node: Node) -> Node | None:
    """A product that sums nothing, as rotary embeddings make their angles with, is elementwise."""
    if node.op != "matmul" or min(each.rank for each in node.inputs) < 2:
        return None
    if not extents.is_one(node.inputs[0].shape[-1]) or node.dtype not in SINGLE_AND_HALVES:
        return None
    return graph.call(relax.op.multiply, *(graph.cast(each, node.dtype) for each in node.inputs))


def split_deep_product(graph: Graph, node: Node) -> Node | None:
    """One of few results and a very long sum, such as a Gram matrix, as a batch of its parts."""
    if node.op != "matmul" or node.dtype not in SINGLE_AND_HALVES:
        return None
    left, right = node.inputs
    if left.rank < 2 or left.rank != right.rank or right.array is not None:
        return None
    if not extents.is_static(*left.shape, *right.shape) or left.shape[:-2] != right.shape[:-2]:
        return None
    (*batch, rows, depth), columns, axis = left.shape, right.shape[-1], left.rank - 2
    if (
        depth < _DEEP
        or min(rows, columns) < _LEAST_SIDE
        or not 0 < math.prod(node.shape) <= _FEW_RESULTS
    ):
        return None
    part = next((n for n in _PARTS if depth % n == 0), _PARTS[0])
    count = -(-depth // part)
    if spare := count * part - depth:
        zeros = graph.constant(np.zeros([*batch, rows, spare], left.dtype))
        left = graph.call(relax.op.concat, [left, zeros], axis + 1)
        zeros = graph.constant(np.zeros([*batch, spare, columns], right.dtype))
        right = graph.call(relax.op.concat, [right, zeros], axis)
    left = graph.reshape(left, [*batch, rows, count, part])
    left = graph.permute(left, [*range(axis), axis + 1, axis, axis + 2])
    right = graph.reshape(right, [*batch, count, part, columns])
    parts = graph.call(relax.op.matmul, left, right, "float32")
    return graph.cast(graph.call(relax.op.sum, parts, [axis]), node.dtype)


def repeat_channels(graph: Graph, node: Node) -> Node | None:
    """Several filters for each channel, as a depthwise convolution of that channel's copies."""
    if node.op != "nn.conv2d" or node.dtype not in SINGLE_AND_HALVES:
        return None
    attrs, (image, weights) = node.attrs, node.inputs
    if (attrs.data_layout, attrs.kernel_layout) != ("NHWC", "OHWI") or weights.array is None:
        return None
    filters, *_, run = weights.shape
    if run != 1 or attrs.groups == 1 or not 1 < filters // attrs.groups <= _MOST_COPIES:
        return None
    copies = graph.call(relax.op.repeat, image, filters // attrs.groups, 3)
    geometry = attrs.strides, attrs.padding, attrs.dilation
    return graph.call(
        relax.op.nn.conv2d,
        copies,
        weights,
        *geometry,
        filters,
        "NHWC",
        "OHWI",
        out_dtype=node.dtype,
    )


def add_depthwise_slices(graph: Graph, node: Node) -> Node | None:
    """A depthwise 3-D convolution as the sum of a 2-D one for each tap along the depth."""
    if not _is_plain_volume(node) or node.dtype != "float32":
        return None
    attrs, weights = node.attrs, node.inputs[1]
    filters, run, taps, *_ = weights.shape
    if run != 1 or attrs.groups != filters or filters == 1 or taps == 1:
        return None
    terms = (
        _unfolded(
            graph, node, graph.call(relax.op.strided_slice, weights, [2], [tap], [tap + 1]), tap
        )
        for tap in range(taps)
    )
    return functools.reduce(functools.partial(graph.call, relax.op.add), terms)


def unfold_depth(graph: Graph, node: Node) -> Node | None:
    """A 3-D convolution as a 2-D one of each output slice, whose input slices become channels."""
    return _unfolded(graph, node, node.inputs[1], 0) if _is_plain_volume(node) else None


def _is_plain_volume(node: Node) -> bool:
    if node.op != "nn.conv3d" or node.dtype not in SINGLE_AND_HALVES:
        return False
    layouts = node.attrs.data_layout, node.attrs.kernel_layout, node.attrs.out_layout
    is_fixed = extents.is_static(node.shape[2], *node.inputs[1].shape)
    return layouts == ("NCDHW", "OIDHW", "NCDHW") and is_fixed


def _unfolded(graph: Graph, node: Node, weights: Node, first_tap: int) -> Node:
    """The convolution with these of its taps."""
    attrs, volume = node.attrs, node.inputs[0]
    batch, _, _, height, width = volume.shape
    filters, run, taps, *window = weights.shape
    slices, (stride, *strides) = node.shape[2], map(int, attrs.strides)
    front, top, left, _, bottom, right = map(int, attrs.padding)
    dilation, groups = int(attrs.dilation[0]), attrs.groups if taps > 1 else 1
    unfolded = graph.apply(
        UnfoldDepth(slices, taps, stride, dilation, front - first_tap * dilation, groups),
        [graph.permute(volume, TO_NDHWC)],
        [batch, slices, height, width, groups, taps, attrs.groups * run // groups],
        volume.dtype,
    )
    images = [extents.product([batch, slices]), height, width, attrs.groups * taps * run]
    flat = graph.call(
        relax.op.nn.conv2d,
        graph.permute(graph.reshape(unfolded, images), TO_NCHW),
        graph.reshape(graph.permute(weights, [0, 2, 1, 3, 4]), [filters, taps * run, *window]),
        strides=strides,
        padding=[top, left, bottom, right],
        dilation=attrs.dilation[1:],
        groups=attrs.groups,
        out_dtype=node.dtype,
    )
    stacked = graph.reshape(graph.permute(flat, TO_NHWC), [batch, *node.shape[2:], filters])
    return graph.permute(stacked, inverse(TO_NDHWC))
