"""Pools a tensor in the layout that it has, as a transpose would cost more than the pooling."""

from __future__ import annotations

import itertools
import math

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, inverse, permutation
from tensorkiln_compiler.operators import Pool
from tensorkiln_compiler.passes.sink_layouts import TO_NDHWC, TO_NHWC

_FEW_TAPS = 9


def pool_planes(graph: Graph, node: Node) -> Node | None:
    """Each channel of a channels-first image becomes an image of one channel."""
    image = node.inputs[0] if isinstance(node.operator, Pool) else node
    if image is node or image.op != "permute_dims" or permutation(image) != TO_NHWC:
        return None
    batch, channels, *size = image.inputs[0].shape
    count, result = extents.product([batch, channels]), node.shape[1:3]
    planes = graph.reshape(image.inputs[0], [count, *size, 1])
    pooled = graph.apply(node.operator, [planes], [count, *result, 1], node.dtype)
    return graph.permute(graph.reshape(pooled, [batch, channels, *result]), TO_NHWC)


def add_few_taps(graph: Graph, node: Node) -> Node | None:
    """A small 3-D average of a padded tensor, as in a local response norm, as a sum of slices.
    Those fuse with the work before and after them."""
    if node.op != "nn.avg_pool3d" or node.inputs[0].op != "nn.pad" or node.dtype != "float32":
        return None
    attrs, steps = node.attrs, node.shape[2:]
    taps = list(itertools.product(*(range(int(size)) for size in attrs.pool_size)))
    is_plain = {*map(int, attrs.strides), *map(int, attrs.dilation)} == {1}
    if len(taps) > _FEW_TAPS or not is_plain or any(map(int, attrs.padding)):
        return None
    if attrs.layout != "NCDHW" or not extents.is_static(*steps):
        return None
    total = None
    for tap in taps:
        ends = [start + count for start, count in zip(tap, steps, strict=True)]
        part = graph.call(relax.op.strided_slice, node.inputs[0], [2, 3, 4], list(tap), ends)
        total = part if total is None else graph.call(relax.op.add, total, part)
    return graph.call(relax.op.divide, total, graph.constant(np.array(len(taps), "float32")))


def split_volume_pool(graph: Graph, node: Node) -> Node | None:
    """A 3-D pool as one along the depth, and then a 2-D one of each slice."""
    if node.op not in ("nn.max_pool3d", "nn.avg_pool3d") or node.dtype not in SINGLE_AND_HALVES:
        return None
    attrs, (volume,), maximum = node.attrs, node.inputs, node.op == "nn.max_pool3d"
    geometry = (attrs.pool_size, attrs.strides, attrs.padding, attrs.dilation)
    window, strides, padding, dilation = ([int(size) for size in sizes] for sizes in geometry)
    counts_taps = any(padding) and not (maximum or attrs.count_include_pad)
    if (attrs.layout, attrs.out_layout) != ("NCDHW", "NCDHW") or attrs.ceil_mode or counts_taps:
        return None
    (batch, channels, depth, *size), (slices, *result) = volume.shape, node.shape[2:]
    is_last = volume.op == "permute_dims" and permutation(volume) == inverse(TO_NDHWC)
    count, lanes = (batch, channels) if is_last else (extents.product([batch, channels]), 1)
    front, top, left, back, bottom, right = padding
    along = Pool([window[0], 1], [strides[0], 1], [front, 0, back, 0], [dilation[0], 1], maximum)
    across = Pool(window[1:], strides[1:], [top, left, bottom, right], dilation[1:], maximum)

    area, images = extents.product([*size, lanes]), extents.product([count, slices])
    source = graph.reshape(volume.inputs[0] if is_last else volume, [count, depth, 1, area])
    thin = graph.apply(along, [source], [count, slices, 1, area], "float32")
    thin = graph.reshape(thin, [images, *size, lanes])
    pooled = graph.apply(across, [thin], [images, *result, lanes], "float32")
    if not maximum:
        taps = graph.constant(np.array(math.prod(window), "float32"))
        pooled = graph.call(relax.op.divide, pooled, taps)
    pooled = graph.cast(pooled, node.dtype)
    if not is_last:
        return graph.reshape(pooled, node.shape)
    stacked = graph.reshape(pooled, [batch, slices, *result, channels])
    return graph.permute(stacked, inverse(TO_NDHWC))
