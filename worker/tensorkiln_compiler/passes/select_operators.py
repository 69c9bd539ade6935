"""Replaces Relax's products, norms and softmax with ours, and lays weights out for the target."""

from __future__ import annotations

import dataclasses

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import (
    BYTES,
    EIGHT_BITS,
    HALVES,
    SINGLE_AND_HALVES,
    accumulator,
    is_float,
)
from tensorkiln_compiler.ir.graph import Graph, Node, reduced_axes
from tensorkiln_compiler.operators import (
    Conv,
    Depthwise,
    LogSoftmax,
    Matmul,
    Normalize,
    PadChannels,
    SafeSoftmax,
    Softmax,
    SpaceToDepth,
    SpatialMean,
)
from tensorkiln_compiler.passes.fuse_attention import find_softmax

LOAD_BYTES, _LARGE_SIDE = 16, 512
_ACCUMULATING = frozenset(
    {
        "sum", "mean", "variance", "std", "prod", "cumsum", "nn.softmax", "nn.log_softmax",
        "nn.layer_norm", "nn.rms_norm", "nn.group_norm", "nn.instance_norm", "nn.avg_pool1d",
        "nn.avg_pool2d", "nn.avg_pool3d", "matmul", "nn.adaptive_avg_pool1d",
        "nn.adaptive_avg_pool2d", "nn.adaptive_avg_pool3d", "nn.gelu", "nn.gelu_tanh", "nn.silu",
    }
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class SelectOperators:
    transposed: bool
    """Keep the reduced axis of weights last, and a multiple of 16 bytes long, for CUDA kernels."""
    tf32: bool = False
    halves_in_place: bool = False
    """Tensor cores can read a 16-bit `[K, N]` too, in a kernel that suits only large products."""

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        if node.op == "where":
            return _safe_softmax(graph, node)
        if node.op in ("multiply", "divide") and is_float(node.dtype):
            return _keep_zero(graph, node)
        is_real = all(value.dtype in SINGLE_AND_HALVES for value in (node, *node.inputs))
        if not (is_real or (self.transposed and _is_of_steps(node))):
            return None
        if any(extents.equal(size, 0) for value in node.inputs for size in value.shape):
            return None
        products = dataclasses.replace(self, tf32=False) if graph.is_kept(node) else self
        rules = {
            "matmul": products._matmul,
            "nn.conv2d": products._conv,
            "nn.layer_norm": _norm,
            "nn.rms_norm": _norm,
            "nn.softmax": _softmax,
            "nn.log_softmax": _softmax,
            "mean": _mean,
        }
        result = rules[node.op](graph, node) if node.op in rules else None
        if result is None:
            result = _widen(graph, node)
        return None if result is None else graph.cast(result, node.dtype)

    def _matmul(self, graph: Graph, node: Node) -> Node | None:
        left, right = node.inputs
        if min(left.rank, right.rank) < 2 or not _go_together(left, right):
            return None
        if right.rank > 2 and not extents.same_shape(left.shape[:-2], right.shape[:-2]):
            return None
        transposed = self.transposed and not self._is_read_in_place(left, right)
        if transposed:
            swapped = graph.permute(right, [*range(right.rank - 2), right.rank - 1, right.rank - 2])
            left, right = _aligned(graph, left), _aligned(graph, swapped)
        matmul = Matmul(transposed, right.array is not None, self.tf32)
        return graph.apply(matmul, [left, right], node.shape, accumulator(left.dtype))

    def _is_read_in_place(self, left: Node, right: Node) -> bool:
        """Without tensor cores a product reads `[K, N]` as well, which saves a transpose."""
        sizes = [left.shape[-2], *right.shape[-2:]]
        is_large = extents.is_static(*sizes) and min(sizes) >= _LARGE_SIDE
        fits = not self.tf32 if right.dtype == "float32" else self.halves_in_place and is_large
        if not fits or right.op in ("constant", "permute_dims"):
            return False
        return all(
            extents.is_static(n) and _aligned_length(right, n) == n for n in right.shape[-2:]
        )

    def _conv(self, graph: Graph, node: Node) -> Node | None:
        image, weights = node.inputs
        attrs = node.attrs
        if (attrs.data_layout, attrs.kernel_layout) != ("NHWC", "OHWI"):
            return None
        if not extents.is_static(*weights.shape) or not _go_together(image, weights):
            return None
        filters, *window, depth = weights.shape
        geometry = (attrs.strides, attrs.padding, attrs.dilation)
        strides, padding, dilation = ([int(size) for size in sizes] for sizes in geometry)
        constant = weights.array is not None
        if depth == 1 and attrs.groups == filters > 1:
            taps = graph.reshape(graph.permute(weights, [1, 2, 3, 0]), [*window, filters])
            depthwise = Depthwise(window, strides, padding, dilation, constant)
            return graph.apply(depthwise, [image, taps], node.shape, "float32")
        conv = Conv(
            window, strides, padding, dilation, self.transposed, constant, attrs.groups, self.tf32
        )
        if self.transposed and conv.groups == 1:
            conv, image, weights = _fold_strides(graph, conv, image, weights, node.shape[1:3])
            image, weights = _aligned(graph, image), _aligned(graph, weights)
        pointwise = [*conv.window, *conv.strides, conv.groups] == [1] * 5 and not any(conv.padding)
        if pointwise:
            matrix = graph.reshape(weights, [filters, weights.shape[3]])
            matrix = matrix if self.transposed else graph.permute(matrix, [1, 0])
            matmul = Matmul(self.transposed, constant, self.tf32)
            return graph.apply(matmul, [image, matrix], node.shape, accumulator(image.dtype))
        if not self.transposed:
            weights = graph.permute(weights, [1, 2, 3, 0])
        return graph.apply(conv, [image, weights], node.shape, accumulator(image.dtype))


def _is_of_steps(node: Node) -> bool:
    """A product that a back end has left for its eight-bit kernels."""
    return node.op in ("matmul", "nn.conv2d") and (
        node.inputs[0].dtype in EIGHT_BITS
        and node.inputs[1].array is not None
        and node.dtype == accumulator(node.inputs[0].dtype)
    )


def _go_together(left: Node, right: Node) -> bool:
    return left.dtype == right.dtype or (left.dtype in BYTES and right.dtype in BYTES)


def _aligned_length(node: Node, length: int) -> int:
    step = LOAD_BYTES // np.dtype(node.dtype).itemsize
    return int(-(-length // step) * step)


def _aligned(graph: Graph, node: Node) -> Node:
    """The tensor with zeros added to its last axis, so that each row starts on 16 bytes."""
    length = node.shape[-1]
    if not extents.is_static(length) or (padded := _aligned_length(node, length)) == length:
        return node
    if node.array is not None:
        widths = [(0, 0)] * (node.rank - 1) + [(0, padded - length)]
        return graph.constant(np.pad(node.array, widths))
    return graph.apply(PadChannels(padded), [node], [*node.shape[:-1], padded], node.dtype)


def _fold_strides(
    graph: Graph, conv: Conv, image: Node, weights: Node, output: list[extents.Extent]
) -> tuple[Conv, Node, Node]:
    """Restates a strided convolution of few channels as a unit-stride one of more.

    Padding the 3 channels of a first layer to 8 would waste most of each load.
    """
    filters, height, width, depth = weights.shape
    rows, columns = conv.strides
    if weights.array is None or _aligned_length(image, depth) == depth or rows * columns == 1:
        return conv, image, weights
    if depth > 8 or list(conv.dilation) != [1, 1] or not extents.is_static(*output):
        return conv, image, weights
    window = [-(-height // rows), -(-width // columns)]
    spare = [(0, 0), (0, window[0] * rows - height), (0, window[1] * columns - width), (0, 0)]
    blocks = np.pad(weights.array, spare).reshape(filters, window[0], rows, window[1], columns, -1)
    folded = blocks.transpose(0, 1, 3, 2, 4, 5).reshape(filters, *window, -1)
    size = [output[axis] + window[axis] - 1 for axis in (0, 1)]
    channels = _aligned_length(image, rows * columns * depth)
    gather = SpaceToDepth(conv.strides, conv.padding[:2], size, channels)
    image = graph.apply(gather, [image], [image.shape[0], *size, channels], image.dtype)
    conv = dataclasses.replace(conv, window=window, strides=[1, 1], padding=[0] * 4)
    return conv, image, graph.constant(folded)


def _norm(graph: Graph, node: Node) -> Node | None:
    rows, scale, *shift = node.inputs
    if [int(axis) % node.rank for axis in node.attrs.axes] != [node.rank - 1] or node.rank < 2:
        return None
    centred = node.op == "nn.layer_norm"
    result = graph.apply(Normalize(node.attrs.epsilon, centred), [rows], node.shape, "float32")
    if not centred or node.attrs.scale:
        result = graph.call(relax.op.multiply, result, graph.cast(scale, "float32"))
    if centred and node.attrs.center:
        result = graph.call(relax.op.add, result, graph.cast(shift[0], "float32"))
    return result


def _softmax(graph: Graph, node: Node) -> Node | None:
    if node.attrs.axis % node.rank != node.rank - 1 or node.rank < 2:
        return None
    operator = Softmax() if node.op == "nn.softmax" else LogSoftmax()
    return graph.apply(operator, node.inputs, node.shape, "float32")


def _safe_softmax(graph: Graph, node: Node) -> Node | None:
    softmax, safe = find_softmax(node)
    if softmax is None or safe != "empty" or softmax.op != Softmax.name:
        return None
    return graph.cast(graph.apply(SafeSoftmax(), softmax.inputs, node.shape, "float32"), node.dtype)


def _keep_zero(graph: Graph, node: Node) -> Node | None:
    """TVM takes `x * 0` and `0 / x` for 0 though `x` may be NaN, and refuses `x / 0`. It cannot see
    a zero that is in a vector."""
    if not any(item.rank == 0 and item.scalar == 0 for item in node.inputs):
        return None
    vectors = [item if item.rank else graph.reshape(item, [1]) for item in node.inputs]
    return graph.reshape(graph.like(node, vectors), node.shape)


def _mean(graph: Graph, node: Node) -> Node | None:
    if node.inputs[0].rank != 4 or reduced_axes(node) != [1, 2]:
        return None
    return graph.apply(SpatialMean(bool(node.attrs.keepdims)), node.inputs, node.shape, "float32")


def _widen(graph: Graph, node: Node) -> Node | None:
    """TVM would add up 16-bit values in 16 bits, with ten times the error of other runtimes."""
    if node.op not in _ACCUMULATING or node.inputs[0].dtype not in HALVES:
        return None
    inputs = [graph.cast(item, "float32") for item in node.inputs]
    if node.op == "matmul":
        return graph.call(relax.op.matmul, *inputs)
    return graph.like(node, inputs)
