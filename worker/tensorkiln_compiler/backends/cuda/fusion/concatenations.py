"""Convolutions and group norms read the parts of a concatenation of channels where those lie."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.backends.cuda.few_rows import MOST_ROWS
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import ELEMENTWISE, Graph, Node, permutation
from tensorkiln_compiler.operators import Conv, GroupNormalize, Matmul
from tensorkiln_compiler.passes.select_operators import LOAD_BYTES
from tensorkiln_compiler.passes.sink_layouts import TO_NCHW

_MOST_PARTS = 8
# A step of a product takes so many bytes of each row, all from one tensor.
_STEP_BYTES = 128
# Fewer are left to the kernels for thin products.
_LEAST_FILTERS = 8


def join_channels_last(graph: Graph, node: Node) -> Node | None:
    """Where a part is an enlarged image, which would otherwise keep the others channels-first."""
    if node.op != "concat" or node.rank != 4 or node.attrs.axis % 4 != 1:
        return None
    found = [last for part in node.inputs if (last := _channels_last(graph, part))]
    if len(found) < len(node.inputs):
        return None
    return graph.permute(graph.call(relax.op.concat, found, 3), TO_NCHW)


def _channels_last(graph: Graph, node: Node) -> Node | None:
    if node.op == "permute_dims":
        return node.inputs[0] if permutation(node) == TO_NCHW else None
    if node.op not in ("take", "astype") or not node.only_user or node.inputs[0].rank != 4:
        return None
    image = _channels_last(graph, node.inputs[0])
    if image is None or node.op == "astype":
        return image and graph.cast(image, node.dtype)
    places, axis = node.inputs[1], node.attrs.axis
    if places.rank != 1 or axis is None or axis % 4 < 2:
        return None
    return graph.call(relax.op.take, image, places, axis % 4 - 1, node.attrs.mode)


def read_parts_in_place(graph: Graph, node: Node) -> Node | None:
    """Only if the concatenation is then never written."""
    concat = node.inputs[0] if node.op == "astype" and node.inputs[0].only_user else node
    if concat.op != "concat" or node.rank != 4 or concat.attrs.axis % 4 != 3:
        return None
    parts = [_before_widening(part, node.dtype) for part in concat.inputs]
    if node.dtype not in SINGLE_AND_HALVES or not _fill_whole_steps(parts, node.dtype):
        return None
    # The concatenation's kernel would compute the others for nothing. Each now takes a launch.
    if sum(not _is_stored(part, node.dtype) for part in parts) > 1:
        return None
    readers = list(dict.fromkeys(node.users))
    if all(_takes_parts(reader, node) for reader in readers):
        parts = [graph.cast(part, node.dtype) for part in parts]
        for reader in readers:
            inputs = [*parts, *reader.inputs[1:]]
            graph.replace(reader, graph.apply(reader.operator, inputs, reader.shape, reader.dtype))
    return None


def _before_widening(part: Node, dtype: str) -> Node:
    is_widened = part.op == "astype" and (part.inputs[0].dtype, part.dtype) == (dtype, "float32")
    return part.inputs[0] if is_widened else part


def _fill_whole_steps(parts: list[Node], dtype: str) -> bool:
    widths = [part.shape[3] * np.dtype(dtype).itemsize for part in parts]
    if not 1 < len(parts) <= _MOST_PARTS or not extents.is_static(*widths) or not all(widths):
        return False
    return all(n % _STEP_BYTES == 0 for n in widths[:-1]) and widths[-1] % LOAD_BYTES == 0


def _is_stored(node: Node, dtype: str) -> bool:
    """Whether some kernel writes it in any case, if only as its epilogue."""
    if node.dtype != dtype and not (node.only_user and node.inputs):
        return False
    while node.op in ELEMENTWISE and node.only_user:
        computed = [each for each in node.inputs if each.only_user and each.inputs]
        if not computed:
            return False
        node = max(computed, key=lambda each: each.depth)
    return node.operator is not None or not node.inputs or not node.only_user


def _takes_parts(reader: Node, joined: Node) -> bool:
    operator = reader.operator
    if isinstance(operator, GroupNormalize):
        return len(reader.inputs) == 1
    if not isinstance(operator, Conv | Matmul) or len(reader.inputs) != 2:
        return False
    weights, pixels = reader.inputs[1], extents.product(joined.shape[:-1])
    is_dense = weights.rank == 2 if isinstance(operator, Matmul) else operator.groups == 1
    is_thin = extents.is_static(pixels) and pixels <= MOST_ROWS
    is_layer = operator.transposed and operator.constant_right and is_dense
    return is_layer and not is_thin and weights.shape[0] >= _LEAST_FILTERS
