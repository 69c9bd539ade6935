"""Gives the products of steps that no kernel of a target takes to its real kernels."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.dtypes import BYTES, FLOAT8
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.operators import RoundToFloat8, WholeSums
from tensorkiln_compiler.passes.fold_scales import widened
from tensorkiln_compiler.passes.integer_ranges import EXACT_IN_FP32, magnitude

PRODUCTS = ("matmul", "nn.conv2d")
INT16_MAX = 2**15 - 1


def is_read_as_real(product: Node) -> bool:
    """Whether its sums are rounded to fp32 anyway, so that they need not be exact."""
    return all(user.op == "astype" and user.dtype == "float32" for user in product.users)


def largest_sum(product: Node, weights: np.ndarray) -> float:
    summed = (-2,) if product.op == "matmul" else (1, 2, 3)
    return float(np.abs(weights.astype("int64")).sum(summed).max() * magnitude(product.inputs[0]))


def widen_integers(graph: Graph, node: Node) -> Node | None:
    if node.op not in PRODUCTS or node.dtype != "int32" or node.inputs[0].dtype in BYTES:
        return None
    weights = node.inputs[1].array
    if max(map(magnitude, node.inputs)) > INT16_MAX or min(x.rank for x in node.inputs) < 2:
        return None
    is_exact = weights is not None and weights.size and largest_sum(node, weights) <= EXACT_IN_FP32
    if not (is_exact or is_read_as_real(node)):
        return None
    operands = (graph.cast(each, "float32") for each in node.inputs)
    return whole_sums(graph, widened(graph, node, *operands))


def whole_sums(graph: Graph, sums: Node) -> Node:
    """Whole numbers in fp32, as int32."""
    return graph.apply(WholeSums(), [sums], sums.shape, "int32")


def keep_sums_real(graph: Graph, node: Node) -> Node | None:
    """They need not pass through int32."""
    is_back = node.op == "astype" and node.dtype == "float32"
    return node.inputs[0].inputs[0] if is_back and node.inputs[0].op == WholeSums.name else None


def emulate_float8(graph: Graph, node: Node) -> Node | None:
    """For a target without the type: its steps are held in float32."""
    if node.dtype == FLOAT8 or node.inputs[0].dtype != FLOAT8:
        return None
    if node.op in PRODUCTS:
        return widened(graph, node, *(_as_floats(graph, each) for each in node.inputs))
    steps = _as_floats(graph, node.inputs[0])
    return graph.call(relax.op.multiply, steps, node.inputs[1])


def _as_floats(graph: Graph, node: Node) -> Node:
    if node.dtype != FLOAT8:
        return node
    if node.op == "quantize":
        scaled = graph.call(relax.op.divide, *node.inputs[:2])
        return graph.apply(RoundToFloat8(), [scaled], node.shape, "float32")
    if node.array is not None:
        return graph.cast(node, "float32")
    return graph.like(node, [_as_floats(graph, each) for each in node.inputs])
