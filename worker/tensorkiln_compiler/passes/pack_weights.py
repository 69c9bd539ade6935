"""Lays constant weights out as the CPU kernels read them, so that no run has to."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from tensorkiln_compiler.operators import Conv, Matmul, Operator, PanelConv, PanelMatmul
from tensorkiln_compiler.passes.graph import Graph, Node
from tensorkiln_compiler.schedules.cpu.machine import Machine


@dataclasses.dataclass(frozen=True)
class PackWeights:
    machine: Machine

    def __call__(self, graph: Graph, node: Node) -> Node | None:
        operator = node.operator
        if type(operator) not in (Matmul, Conv) or node.inputs[1].array is None:
            return None
        source, weights = node.inputs[0], node.inputs[1].array
        if not self.machine.widens_cheaply(str(weights.dtype)):
            weights = weights.astype("float32")
        fields, columns = dataclasses.asdict(operator), weights.shape[-1]
        packed: Operator
        if isinstance(operator, Conv):
            packed = PanelConv(**fields, filters=columns)
            panels = np.stack([self._panels(g) for g in np.split(weights, operator.groups, -1)])
        elif math.prod(weights.shape[:-2]) == 1:
            packed = PanelMatmul(**fields, columns=columns)
            panels = self._panels(weights.reshape(weights.shape[-2:]))
        else:
            return None
        return graph.apply(packed, [source, graph.constant(panels)], node.shape, node.dtype)

    def _panels(self, weights: np.ndarray) -> np.ndarray:
        """`[..., columns]` as `[panels, ..., width]`."""
        *outer, columns = weights.shape
        width = self.machine.panel_width(columns)
        if spare := -columns % width:
            weights = np.concatenate([weights, np.zeros([*outer, spare], weights.dtype)], -1)
        return np.moveaxis(weights.reshape(*outer, -1, width), -2, 0)
