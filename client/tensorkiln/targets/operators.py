"""The operators that only some back ends have a kernel for. Importers do without elsewhere."""

from __future__ import annotations

from typing import Literal

from tensorkiln.contract.hardware import Target
from tensorkiln.targets.nvidia import arch_number

Whole = Literal[
    "packed_product",
    "packed_extreme",
    "log_softmax",
    "scan",
    "sort",
    "fourier",
    "scatter_add",
    "true_positions",
]
_ON_BOTH: frozenset[Whole] = frozenset(("packed_extreme", "log_softmax", "scan"))
ON_CPUS: frozenset[Whole] = _ON_BOTH | {"packed_product"}
_ON_CUDA: frozenset[Whole] = _ON_BOTH | {"sort", "fourier", "scatter_add", "true_positions"}


def kept_whole(target: Target) -> frozenset[Whole]:
    if target.kind != "cuda":
        return ON_CPUS if target.is_cpu else frozenset()
    has_tensor_cores = arch_number(target.resolved["arch"]) >= 80
    return _ON_CUDA | {"packed_product"} if has_tensor_cores else _ON_CUDA
