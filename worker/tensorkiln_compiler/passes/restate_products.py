"""Restates the products that have no kernel of ours as ones that do, at the price of a copy."""

from __future__ import annotations

from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, inverse
from tensorkiln_compiler.operators import UnfoldDepth
from tensorkiln_compiler.passes.sink_layouts import TO_NCHW, TO_NDHWC, TO_NHWC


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


def unfold_depth(graph: Graph, node: Node) -> Node | None:
    """A 3-D convolution as a 2-D one of each output slice, whose input slices become channels."""
    if node.op != "nn.conv3d" or node.dtype not in SINGLE_AND_HALVES:
        return None
    attrs, (volume, weights) = node.attrs, node.inputs
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCDHW", "OIDHW", "NCDHW"):
        return None
    batch, _, _, height, width = volume.shape
    filters, run, taps, *window = weights.shape
    slices, (stride, *strides) = node.shape[2], map(int, attrs.strides)
    front, top, left, _, bottom, right = map(int, attrs.padding)
    if not extents.is_static(slices, *weights.shape):
        return None
    unfolded = graph.apply(
        UnfoldDepth(slices, taps, stride, int(attrs.dilation[0]), front, attrs.groups),
        [graph.permute(volume, TO_NDHWC)],
        [batch, slices, height, width, attrs.groups, taps, run],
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
