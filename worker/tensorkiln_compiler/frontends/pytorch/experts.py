"""The grouped matrix product of a mixture of experts: ATen's, and the fallback of transformers.

A file's call of either is loaded as a stand-in. The worker may have no transformers, and ATen's
leaves the rows after the last group undefined.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tensorkiln_compiler.frontends.graph import dims, faults
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip
from tensorkiln_compiler.frontends.graph.movement import (
    concat,
    narrow,
    pad,
    select,
    stack,
    swap_axes,
)
from tensorkiln_compiler.frontends.graph.ordering import cumulate
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import matmul
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.frontends.pytorch.table import converts

_NAME = "kiln_experts::grouped_mm"
_SCHEMAS = {
    "aten._grouped_mm": (
        "aten",
        "(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, "
        "ScalarType? out_dtype=None) -> Tensor",
    ),
    "transformers.grouped_mm_fallback": (
        "transformers",
        "(Tensor input, Tensor weight, Tensor offs) -> Tensor",
    ),
}


def _run(a: Tensor, b: Tensor, ends: Tensor | None = None, _: Any = None, to: Any = None) -> Tensor:
    out = _result(a, b, ends, None, to).zero_()
    if ends is None:
        return out.copy_(a @ b)
    for group, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if not start <= stop <= (a.shape[0] if b.ndim == 3 else b.shape[a.ndim - 2]):
            raise ValueError("the groups' ends fall, or lie beyond the matrix")
        if b.ndim == 3:
            out[start:stop] = a[start:stop] @ b[group]
        elif a.ndim == 3:
            out[:, start:stop] = a[group] @ b[:, start:stop]
        else:
            out[group] = a[:, start:stop] @ b[start:stop]
    return out


def _result(a: Tensor, b: Tensor, ends: Any = None, _: Any = None, to: Any = None) -> Tensor:
    groups = () if a.ndim != b.ndim else a.shape[:1] if a.ndim == 3 else ends.shape
    return a.new_empty(*groups, a.shape[-2], b.shape[-1], dtype=to)


for _overload, _schema in _SCHEMAS.values():
    torch.library.define(f"{_NAME}.{_overload}", _schema)
    torch.library.impl(f"{_NAME}.{_overload}", "cpu", _run)
    torch.library.register_fake(f"{_NAME}.{_overload}", _result)

STAND_INS = {
    f"torch.ops.{target}.default": f"torch.ops.{_NAME.replace('::', '.')}.{overload}"
    for target, (overload, _) in _SCHEMAS.items()
}


def _groups(ends: Value, size: Dim) -> list[tuple[Dim, Dim]]:
    """Each group's start and length."""
    ends = ends.to("int64")
    safe = clip(cumulate("max", ends, 0), 0, size)
    faults.forbid(safe.differs(ends), "has groups whose ends fall, or lie beyond the matrix")
    lengths = read_sizes(safe - pad(safe, [(1, -1)]), min(int(dims.bounds(size)[1]), dims.LARGEST))
    return list(zip([0, *read_sizes(safe)], lengths, strict=False))


def _joined(parts: Sequence[Value]) -> Value:
    """By halves: one kernel would test each element against the ends of all the groups."""
    if len(parts) <= 4:
        return concat(parts, 0)
    half = len(parts) // 2
    return concat([_joined(parts[:half]), _joined(parts[half:])], 0)


@converts(_NAME.replace("::", "."))
def _grouped(a: Value, b: Value, ends: Value | None, bias: Any = None, _: Any = None) -> Value:
    """One ordinary product for each group, so that each has packed weights and a fast kernel."""
    if bias:
        raise Unsupported("has a bias, which PyTorch does not implement either")
    if ends is None:
        return matmul(a, b)
    if a.rank == 3:
        return swap_axes(_grouped(swap_axes(b), swap_axes(a), ends))
    if b.rank == 2:
        groups = _groups(ends, b.shape[0])
        return stack([matmul(narrow(a, 1, *each), narrow(b, 0, *each)) for each in groups], 0)
    groups = _groups(ends, a.shape[0])
    rows = _joined([matmul(narrow(a, 0, *g), select(b, 0, i)) for i, g in enumerate(groups)])
    return pad(rows, [(0, a.shape[0] - rows.shape[0]), (0, 0)])
