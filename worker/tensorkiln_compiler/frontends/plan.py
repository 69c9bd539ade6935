"""How a float model is quantized, in terms that both formats share.

Conversion follows a plan, and so does the original's own runtime. A library is therefore compared
with the same quantized graph, as another implementation computes it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import ml_dtypes
import numpy as np

from tensorkiln_compiler.ir.dtypes import BYTES

# What a reference gives of a value: all, its first `START` entries, or its largest magnitude.
Part = Literal["whole", "start", "peak"]
START = 1 << 20


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Rounds `value * factor` to `dtype`. A node then reads `(steps - zero) * scale`.

    `factor` is `1 / scale`, unless it also evens the channels out, which the weights then undo.
    """

    value: str
    dtype: str
    factor: np.ndarray
    scale: float
    zero: int = 0

    @property
    def name(self) -> str:
        """That of its steps, among the values that verification pins."""
        return f"{self.value}:steps"

    @property
    def limits(self) -> tuple[float, float]:
        info = ml_dtypes.iinfo(self.dtype) if self.dtype in BYTES else ml_dtypes.finfo(self.dtype)
        return float(info.min), float(info.max)


@dataclass(frozen=True, eq=False)
class Weights:
    """`codes * scales`, in the layout of those that they replace."""

    codes: np.ndarray
    scales: np.ndarray

    def widened(self) -> np.ndarray:
        return np.asarray(self.codes.astype(np.float32) * self.scales)


@dataclass(frozen=True)
class Change:
    """To one node, whose real operands and result have the type `dtype`."""

    dtype: str
    # By their places.
    operands: Mapping[int, Quantizer | Weights] = field(default_factory=dict)
    # Added to the result: the mean of what rounding the weights takes from it.
    shift: np.ndarray | None = None


Plan = Mapping[str, Change]
"""By the name of each node's result."""


def quantizers_of(plan: Plan) -> list[Quantizer]:
    operands = (each for change in plan.values() for each in change.operands.values())
    return list(dict.fromkeys(each for each in operands if isinstance(each, Quantizer)))
