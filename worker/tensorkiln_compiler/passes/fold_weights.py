"""Computes ahead of the call what depends on replaceable weights alone.

The importer does this for embedded weights. An operator that is not listed stays in the library.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.ir.graph import Graph, Node, reduced_axes
from tensorkiln_compiler.ir.replaceable import Array, Replaceable, derive

# A constant operand is stored in the recipe.
_LARGEST_CONSTANT = 1 << 16


def fold_weights(graph: Graph, node: Node) -> Node | None:
    arrays = [item.array for item in node.inputs]
    weights = [array for array in arrays if isinstance(array, Replaceable)]
    if not weights or node.op not in _FOLDS or any(array is None for array in arrays):
        return None
    if not is_float(node.dtype) or not extents.is_static(*node.shape):
        return None
    total = sum(np.prod(item.shape) for item in node.inputs)
    grows = np.prod(node.shape) > total
    if grows or total - sum(array.size for array in weights) > _LARGEST_CONSTANT:
        return None
    result = _FOLDS[node.op](node, *arrays)
    return None if result is None else graph.constant(result.reshape(node.shape))


def _slice(node: Node, array: Array) -> Array | None:
    lists = [[extents.plain(n) for n in each.fields] for each in node.expression.args[1:]]
    if not all(extents.is_static(*numbers) for numbers in lists):
        return None
    ranges: list[Any] = [[None]] * array.ndim
    for axis, *bounds in zip(*lists, strict=True):
        if min(bounds) < 0:  # TVM and NumPy clamp these differently.
            return None
        ranges[axis] = bounds
    return derive("slice", [array], ranges)


def _sum(node: Node, array: Array) -> Array:
    wide = array if array.dtype == "float64" else array.astype("float32")
    return derive("sum", [wide], reduced_axes(node)).astype(node.dtype)


_FOLDS: dict[str, Callable[..., Array | None]] = {
    "add": lambda node, a, b: a + b,
    "subtract": lambda node, a, b: a - b,
    "multiply": lambda node, a, b: a * b,
    "divide": lambda node, a, b: a / b,
    "negative": lambda node, a: -a,
    "exp": lambda node, a: np.exp(a),
    "sqrt": lambda node, a: np.sqrt(a),
    "rsqrt": lambda node, a: 1 / np.sqrt(a),
    "square": lambda node, a: a * a,
    "astype": lambda node, a: a.astype(node.dtype),
    "concat": lambda node, *parts: np.concatenate(parts, int(node.attrs.axis or 0)),
    "strided_slice": _slice,
    "sum": _sum,
}
