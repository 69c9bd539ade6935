"""Reads a block that is one plain sum, product, minimum or maximum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.kernel import FusedKernel


class Reduction(NamedTuple):
    kept: list[tirx.IterVar]
    reduced: list[tirx.IterVar]
    term: tirx.Expr
    kind: type
    """Add, Mul, Min or Max."""
    start: tirx.Expr
    """Neutral, so each part of the reduction may start from it."""


def reduction_of(block: s_tir.SBlock) -> Reduction | None:
    if not isinstance(block.init, tirx.BufferStore) or not isinstance(block.body, tirx.BufferStore):
        return None
    value, start = block.body.value, block.init.value
    if not isinstance(start, tirx.IntImm | tirx.FloatImm):
        return None
    neutral = {tirx.Add: 0, tirx.Mul: 1, tirx.Min: start.value, tirx.Max: start.value}
    if neutral.get(type(value)) != start.value:
        return None
    if not isinstance(value.a, tvm.ir.TensorLoad) or not value.a.source.same_as(block.body.buffer):
        return None
    kept = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
    reduced = [axis for axis in block.iter_vars if axis.iter_type != tirx.IterVar.DataPar]
    return Reduction(kept, reduced, value.b, type(value), start) if reduced else None


def sizes_of(axes: Sequence[tirx.IterVar]) -> list[Extent]:
    return [extents.plain(axis.dom.extent) for axis in axes]


def has_fixed_domains(kernel: FusedKernel) -> bool:
    """Whether every axis starts at zero, and has a length that depends on no other axis."""
    own = {*kernel.symbols, *kernel.func.params}
    domains = [axis.dom for block in kernel.blocks for axis in block.iter_vars]
    return all(extents.equal(x.min, 0) and own >= {*extents.symbols(x.extent)} for x in domains)
