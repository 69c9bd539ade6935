"""What it takes to be a candidate for a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.ir.kernel import FusedKernel

Settings = dict[str, Any]
"""Plain JSON: tuning records store it."""


class Candidate(Protocol):
    """One way to make a kernel run on a target."""

    @property
    def source(self) -> str:
        """Its name in reports and tuning records."""

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        """Settings worth timing, the untuned pick first; none if this does not apply."""

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        """The scheduled function, with the kernel's parameters. It may raise."""
