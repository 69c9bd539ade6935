"""Refuses a model file that asks for more than the request's limits allow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from tensorkiln.contract.limits import Limits
from tensorkiln.contract.problem import KilnError


@dataclass(frozen=True)
class Limiter:
    limits: Limits

    def check_unpacked(self, size: int) -> None:
        self._check("max_unpacked_bytes", size, "The upload unpacks to at least {:,} bytes")

    def check_members(self, count: int) -> None:
        self._check("max_archive_members", count, "The archive has at least {:,} members")

    def check_nodes(self, count: int) -> None:
        self._check("max_nodes", count, "The model has at least {:,} nodes")

    def check_nesting(self, depth: int) -> None:
        self._check("max_nesting", depth, "Subgraphs and functions nest at least {} deep")

    def check_tensor(self, name: str, shape: Sequence[object], dtype: str | np.dtype) -> None:
        """Symbolic dimensions count as one."""
        elements = math.prod(size for size in shape if isinstance(size, int))
        size = elements * np.dtype(dtype).itemsize
        self._check("max_tensor_bytes", size, "A tensor takes {:,} bytes", f" at {name!r}")

    def _check(self, limit: str, value: int, finding: str, where: str = "") -> None:
        allowed = int(getattr(self.limits, limit))
        if value > allowed:
            raise KilnError(
                "model_too_large",
                f"{finding.format(value)}{where}; the limit is {allowed:,}.",
                f"Send a smaller model, or raise the service's TENSORKILN_{limit.upper()}.",
                status=413,
            )
