"""What a back end says of quantizing a float model for its target."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.spec import Precision


@dataclass(frozen=True)
class LayerSize:
    """`groups` products of `[rows, depth]` and `[depth, columns]`, at the typical sizes."""

    rows: int
    depth: int
    columns: int
    groups: int
    # Of a convolution: its taps, and whether its images have the same size on both sides.
    window: tuple[int, ...]
    keeps_size: bool
    # Whether the kernel before it can round its input, and how many layers read that input.
    is_epilogue: bool
    sharers: int

    @property
    def taps(self) -> int:
        return math.prod(self.window)


@dataclass(frozen=True)
class EightBits:
    # Whether a layer is faster in eight bits than in `rest`, which the other layers then have.
    pays: Callable[[LayerSize], bool]
    rest: Precision = "model"
    # Whether 0 must be step 0, as for kernels whose padding reads as that.
    symmetric: bool = False


def unavailable(target: Target, precision: Precision, lack: str, fix: str) -> KilnError:
    detail = f"`precision` is {precision}, but {target.name} has no {lack}."
    return KilnError("precision_unavailable", detail, fix)
