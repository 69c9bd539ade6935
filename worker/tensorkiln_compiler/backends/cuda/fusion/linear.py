"""Linear layers as sets of columns, to be cut, joined and reordered whatever their weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.replaceable import Array, is_uniform, take_rows
from tensorkiln_compiler.operators import FusedMatmul, PackedMatmul
from tensorkiln_compiler.operators.packed import in_panels


@dataclass(frozen=True)
class Linear:
    source: Node
    # The weights, or the tensors of packed ones. These and the bias have a row for each column.
    tensors: Sequence[Array]
    bias: Array
    # As `FusedMatmul` has it.
    packing: Sequence[int] = ()

    @property
    def columns(self) -> int:
        return int(self.bias.shape[0])

    def is_like(self, other: Linear) -> bool:
        kinds = [[(t.dtype, t.shape[1:]) for t in each.tensors] for each in (self, other)]
        return (
            self.source is other.source and self.packing == other.packing and kinds[0] == kinds[1]
        )

    def cut(self, start: int, length: int) -> Linear:
        bias, *tensors = (take_rows(each, start, length) for each in (self.bias, *self.tensors))
        return replace(self, tensors=tensors, bias=bias)

    def product(
        self, graph: Graph, tf32: bool, operands: Sequence[Node] = (), **pairs: Any
    ) -> Node:
        """In fp32, without the bias. `operands` and `pairs` are those of a `FusedMatmul`."""
        operator = FusedMatmul(self.columns, tf32, self.packing, **pairs)
        if not self.packing and not pairs:
            weights = graph.constant(self.tensors[0].swapaxes(0, 1))
            return graph.call(relax.op.matmul, self.source, weights, "float32")
        tensors = [in_panels(each.T) for each in self.tensors] if self.packing else self.tensors
        inputs = [self.source, *map(graph.constant, tensors), *operands]
        width = self.columns // 2 if pairs and not operator.turned else self.columns
        return graph.apply(operator, inputs, [*self.source.shape[:-1], width], "float32")


def joined(layers: Sequence[Linear], run: int = 0) -> Linear:
    """One after the other, or with `run`, that many columns of each in turn."""

    def join(parts: Sequence[Array]) -> Array:
        if not run:
            return np.concatenate(parts)
        rest = parts[0].shape[1:]
        runs = [part.reshape(-1, run, *rest) for part in parts]
        return np.concatenate(runs, axis=1).reshape(-1, *rest)

    tensors = [join(parts) for parts in zip(*(each.tensors for each in layers), strict=True)]
    return replace(layers[0], tensors=tensors, bias=join([each.bias for each in layers]))


def biases(graph: Graph, *arrays: Array) -> list[Node]:
    """None if all are zeros."""
    return [] if all(is_uniform(each, 0) for each in arrays) else list(map(graph.constant, arrays))


def column_range(node: Node) -> tuple[Node, int] | None:
    """If the node is a slice of the last axis: of which tensor, and where it starts."""
    if not node.has_shape or not extents.is_static(*node.shape[-1:]):
        return None
    if node.op == "item" and (split := node.inputs[0]).op == "split":
        earlier = [ty.shape.values[-1] for ty in split.var.ty.fields[: node.expression.index]]
        if split.attrs.axis % node.rank == node.rank - 1 and extents.is_static(*earlier):
            return split.inputs[0], sum(map(extents.plain, earlier))
    if node.op == "strided_slice":
        _, axes, starts, _, *steps = node.expression.args
        start, is_unit = (
            extents.plain(starts.fields[0]),
            not steps or extents.is_one(steps[0].fields[0]),
        )
        is_last = [axis.value % node.rank for axis in axes.fields] == [node.rank - 1]
        if is_last and is_unit and extents.is_static(start) and start >= 0:
            return node.inputs[0], start
    return None


def is_product(node: Node) -> bool:
    is_packed = node.op == "call_tir" and PackedMatmul.name in node.expression.args[0].name_hint
    return is_packed or node.op == "matmul"


def find_linear(graph: Graph, node: Node) -> Linear | None:
    """The layer whose result is the node, if nothing else needs its earlier values whole."""
    if not node.has_shape or node.dtype not in SINGLE_AND_HALVES or not node.inputs:
        return None
    if part := column_range(node):
        is_cut_up = all(user.op == "split" or column_range(user) for user in part[0].users)
        whole = find_linear(graph, part[0]) if is_cut_up else None
        return whole and whole.cut(part[1], node.shape[-1])
    if is_product(node):
        return _of_product(graph, node)
    source, bias = node.inputs[0], node.inputs[-1]
    is_bias = node.op == "add" and bias.array is not None and bias.shape == node.shape[-1:]
    layer = (
        find_linear(graph, source)
        if source.only_user and (is_bias or node.op == "astype")
        else None
    )
    return (
        replace(layer, bias=layer.bias + bias.array.astype("float32"))
        if layer and is_bias and bias.array is not None
        else layer
    )


def _of_product(graph: Graph, node: Node) -> Linear | None:
    source, *weights = node.inputs
    if any(each.array is None for each in weights) or not source.has_shape or source.rank < 2:
        return None
    depth, columns = source.shape[-1], node.shape[-1]
    if source.dtype not in SINGLE_AND_HALVES or not extents.is_static(depth) or depth % 8:
        return None
    arrays: list[Array] = [each.array for each in weights]
    zeros = np.zeros(columns, "float32")
    if node.op == "matmul":
        is_matrix = weights[0].rank == 2 and weights[0].dtype == source.dtype and depth * columns
        return Linear(source, [arrays[0].swapaxes(0, 1)], zeros) if is_matrix else None
    anchor = find_anchor(FusedKernel("", graph.builder.get()[node.expression.args[0]]))
    assert anchor is not None and isinstance(anchor.operator, PackedMatmul)
    tensors = [each.swapaxes(1, 2).reshape(-1, each.shape[1])[:columns] for each in arrays]
    return Linear(
        source, tensors, zeros, (anchor.operator.bits, anchor.operator.block, len(arrays))
    )
