"""How large the numbers in an integer tensor can be."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln_compiler.ir.graph import Node

EXACT_IN_FP32 = 2**24


def magnitude(node: Node) -> float:
    """A bound on the absolute values of an integer tensor."""
    if node.array is not None:
        return max(-float(node.array.min(initial=0)), float(node.array.max(initial=0)))
    if not node.has_shape or not node.dtype.startswith(("int", "uint")):
        return math.inf
    of_type = float(np.iinfo(node.dtype).max)
    if node.op == "subtract" and node.dtype.startswith("int"):
        if all(map(_is_natural, node.inputs)):
            return min(of_type, max(map(magnitude, node.inputs)))
        return min(of_type, sum(map(magnitude, node.inputs)))
    if node.op in ("astype", "reshape", "permute_dims") and node.dtype.startswith("int"):
        return min(of_type, magnitude(node.inputs[0]))
    # The least int8 is one further from zero than the greatest.
    return of_type + (node.dtype == "int8")


def _is_natural(node: Node) -> bool:
    if node.array is not None:
        return bool(node.array.min(initial=0) >= 0)
    if node.op in ("astype", "reshape", "permute_dims") and node.dtype.startswith("int"):
        source = node.inputs[0]
        return magnitude(source) <= np.iinfo(node.dtype).max and _is_natural(source)
    return node.dtype.startswith("uint")
