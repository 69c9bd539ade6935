"""Makes the original model round as a build may, to see how far that alone moves its outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# Larger values, which are masks, are left as they are: splitting them would overflow.
LARGEST_ROUNDED = 1e30


@dataclass(frozen=True)
class Rounding:
    """The original runs in float32, and keeps `bits` significant bits of the values in `scope`.

    The range stays float32's, so an overflow in the library is never excused.
    """

    bits: int
    # "halves" are the values that the model holds in 16 bits. "products" adds the operands of
    # its products, and all that is computed from their results.
    scope: Literal["all", "halves", "products"]
    # Weights are rounded as this multiple of themselves, as they are once a scale is folded into
    # them. Each factor gives other rounding errors.
    factor: float = 1

    @property
    def splitter(self) -> float:
        """For Veltkamp's splitting: with `c = x * splitter`, `c - (c - x)` is `x` rounded."""
        return 2.0 ** (24 - self.bits) + 1
