"""Restates convolutions and pooling on NHWC images, between a pair of transposes."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import BYTES, EIGHT_BITS, SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node, permutation
from tensorkiln_compiler.operators import Pool
from tensorkiln_compiler.passes.sink_layouts import TO_NCHW, TO_NHWC

_STEPS = {"nn.conv2d": (*EIGHT_BITS, "int16", "int32"), "nn.max_pool2d": BYTES}


def use_channels_last(graph: Graph, node: Node) -> Node | None:
    rule = _RULES.get(node.op)
    if rule is None:
        return None
    is_real = all(value.dtype in SINGLE_AND_HALVES for value in (node, node.inputs[0]))
    return rule(graph, node) if is_real or node.inputs[0].dtype in _STEPS.get(node.op, ()) else None


def _conv1d(graph: Graph, node: Node) -> Node | None:
    attrs = node.attrs
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCW", "OIW", "NCW"):
        return None
    image, weights = (graph.reshape(n, [*n.shape[:2], 1, n.shape[2]]) for n in node.inputs)
    before, after = attrs.padding
    flat = graph.call(
        relax.op.nn.conv2d,
        image,
        weights,
        strides=(1, attrs.strides[0]),
        padding=(0, before, 0, after),
        dilation=(1, attrs.dilation[0]),
        groups=attrs.groups,
        out_dtype=node.dtype,
    )
    return graph.reshape(flat, node.shape)


def _conv2d(graph: Graph, node: Node) -> Node | None:
    attrs = node.attrs
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCHW", "OIHW", "NCHW"):
        return None
    image, padding = node.inputs[0], [int(size) for size in attrs.padding]
    if image.op == "nn.pad" and image.attrs.pad_mode == "constant" and image.attrs.pad_value == 0:
        widths = [int(size) for size in image.attrs.pad_width]
        if not any(widths[:4]) and min(widths) >= 0:
            extra = [widths[4], widths[6], widths[5], widths[7]]
            image, padding = image.inputs[0], [a + b for a, b in zip(padding, extra, strict=True)]
    result = graph.call(
        relax.op.nn.conv2d,
        graph.permute(image, TO_NHWC),
        graph.permute(node.inputs[1], TO_NHWC),
        strides=attrs.strides,
        padding=padding,
        dilation=attrs.dilation,
        groups=attrs.groups,
        data_layout="NHWC",
        kernel_layout="OHWI",
        out_dtype=node.dtype,
    )
    return graph.permute(result, TO_NCHW)


def _pool(graph: Graph, node: Node) -> Node | None:
    attrs, (batch, channels, *size) = node.attrs, node.inputs[0].shape
    if (attrs.layout, attrs.out_layout) != ("NCHW", "NCHW") or attrs.ceil_mode:
        return None
    geometry = (attrs.pool_size, attrs.strides, attrs.padding, attrs.dilation)
    window, strides, padding, dilation = ([int(size) for size in sizes] for sizes in geometry)
    pool = Pool(window, strides, padding, dilation, maximum=node.op == "nn.max_pool2d")
    if not pool.maximum and any(padding) and not attrs.count_include_pad:
        if not extents.is_static(*size):
            return None
        rows, columns = (
            _taps_inside(pool, axis, size[axis], node.shape[2 + axis]) for axis in (0, 1)
        )
        count = np.maximum(np.outer(rows, columns), 1)[:, :, None]
    else:
        count = np.array(window[0] * window[1])
    image = graph.permute(node.inputs[0], TO_NHWC)
    result = graph.apply(pool, [image], [batch, *node.shape[2:], channels], "float32")
    if not pool.maximum:
        result = graph.call(relax.op.divide, result, graph.constant(count.astype("float32")))
    return graph.permute(graph.cast(result, node.dtype), TO_NCHW)


def _taps_inside(pool: Pool, axis: int, size: int, outputs: int) -> np.ndarray:
    starts = np.arange(outputs) * pool.strides[axis] - pool.padding[axis]
    taps = starts[:, None] + np.arange(pool.window[axis]) * pool.dilation[axis]
    return np.asarray(((taps >= 0) & (taps < size)).sum(axis=1))


def _global_pool(graph: Graph, node: Node) -> Node | None:
    if node.attrs.layout != "NCHW" or not all(map(extents.is_one, node.shape[2:])):
        return None
    return graph.call(relax.op.mean, node.inputs[0], [2, 3], True)


def _resize(graph: Graph, node: Node) -> Node | None:
    image = node.inputs[0]
    if node.attrs.layout != "NCHW" or image.op != "permute_dims" or permutation(image) != TO_NCHW:
        return None
    kept = "roi method coordinate_transformation_mode rounding_method cubic_alpha cubic_exclude"
    options: dict[str, Any] = {name: getattr(node.attrs, name) for name in kept.split()}
    result = graph.call(
        relax.op.image.resize2d,
        image.inputs[0],
        node.expression.args[1],
        layout="NHWC",
        extrapolation_value=node.attrs.extrapolation_value,
        out_dtype=node.dtype,
        **options,
    )
    return graph.permute(result, TO_NCHW)


_RULES = {
    "nn.conv1d": _conv1d,
    "nn.conv2d": _conv2d,
    "nn.max_pool2d": _pool,
    "nn.avg_pool2d": _pool,
    "nn.adaptive_avg_pool2d": _global_pool,
    "image.resize2d": _resize,
}
