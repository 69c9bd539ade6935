"""Joins the linear layers that read the same rows, and what comes before and after them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import relax

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.few_rows import MOST_ROWS, has_few_rows_kernel
from tensorkiln_compiler.backends.cuda.fusion.linear import (
    Linear,
    biases,
    column_range,
    find_linear,
    is_product,
    joined,
)
from tensorkiln_compiler.backends.cuda.fusion.rotary import Rotation, rotation_after
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.ir.replaceable import Array
from tensorkiln_compiler.operators import FusedMatmul, Matmul, Normalize
from tensorkiln_compiler.operators.fused_product import GATES, ROTARY
from tensorkiln_compiler.passes.fold_scales import with_bias
from tensorkiln_compiler.passes.fuse_attention import before_casts

_GATE_RUN = 32
_VIEWS = ("reshape", "permute_dims", "broadcast_to", "astype")
# So many layers of so few rows are each shorter than their launches.
_MANY_LAYERS, _SHORT_LAYER = 4, 256
# A thread keeps its part of a norm's scale in registers.
_LONGEST_NORM = 8192


def share_sources(graph: Graph, node: Node) -> Node | None:
    """Layers that each cast or activate the same rows for themselves get one copy of that."""
    if node.op not in ("astype", "nn.silu") or not all(map(is_product, node.users)):
        return None
    twins = (n for n in node.inputs[0].users if n.op == node.op and n.dtype == node.dtype)
    return next(n for n in twins if all(map(is_product, n.users)))


@dataclass(frozen=True)
class FuseLayers:
    target: Target
    tf32: bool
    _tables: dict[object, Node] = field(default_factory=dict)

    def gate(self, graph: Graph, node: Node) -> Node | None:
        if node.op != "multiply":
            return None
        for gate, up in (node.inputs, node.inputs[::-1]):
            name, opened = _activation(before_casts(gate))
            if opened is None or not gate.only_user or not up.only_user:
                continue
            first, second = find_linear(graph, opened), find_linear(graph, up)
            if first is None or second is None or not first.is_like(second):
                continue
            if first.columns == second.columns and first.columns % _GATE_RUN == 0:
                given = biases(graph, first.bias, second.bias)
                pairs = {"pairing": name, "distance": _GATE_RUN, "biased": bool(given)}
                both = joined([first, second], _GATE_RUN).product(graph, self.tf32, given, **pairs)
                return graph.cast(both, node.dtype)
        return None

    def siblings(self, graph: Graph, node: Node) -> Node | None:
        """Makes one product of the queries, keys and values where they are turned or cached."""
        if not is_product(node):
            return None
        source = node.inputs[0]
        layers = {n: layer for n in _outlets(source) if (layer := find_linear(graph, n))}
        layers = {
            n: each for n, each in layers.items() if each.is_like(next(iter(layers.values())))
        }
        turns = {n: turn for n in layers if (turn := rotation_after(n))}
        turns = {n: turn for n, turn in turns.items() if turn.is_like(next(iter(turns.values())))}
        plain = [n for n in layers if n not in turns]
        rows, products = extents.product(source.shape[:-1]), set(filter(is_product, source.users))
        if turns or any("call_tir_inplace" in _readers(n) for n in plain):
            depth = 2 * next(iter(turns.values())).distance if turns else 8
            plain = [n for n in plain if layers[n].columns % depth == 0 and _is_read_in_place(n)]
        elif (
            source.dtype == "float32"
            and len(plain) == 3
            and all(_readers(n) == {"matmul"} for n in plain)
        ):
            pass  # Attention in fp32 may stay separate products, with nothing to join these.
        elif len(products) < _MANY_LAYERS or not extents.is_static(rows) or rows > _SHORT_LAYER:
            return None
        if turns or len({_product_behind(n) for n in plain}) > 1:
            self._join(graph, [layers[n] for n in (*turns, *plain)], list(turns.values()), plain)
        return None

    def _join(
        self, graph: Graph, layers: list[Linear], turns: list[Rotation], plain: list[Node]
    ) -> None:
        whole, dtype = joined(layers), layers[0].source.dtype
        if turns:
            distance, turned = turns[0].distance, sum(n.columns for n in layers[: len(turns)])
            halves = np.split(whole.bias.reshape(-1, 2, distance), 2, 1)
            given = biases(graph, whole.bias, np.concatenate(halves[::-1], axis=1).reshape(-1))
            operands = [*given, *turns[0].tables(graph, self._tables)]
            pairs = {"pairing": ROTARY, "distance": distance, "turned": turned}
            result = whole.product(graph, self.tf32, operands, **pairs, biased=bool(given))
            result = graph.cast(result, dtype)
        else:
            result = with_bias(graph, whole.product(graph, self.tf32), whole.bias, dtype)
        start, changes = 0, []
        replaced: list[Rotation | Node] = [*turns, *plain]
        for old, layer in zip(replaced, layers, strict=True):
            part, end = result, start + layer.columns
            if len(layers) > 1:
                part = graph.call(relax.op.strided_slice, result, [result.rank - 1], [start], [end])
            changes.append(
                (old, part) if isinstance(old, Node) else (old.node, old.like(graph, part))
            )
            start = end
        for old, new in changes:
            graph.replace(old, new)

    def packed(self, graph: Graph, node: Node) -> Node | None:
        layer = find_linear(graph, node) if node.op == "call_tir" and is_product(node) else None
        return layer.product(graph, self.tf32) if layer else None

    def norm(self, graph: Graph, node: Node) -> Node | None:
        """A product of few rows normalizes them itself."""
        operator = node.operator
        if isinstance(operator, Matmul) and operator.transposed and operator.constant_right:
            is_layer = node.inputs[1].rank == 2
            operator = FusedMatmul(node.shape[-1], operator.tf32) if is_layer else None
        if not isinstance(operator, FusedMatmul) or operator.norm:
            return None
        left, *rest = node.inputs
        found = _norm_behind(left) if left.only_user else None
        if found is None or not has_few_rows_kernel(
            self.target, left.dtype, bool(operator.packing)
        ):
            return None
        norm, scale, shift = found
        rows, centred = extents.product(left.shape[:-1]), norm.operator.centred
        is_few = rows <= MOST_ROWS if extents.is_static(rows) else _has_cache(graph)
        if not is_few or norm.inputs[0].dtype != left.dtype or (shift is not None and not centred):
            return None
        affine = [scale, *[scale * 0 if shift is None else shift] * centred]
        rest[operator.weight_count : operator.weight_count] = map(graph.constant, affine)
        operator = replace(operator, norm=(norm.operator.epsilon, centred))
        return graph.apply(operator, [norm.inputs[0], *rest], node.shape, "float32")


def _activation(node: Node) -> tuple[str, Node | None]:
    """Its name among `GATES`, and its input if it has that to itself."""
    if node.op in GATES and node.only_user and node.inputs[0].only_user:
        return node.op, node.inputs[0]
    for value, factor in (node.inputs, node.inputs[::-1]) if node.op == "multiply" else ():
        is_silu = factor.op == "sigmoid" and factor.inputs[0] is value and factor.only_user
        if is_silu and node.only_user and set(value.users) == {node, factor}:
            return "nn.silu", value
    return "", None


def _outlets(source: Node) -> Iterator[Node]:
    """The results of the layers that read these rows, or the parts that those are cut into."""
    for node in dict.fromkeys(source.users):
        if not is_product(node) or node.inputs[0] is not source:
            continue
        while user := node.only_user:
            is_bias = (
                user.op == "add" and user.inputs[1].array is not None and user.inputs[1].rank == 1
            )
            if not is_bias and not (user.op == "astype" and node.dtype != source.dtype):
                break
            node = user
        parts = [n for user in node.users for n in (user.users if user.op == "split" else [user])]
        if node.dtype == source.dtype:
            yield from dict.fromkeys(parts) if all(map(column_range, parts)) else [node]


def _product_behind(node: Node) -> Node:
    return node if is_product(node) else _product_behind(node.inputs[0])


def _readers(node: Node) -> set[str]:
    return {op for n in node.users for op in (_readers(n) if n.op in _VIEWS else {n.op})}


def _is_read_in_place(node: Node) -> bool:
    return _readers(node) <= {"matmul", "call_tir_inplace"}


def _norm_behind(node: Node) -> tuple[Node, Array, Array | None] | None:
    """A norm, and the scale and any shift after it."""
    if isinstance(node.operator, Normalize):
        length = node.shape[-1]
        fits = extents.is_static(length) and length <= _LONGEST_NORM
        return (node, np.ones(length, "float32"), None) if fits else None
    if node.op not in ("astype", "multiply", "add"):
        return None
    value, given = node.inputs[0], node.inputs[-1]
    value, given = (given, value) if value.array is not None else (value, given)
    found = _norm_behind(value) if value.only_user else None
    if found is None or node.op == "astype":
        return found if node.dtype in SINGLE_AND_HALVES else None
    norm, scale, shift = found
    if given.array is None or given.shape != node.shape[-1:]:
        return None
    vector = given.array.astype("float32")
    if node.op == "add":
        return norm, scale, vector if shift is None else shift + vector
    return norm, scale * vector, None if shift is None else shift * vector


def _has_cache(graph: Graph) -> bool:
    """Then it mostly has one token."""
    return any(node.op == "call_tir_inplace" for node in graph.nodes())
