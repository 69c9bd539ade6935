"""A model's nodes as a quantizer needs to see them, whatever its format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

# A "product" has no weights that could be quantized, and a "table" is looked up. A "join" reads
# steps as well as it does reals: it pools, concatenates or multiplies them.
Kind = Literal["conv", "dense", "product", "table", "sum", "join", "elementwise", "view", "other"]
WEIGHTED = ("conv", "dense", "table")


class Role(NamedTuple):
    """What a front end knows of an operator."""

    kind: Kind
    # The places of its data and its weights, and the weights' axis of output channels.
    source: int = 0
    weights: int = 1
    axis: int = 0


@dataclass(eq=False)
class OutlineNode:
    """One that gives a real tensor at run time, in no branch, loop or function."""

    name: str
    result: str
    role: Role
    dtype: str
    shape: tuple[Any, ...]
    # By their places, the names and shapes of those that are real and not constants.
    operands: dict[int, str]
    shapes: dict[int, tuple[Any, ...]]
    weights: np.ndarray | None = None

    @property
    def kind(self) -> Kind:
        return self.role.kind

    @property
    def source(self) -> str:
        return self.operands[self.role.source]

    @property
    def weight_count(self) -> int:
        return 0 if self.weights is None else self.weights.size

    @property
    def groups(self) -> int:
        if self.kind != "conv" or self.weights is None:
            return 1
        return int(self.shapes[self.role.source][1] // self.weights.shape[1])


Outline = dict[str, OutlineNode]
"""By their results, each after those that it reads."""
