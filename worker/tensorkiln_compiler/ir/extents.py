"""Arithmetic on dimensions, which are integers or symbolic expressions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Extent = Any  # an int, or a PrimExpr over the model's symbols

_analyzer = tvm.sym.Analyzer()


def plain(extent: Extent) -> Extent:
    """A Python integer where the extent is one."""
    return extent.value if isinstance(extent, tirx.IntImm) else extent


def simplify(extent: Extent) -> Extent:
    return extent if isinstance(extent, int) else plain(_analyzer.simplify(extent))


def as_expression(extent: Extent) -> tirx.Expr:
    return tirx.IntImm("int64", extent) if isinstance(extent, int) else extent


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = total * plain(extent)
    return simplify(total)


def is_static(*extents: Extent) -> bool:
    return all(isinstance(plain(extent), int) for extent in extents)


def is_one(extent: Extent) -> bool:
    return is_static(extent) and plain(extent) == 1


def equal(left: Extent, right: Extent) -> bool:
    """Whether the two are equal at every size."""
    left, right = plain(left), plain(right)
    if is_static(left, right):
        return bool(left == right)
    return bool(_analyzer.can_prove_equal(as_expression(left), as_expression(right)))


def same_shape(left: Sequence[Extent], right: Sequence[Extent]) -> bool:
    return len(left) == len(right) and all(map(equal, left, right))


def ceil_div(extent: Extent, divisor: int) -> Extent:
    return simplify((extent + (divisor - 1)) // divisor)


def power_below(number: int) -> int:
    """The largest power of two that is no greater, and at least 1."""
    return 1 << (max(number, 1).bit_length() - 1)


def upper_bound(extent: Extent) -> int:
    return int(_analyzer.const_int_bound(as_expression(extent)).max_value)


def symbols(expression: Any) -> list[tirx.Var]:
    """The variables in an expression, in order of appearance."""
    found: dict[tirx.Var, None] = {}
    if not isinstance(expression, int):
        tvm_ffi.structural_walk(expression, (tirx.Var, lambda var: found.setdefault(var)))
    return list(found)


def substitute(expression: Any, values: Mapping[tirx.Var, Extent]) -> Any:
    def replace(var: tirx.Var) -> Any:
        value = values.get(var, var)
        return tirx.IntImm(var.ty.dtype, value) if isinstance(value, int) else value

    if isinstance(expression, int):
        return expression
    return tvm_ffi.structural_map(expression, (tirx.Var, replace))


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int | None:
    """The extent at the given sizes of its symbols, or None if one is not given."""
    used = symbols(plain(extent))
    if any(var.name not in sizes for var in used):
        return None
    value = simplify(substitute(plain(extent), {var: sizes[var.name] for var in used}))
    return value if isinstance(value, int) else None
