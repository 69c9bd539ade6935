"""Lays constant weights out as the CPU kernels read them, so that no run has to."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.window import has_narrow_groups
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.dtypes import accumulator
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.ir.replaceable import Array, values
from tensorkiln_compiler.operators import (
    Conv,
    DotConv,
    DotMatmul,
    Matmul,
    PadChannels,
    PanelConv,
    PanelMatmul,
    WinogradConv,
)

# In the time of one multiply-add of a lane: reading a weight from memory, and by the side of
# Winograd's squares, transforming one channel of one.
_WEIGHT_COST = 20
_TRANSFORM_COSTS = {2: 120, 4: 320}
# Winograd's weights are larger, so it must save at least this much.
_WINOGRAD_MARGIN = 0.8
_USUAL_SIDE = 32


@dataclasses.dataclass(frozen=True)
class PackWeights:
    machine: Machine

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        weights = node.inputs[-1].array
        if type(node.operator) not in (Conv, Matmul) or weights is None:
            return None
        if isinstance(node.operator, Conv) and has_narrow_groups(
            node.operator, weights.shape, str(weights.dtype), self.machine.lanes
        ):
            return None
        if not self.machine.widens_cheaply(str(weights.dtype)):
            weights = weights.astype("float32")
        if isinstance(node.operator, Conv):
            packed = self._winograd(graph, node, weights) or self._in_pairs(graph, node, weights)
            return packed or self._conv(graph, node, weights)
        if math.prod(weights.shape[:-2]) > 1:
            return None
        if in_pairs := self._in_pairs(graph, node, weights.reshape(weights.shape[-2:])):
            return in_pairs
        matmul = PanelMatmul(**dataclasses.asdict(node.operator), columns=weights.shape[-1])
        panels = cut_panels(self.machine, weights.reshape(weights.shape[-2:]))
        return _with_weights(graph, node, matmul, panels)

    def _takes_pairs(self, node: Node) -> bool:
        """A group's channels cannot be padded to an even number."""
        is_even = getattr(node.operator, "groups", 1) == 1 or node.inputs[1].shape[-2] % 2 == 0
        return node.inputs[1].dtype == "bfloat16" and self.machine.multiplies_bfloat16 and is_even

    def _in_pairs(self, graph: Graph, node: Node, weights: Array) -> Node | None:
        if not self._takes_pairs(node):
            return None
        conv = node.operator if isinstance(node.operator, Conv) else None
        return dot_product(graph, self.machine, node.inputs[0], weights, 2, node.shape, conv)

    def _conv(self, graph: Graph, node: Node, weights: Array) -> Node:
        conv = PanelConv(**dataclasses.asdict(node.operator), filters=weights.shape[-1])
        groups = [cut_panels(self.machine, group) for group in np.split(weights, conv.groups, -1)]
        return _with_weights(graph, node, conv, np.stack(groups))

    def _winograd(self, graph: Graph, node: Node, weights: Array) -> Node | None:
        conv, (channels, filters) = node.operator, weights.shape[2:]
        if [*conv.window, *conv.strides, *conv.dilation, conv.groups] != [3, 3, 1, 1, 1, 1, 1]:
            return None
        batch, height, width = (
            size if extents.is_static(size) else usual
            for size, usual in zip(node.shape, (1, _USUAL_SIDE, _USUAL_SIDE), strict=False)
        )

        def cost(side: int) -> float:
            squares = batch * -(-height // side) * -(-width // side)
            products = (side + 2) ** 2 * channels * filters * max(squares, _WEIGHT_COST)
            # A vector with fewer channels than lanes takes as long as a full one.
            transformed = sum(max(count, self.machine.lanes) for count in (channels, filters))
            return float(products + squares * transformed * _TRANSFORM_COSTS[side])

        side = min(_TRANSFORM_COSTS, key=cost)
        direct = weights.size * max(batch * height * width, _WEIGHT_COST)
        direct //= 2 if self._takes_pairs(node) else 1
        if cost(side) > _WINOGRAD_MARGIN * direct or not np.isfinite(values(weights)).all():
            return None
        winograd = WinogradConv(side, conv.padding, filters)
        panels = cut_panels(self.machine, winograd.transform_weights(weights))
        return _with_weights(graph, node, winograd, panels.swapaxes(0, 1))


def _with_weights(graph: Graph, node: Node, operator: object, weights: Array) -> Node:
    return graph.apply(operator, [node.inputs[0], graph.constant(weights)], node.shape, node.dtype)


def dot_product(
    graph: Graph,
    machine: Machine,
    source: Node,
    weights: Array,
    run: int,
    shape: Sequence[extents.Extent],
    conv: Conv | None,
    fill: int = 0,
) -> Node:
    """Weights `[..., K, N]` become `[panels, ..., runs, width, run]`, for each group."""
    *outer, depth, columns = weights.shape
    if spare := -depth % run:
        weights = np.pad(weights, [(0, 0)] * len(outer) + [(0, spare), (0, 0)])
        padded = [*source.shape[:-1], depth + spare]
        source = graph.apply(PadChannels(depth + spare), [source], padded, source.dtype)

    def cut(group: Array) -> Array:
        runs = group.reshape(*outer, -1, run, group.shape[-1])
        return cut_panels(machine.for_integers(), runs).swapaxes(-2, -1)

    operator: DotMatmul | DotConv
    if conv:
        operator = DotConv(**dataclasses.asdict(conv), filters=columns, fill=fill)
        panels = np.stack([cut(group) for group in np.split(weights, conv.groups, -1)])
    else:
        operator, panels = DotMatmul(False, True, columns=columns), cut(weights)
    return graph.apply(operator, [source, graph.constant(panels)], shape, accumulator(source.dtype))


def cut_panels(machine: Machine, weights: Array) -> Array:
    """`[..., columns]` as `[panels, ..., width]`."""
    *outer, columns = weights.shape
    width = machine.panel_width(columns)
    if spare := -columns % width:
        weights = np.pad(weights, [(0, 0)] * len(outer) + [(0, spare)])
    return np.moveaxis(weights.reshape(*outer, -1, width), -2, 0)
