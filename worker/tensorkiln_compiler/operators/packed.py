"""Products with weights of a few bits each, which are unpacked only in the kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import te, tirx

from tensorkiln_compiler.ir.operator import Operator, reduce_axis, tensor, wide

# The columns of a panel. Every CPU's register tile divides it.
PANEL = 64


@dataclass(frozen=True)
class BlockWeights:
    """A matrix `[depth, columns]` whose weights are `(code - zero) * scale`.

    Each `block` rows of a column share a scale and a zero. `codes` has rows to the end of the last
    block. Without `zeros`, each is the middle of the codes' range.
    """

    bits: int
    depth: int
    # That of the product's other operand.
    dtype: str
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None

    @property
    def block(self) -> int:
        return len(self.codes) // len(self.scales)

    def widened(self) -> np.ndarray:
        weights = self.codes.astype(np.float32).reshape(len(self.scales), self.block, -1)
        weights -= 2 ** (self.bits - 1) if self.zeros is None else self.zeros[:, None]
        weights *= self.scales.astype(np.float32)[:, None]
        return weights.reshape(self.codes.shape)[: self.depth]

    def operands(self) -> list[np.ndarray]:
        """Those of `PackedMatmul`, after the first."""
        run, columns = 32 // self.bits, self.codes.shape[1]
        words = np.zeros((len(self.codes) // run, columns), np.uint32)
        for field in range(run):
            words |= self.codes[field::run].astype(np.uint32) << np.uint32(field * self.bits)
        matrices = [words, self.scales, *([] if self.zeros is None else [self.zeros])]
        padded = (np.pad(each, [(0, 0), (0, -columns % PANEL)]) for each in matrices)
        return [each.reshape(len(each), -1, PANEL).swapaxes(0, 1) for each in padded]


@dataclass(frozen=True)
class PackedMatmul(Operator):
    """`left[..., depth]` times `BlockWeights`, in fp32.

    The codes are `[panels, words, PANEL]`: a word of 32 bits holds adjacent rows of one column,
    the first in its lowest bits. Scales, and any zeros, are `[panels, blocks, PANEL]`.
    """

    name: ClassVar[str] = "packed_dense"
    bits: int
    block: int
    columns: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        left, words, scales, *zeros = inputs
        k, run = reduce_axis(left.shape[-1], "k"), 32 // self.bits

        def element(*index: Any) -> tirx.Expr:
            *row, n = index
            shift = (k % run * self.bits).astype("uint32")
            code = words[n // PANEL, k // run, n % PANEL] >> shift & (2**self.bits - 1)
            shared = n // PANEL, k // self.block, n % PANEL
            zero = wide(zeros[0](*shared)) if zeros else float(2 ** (self.bits - 1))
            return te.sum(wide(left(*row, k)) * ((wide(code) - zero) * wide(scales(*shared))), k)

        return tensor([*left.shape[:-1], self.columns], element, self.name, self.annotation())
