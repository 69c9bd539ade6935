"""The discrete Fourier transform of each row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import te, tirx

from tensorkiln_compiler.ir.operator import OPAQUE, Operator, reduce_axis, tensor

_RADICES = (4, 2, 3, 5, 7, 11, 13)
# A row of complex numbers lies twice in a GPU's shared memory.
_SHORTEST, _LONGEST = 16, 2048


@dataclass(frozen=True)
class Fourier(Operator):
    """Gives the first `bins` terms as `[2, rows, bins]`: the real parts, then the imaginary.

    It takes the powers of a root of unity as `[length, 2]`, the rows' real parts, and their
    imaginary parts unless they have none.
    """

    name: ClassVar[str] = "fourier"
    fusion: ClassVar[int] = OPAQUE
    bins: int

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        roots, real, *imaginary = inputs
        rows, length = real.shape
        j = reduce_axis(length, "j")

        def element(part: Any, row: Any, k: Any) -> tirx.Expr:
            term = roots[j * k % length, part] * real[row, j]
            for other in imaginary:
                sign = (2 * part - 1).astype(real.dtype)
                term += roots[j * k % length, 1 - part] * other[row, j] * sign
            return te.sum(term, j)

        return tensor([2, rows, self.bins], element, self.name, self.annotation())


def fast_steps(length: int, is_real: bool) -> list[int] | None:
    """The radices of a fast transform, if any. An even real row is half as many complex."""
    rest, steps = length // 2 if is_real and length % 2 == 0 else length, []
    if not _SHORTEST <= rest <= _LONGEST:
        return None
    for radix in _RADICES:
        while rest % radix == 0:
            rest //= radix
            steps.append(radix)
    # An odd radix first, whose writes meet in no bank.
    return steps[::-1] if rest == 1 else None
