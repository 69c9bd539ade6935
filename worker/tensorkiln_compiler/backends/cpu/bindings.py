"""Names for the values that an expression uses more than once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any


class Bindings:
    """One flat chain: TVM's analyzer fails on a `Let` inside the value of another."""

    def __init__(self) -> None:
        self._bound: list[tuple[tirx.Var, Expr]] = []

    def __call__(self, value: Expr) -> Expr:
        if str(value.ty.dtype) == "bool":  # TVM's simplifier fails on a named vector of them.
            return value
        if _is_bfloat16(value):
            return self(value.astype("float32")).astype("bfloat16")
        name = tirx.Var(f"t{len(self._bound)}", value.ty)
        self._bound.append((name, tvm_ffi.structural_map(value, (tirx.Cast, _as_choice))))
        return name

    def around(self, result: Expr) -> Expr:
        for name, value in reversed(self._bound):
            result = tirx.Let(name, value, result)
        return result


def _as_choice(cast: tirx.Cast) -> Expr:
    """TVM's analyzer fails on a named vector that is cast from booleans."""
    if str(cast.value.ty.dtype) != "bool":
        return cast
    return tirx.Select(cast.value, *(tirx.const(n, str(cast.ty.dtype)) for n in (1, 0)))


def legalize_bindings(body: tirx.Stmt) -> tirx.Stmt:
    """Does for bfloat16 what TVM's own pass gets wrong beside a `Let`.

    It skips the bound value, and its rounding of a stored value repeats that value's bindings.
    """
    narrow: list[Expr] = []
    kinds = (tirx.Cast, lambda cast: narrow.extend(filter(_is_bfloat16, (cast, cast.value))))
    tvm_ffi.structural_walk(body, kinds)

    def legalize(let: tirx.Let) -> tirx.Let:
        alone = tvm.IRModule({"main": tirx.PrimFunc([], tirx.Evaluate(let.value))})
        value = tirx.transform.BF16ComputeLegalize()(alone)["main"].body.value
        return tirx.Let(let.var, value, let.body)

    def round_once(store: tirx.BufferStore) -> tirx.BufferStore:
        if not _is_bfloat16(store.value):
            return store
        rounded = _rounded(store.value, legalize)
        return tirx.BufferStore(store.buffer, tirx.reinterpret("bfloat16", rounded), store.indices)

    callbacks = [(tirx.Let, legalize), (tirx.BufferStore, round_once)]
    return tvm_ffi.structural_map(body, callbacks) if narrow else body


def _rounded(value: Expr, legalize: Callable[[tirx.Let], tirx.Let]) -> Expr:
    """The bits of the nearest bfloat16."""
    if isinstance(value, tirx.Let):
        return tirx.Let(value.var, value.value, _rounded(value.body, legalize))
    exact = tirx.Var("exact", "float32")
    bits = tirx.reinterpret("uint32", exact)
    nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    half = tirx.Select(tirx.isnan(exact), tirx.const(0x7FC0, "uint32"), nearest_even)
    return legalize(tirx.Let(exact, value.astype("float32"), half.astype("uint16")))


def _is_bfloat16(value: Expr) -> bool:
    return str(value.ty.dtype) == "bfloat16"
