"""Convolutions and group norms read the parts of a concatenation of channels where those lie."""

from __future__ import annotations

import numpy as np

from tensorkiln_compiler.backends.cuda.few_rows import MOST_ROWS
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import ELEMENTWISE, Graph, Node
from tensorkiln_compiler.operators import Conv, GroupNormalize, Matmul

_MOST_PARTS = 8
# A step of a product takes so many bytes of each row, all from one tensor.
_STEP_BYTES, _LOAD_BYTES = 128, 16
# Fewer are left to the kernels for thin products.
_LEAST_FILTERS = 8


def read_parts_in_place(graph: Graph, node: Node) -> Node | None:
    """Only if the concatenation is then never written."""
    if node.op != "concat" or node.rank != 4 or node.attrs.axis % 4 != 3:
        return None
    parts, readers = node.inputs, list(dict.fromkeys(node.users))
    if node.dtype not in SINGLE_AND_HALVES or not _fill_whole_steps(parts):
        return None
    # The concatenation's kernel would compute the others for nothing. Each now takes a launch.
    if sum(not _is_stored(part) for part in parts) > 1:
        return None
    if all(_takes_parts(reader, node) for reader in readers):
        for reader in readers:
            inputs = [*parts, *reader.inputs[1:]]
            graph.replace(reader, graph.apply(reader.operator, inputs, reader.shape, reader.dtype))
    return None


def _fill_whole_steps(parts: list[Node]) -> bool:
    widths = [part.shape[3] * np.dtype(part.dtype).itemsize for part in parts]
    if not 1 < len(parts) <= _MOST_PARTS or not extents.is_static(*widths) or not all(widths):
        return False
    return all(n % _STEP_BYTES == 0 for n in widths[:-1]) and widths[-1] % _LOAD_BYTES == 0


def _is_stored(node: Node) -> bool:
    """Whether some kernel writes it in any case, if only as its epilogue."""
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
