"""Convolutions that read a volume, or an image before its upsampling, where it lies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, inverse, permutation
from tensorkiln_compiler.ir.replaceable import Array
from tensorkiln_compiler.operators import UpsampledConv, VolumeConv
from tensorkiln_compiler.passes.sink_layouts import TO_NDHWC


@dataclass(frozen=True)
class FuseConvolutions:
    tf32: bool

    def volume(self, graph: Graph, node: Node) -> Node | None:
        if node.op != "nn.conv3d" or node.dtype not in SINGLE_AND_HALVES:
            return None
        attrs, (volume, weights) = node.attrs, node.inputs
        if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != (
            "NCDHW",
            "OIDHW",
            "NCDHW",
        ):
            return None
        if attrs.groups != 1 or not _has_whole_chunks(volume, weights, 1):
            return None
        geometry = (weights.shape[2:], attrs.strides, attrs.padding, attrs.dilation)
        window, strides, padding, dilation = ([int(n) for n in sizes] for sizes in geometry)
        conv = VolumeConv(window, strides, padding, dilation, weights.array is not None, self.tf32)
        operands = [graph.permute(each, TO_NDHWC) for each in node.inputs]
        result = graph.apply(conv, operands, [node.shape[axis] for axis in TO_NDHWC], "float32")
        return graph.permute(graph.cast(result, node.dtype), inverse(TO_NDHWC))

    def upsampled(self, graph: Graph, node: Node) -> Node | None:
        if node.op != "nn.conv2d" or node.attrs.kernel_layout != "OHWI":
            return None
        attrs, (image, weights) = node.attrs, node.inputs
        ones = [*attrs.strides, *attrs.padding, *attrs.dilation, attrs.groups]
        if weights.array is None or weights.shape[1:3] != [3, 3] or any(n != 1 for n in ones):
            return None
        small = _before_doubling(graph, image) if _has_whole_chunks(image, weights, 3) else None
        if small is None:
            return None
        rows = _for_each_parity(weights.array.astype("float32"), 1)
        parts = [part for each in rows for part in _for_each_parity(each, 2)]
        summed = graph.constant(np.concatenate(parts).astype(weights.dtype))
        conv = UpsampledConv([2, 2], [1, 1], [1] * 4, [1, 1], self.tf32)
        return graph.cast(graph.apply(conv, [small, summed], node.shape, "float32"), node.dtype)


def _has_whole_chunks(image: Node, weights: Node, axis: int) -> bool:
    if image.dtype != weights.dtype or image.dtype not in SINGLE_AND_HALVES:
        return False
    is_known = extents.is_static(*weights.shape) and all(weights.shape)
    return is_known and weights.shape[axis] * np.dtype(weights.dtype).itemsize % 16 == 0


def _for_each_parity(weights: Array, axis: int) -> list[Array]:
    """Of three taps, two fall on one pixel: the last two at even places, else the first two."""
    first, middle, last = np.split(weights, 3, axis)
    pairs = [first, middle + last], [first + middle, last]
    return [np.concatenate(pair, axis=axis) for pair in pairs]


def _before_doubling(graph: Graph, image: Node) -> Node | None:
    """The NHWC image whose rows and columns this one has twice each."""
    node, axes = image, [0, 1, 2, 3]
    doubled: set[int] = set()
    while doubled != {1, 2}:
        if node.op == "permute_dims":
            axes = [permutation(node)[axis] for axis in axes]
        elif (
            node.op == "take" and _doubles(node) and axes.index(node.attrs.axis % 4) not in doubled
        ):
            doubled.add(axes.index(node.attrs.axis % 4))
        elif node.op != "astype" or node.inputs[0].dtype not in SINGLE_AND_HALVES:
            return None
        node = node.inputs[0]
        if not node.has_shape or node.rank != 4 or not doubled <= {1, 2}:
            return None
    return graph.cast(graph.permute(node, axes), image.dtype)


def _doubles(take: Node) -> bool:
    source, places = take.inputs
    if not isinstance(places.array, np.ndarray) or take.attrs.axis is None or not source.has_shape:
        return False
    size = source.shape[take.attrs.axis]
    return extents.is_static(size) and np.array_equal(places.array, np.arange(2 * size) // 2)
