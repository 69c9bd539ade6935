"""Products with weights of a few bits each, which are unpacked only in the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import te, tirx

from tensorkiln_compiler.ir.arrays import in_bands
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

        def pack(band: slice) -> None:
            fields = self.codes.reshape(len(words), run, columns)[band]
            for field in range(run):
                words[band] |= fields[:, field].astype(np.uint32) << np.uint32(field * self.bits)

        in_bands(pack, len(words), 16)
        matrices = [words, self.scales, *([] if self.zeros is None else [self.zeros])]
        return list(map(in_panels, matrices))


def in_panels(matrix: np.ndarray) -> np.ndarray:
    padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % PANEL)])
    return padded.reshape(len(padded), -1, PANEL).swapaxes(0, 1)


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
        left, *weights = inputs
        k = reduce_axis(left.shape[-1], "k")

        def element(*index: Any) -> tirx.Expr:
            *row, n = index
            return te.sum(wide(left(*row, k)) * self.weight(weights, n, k), k)

        return tensor([*left.shape[:-1], self.columns], element, self.name, self.annotation())

    def weight(self, weights: Sequence[te.Tensor], n: Any, k: Any) -> tirx.Expr:
        (words, scales, *zeros), run = weights, 32 // self.bits
        shift = (k % run * self.bits).astype("uint32")
        code = words[n // PANEL, k // run, n % PANEL] >> shift & (2**self.bits - 1)
        shared = n // PANEL, k // self.block, n % PANEL
        zero = wide(zeros[0](*shared)) if zeros else float(2 ** (self.bits - 1))
        return (wide(code) - zero) * wide(scales(*shared))
