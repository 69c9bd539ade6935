"""Spells quantizers out. One that follows integers takes in the arithmetic since them.

A product's scales, its bias, a batch norm, a residual, an activation that only clamps and the
next layer's scale then cost one multiply-add for each integer operand.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir.dtypes import BYTES, EIGHT_BITS, FLOAT8, HALF_OF, highest, lowest
from tensorkiln_compiler.ir.graph import Graph, Node, Rule
from tensorkiln_compiler.operators import Conv, DotConv, DotMatmul, Matmul, Requantize
from tensorkiln_compiler.passes.move_quantizers import parameters

_DEEPEST = 8
_PRODUCTS = tuple(each.name for each in (Conv, DotConv, DotMatmul, Matmul))


def fold_quantizers(by_bits: bool = False) -> Rule:
    def rule(graph: Graph, node: Node) -> Node | None:
        if node.op != "quantize":
            return None
        scale, zero = parameters(node)
        source, total, (low, high) = node.inputs[0], _Sum(), _range(node.dtype)
        inner, factor, bounds = _before_clamps(source, 1 / scale)
        total.add(inner, np.float64(factor))
        if total.is_worth_folding():
            inputs = total.operands(graph, node.rank)
            if node.dtype != FLOAT8:
                bounds = np.rint(bounds) + zero
            low, high = np.clip(bounds, low, high).tolist()
        else:  # Exactly as the model has it: inputs such as pixels often lie on a tie.
            inputs = [source if scale == 1 else graph.call(relax.op.divide, *node.inputs[:2])]
        operator = Requantize(node.dtype, zero, low, high, by_bits)
        return graph.apply(operator, inputs, node.shape, node.dtype)

    return rule


def spell_dequantizers(graph: Graph, node: Node) -> Node | None:
    if node.op != "dequantize":
        return None
    (scale, zero), result = parameters(node), graph.cast(node.inputs[0], "float32")
    if zero:
        result = graph.call(relax.op.subtract, result, graph.constant(np.float32(zero)))
    factor = _constant(graph, scale, node.rank)
    return result if scale == 1 else graph.call(relax.op.multiply, result, factor)


def join_scales(graph: Graph, node: Node) -> Node | None:
    """Sums that stay real get one factor and one bias, whatever constants follow them."""
    outer = _with_constant(node, node.op) if node.op in ("add", "multiply") else None
    biased = outer and _with_constant(outer[0], "add")
    scaled = biased and _with_constant(biased[0], "multiply")
    if not (outer and biased and scaled):
        return None
    (value, factor), bias = scaled, biased[1]
    if not _is_of_steps(value.inputs[0] if value.op == "astype" else value):
        return None
    with np.errstate(over="ignore"):
        is_sum = node.op == "add"
        factor, bias = (factor, bias + outer[1]) if is_sum else (factor * outer[1], bias * outer[1])
    if not (np.isfinite(factor).all() and np.isfinite(bias).all()):
        return None
    product = graph.call(relax.op.multiply, value, graph.constant(factor))
    return graph.call(relax.op.add, product, graph.constant(bias))


def widen_where_read(graph: Graph, node: Node) -> Node | None:
    """A quantizer casts a 16-bit value for itself, or other readers would have it kept in fp32."""
    if node.op != "quantize":
        return None
    scaled = node.inputs[0] if node.inputs[0].op == "multiply" else None
    cast = (scaled or node).inputs[0]
    if cast.op != "astype" or cast.only_user or cast.inputs[0].dtype not in HALF_OF.values():
        return None
    own = graph.like(cast, cast.inputs)
    source = graph.like(scaled, [own, scaled.inputs[1]]) if scaled else own
    return graph.like(node, [source, *node.inputs[1:]])


def _with_constant(node: Node, op: str) -> tuple[Node, np.ndarray] | None:
    """The operands of such a node, if the first is its alone and the second is small."""
    if node.op != op or node.dtype != "float32":
        return None
    value, constant = node.inputs if node.inputs[0].array is None else node.inputs[::-1]
    if not isinstance(constant.array, np.ndarray) or math.prod(constant.shape[:-1]) > 1:
        return None
    return (value, constant.array) if value.only_user else None


def _range(dtype: str) -> tuple[float, float]:
    return float(lowest(dtype)), float(highest(dtype))


def _before_clamps(node: Node, factor: float) -> tuple[Node, float, Any]:
    """`node * factor` as another such product, kept within two bounds."""
    bounds = np.array([-np.inf, np.inf])
    while node.only_user and (step := _as_clamp(node)):
        *own, times = step
        bounds, factor = np.clip(np.multiply(own, factor), *bounds), factor * times
        node = node.inputs[0]
    return node, factor, bounds


def _as_clamp(node: Node) -> tuple[float, float, float] | None:
    """The bounds that it keeps its first operand within, or the factor that it has for it."""
    if node.op == "nn.relu":
        return 0, np.inf, 1
    number = node.inputs[1].scalar if node.op in ("maximum", "minimum", "multiply") else None
    if number is None or np.isnan(number) or node.inputs[0].rank != node.rank:
        return None
    if node.op == "multiply":
        return (-np.inf, np.inf, number) if 0 < number < np.inf else None
    return (number, np.inf, 1) if node.op == "maximum" else (-np.inf, number, 1)


@dataclass
class _Sum:
    """Tensors times constants, and a constant."""

    terms: list[tuple[Node, Any]] = field(default_factory=list)
    offset: Any = 0.0

    def add(self, node: Node, factor: Any, depth: int = 0) -> None:
        operands = node.inputs if node.only_user and depth < _DEEPEST else []
        operands = operands if all(each.has_shape for each in operands) else []
        fixed = [isinstance(each.array, np.ndarray) for each in operands]
        if isinstance(node.array, np.ndarray):
            self.offset = self.offset + node.array * factor
        elif node.op == "dequantize":
            scale, zero = parameters(node)
            self.terms.append((node.inputs[0], factor * scale))
            self.offset = self.offset - factor * scale * zero
        elif (
            node.op == "astype"
            and node.inputs[0].has_shape
            and node.inputs[0].dtype in ("int32", *BYTES)
        ):
            self._add_whole(node.inputs[0], factor)
        elif node.op in ("add", "subtract") and operands:
            self.add(operands[0], factor, depth + 1)
            self.add(operands[1], factor if node.op == "add" else -factor, depth + 1)
        elif node.op == "multiply" and any(fixed):
            value, by = operands if fixed[1] else operands[::-1]
            self.add(value, factor * by.array, depth + 1)
        else:
            self.terms.append((node, factor))

    def _add_whole(self, node: Node, factor: Any) -> None:
        """What a zero point takes from a product's sums goes into the constant."""
        is_centred = node.op == "subtract" and node.inputs[0].op in _PRODUCTS
        if is_centred and isinstance(taken := node.inputs[1].array, np.ndarray):
            node, self.offset = (
                node.inputs[0],
                self.offset - taken * np.float32(factor).astype(float),
            )
        self.terms.append((node, factor))

    def is_worth_folding(self) -> bool:
        constants = [self.offset, *(factor for _, factor in self.terms)]
        with np.errstate(over="ignore"):
            are_finite = all(np.isfinite(np.float32(each)).all() for each in constants)
        return are_finite and any(_is_of_steps(node) for node, _ in self.terms)

    def operands(self, graph: Graph, rank: int) -> list[Node]:
        pairs = [(node, _constant(graph, factor, rank)) for node, factor in self.terms]
        return [*(each for pair in pairs for each in pair), _constant(graph, self.offset, rank)]


def _is_of_steps(node: Node) -> bool:
    """Whether it holds steps, or sums of their products."""
    first = node.inputs[0] if node.operator and node.inputs[0].has_shape else node
    return node.dtype == "int32" or first.dtype in EIGHT_BITS or node.dtype in EIGHT_BITS


def _constant(graph: Graph, values: Any, rank: int) -> Node:
    """TVM would write a scalar into the kernel, which equal layers then could not share."""
    return graph.constant(np.array(values, np.float32, ndmin=min(rank, 1)))
