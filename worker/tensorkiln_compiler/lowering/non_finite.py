"""Gives NaN and the infinities their meaning in the kernels that TVM generates.

Left to itself, TVM drops a NaN in `Min` and `Max`, simplifies `x == x` to true and `not a < b` to
`b <= a`, starts a maximum at the lowest finite number, and rounds some NaNs to a bfloat16 zero.
All this is mended in lowering, so it is no part of a kernel's key.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.lowering.dialect import Dialect
from tensorkiln_compiler.lowering.opaque import Expr, Opaque, map_bodies, rewrite

_UNKNOWN = Opaque("unknown")
_QUIET = Opaque("quiet_nan")
_SCALAR = Opaque("scalar", vectorized=False)
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_EXTREMES = (tirx.Min, tirx.Max)


def protect_non_finite(module: tvm.IRModule, dialect: Dialect) -> tvm.IRModule:
    """The step before TVM's pipeline."""
    in_shader = not dialect.selects_vectors

    def comparison(node: Any) -> Expr:
        return _UNKNOWN(type(node)(_UNKNOWN(node.a), node.b)) if _is_float(node.a) else node

    def extreme(node: Any) -> Expr:
        return _SCALAR(node) if in_shader and _is_float(node) else node

    if dialect.has_threads:  # This pass knows a reduction by its original form.
        module = s_tir.transform.LowerCrossThreadReduction()(module)
    module = map_bodies(module, lambda func: _with_mended_stores(func, in_shader))
    return rewrite(module, (_COMPARISONS, comparison), (_EXTREMES, extreme))


def lower_non_finite(module: tvm.IRModule, dialect: Dialect) -> tvm.IRModule:
    """The last step before code generation, as TVM's own lowering of `erf` makes a `Min`."""

    def call(node: tvm.ir.Call) -> Expr:
        if _QUIET.made(node):
            return dialect.quiet(node.args[0])
        return node.args[0] if _UNKNOWN.made(node) or _SCALAR.made(node) else node

    def extreme(node: Any) -> Expr:
        return dialect.extreme(node) if _is_float(node) else node

    lowered = rewrite(module, (tvm.ir.Call, call), (_EXTREMES, extreme))
    # An expression that occurs twice now binds its names twice.
    return tirx.transform.ConvertSSA()(lowered)


def _with_mended_stores(func: tirx.PrimFunc, in_shader: bool) -> tirx.Stmt:
    stores: list[tirx.BufferStore] = []
    tvm_ffi.structural_walk(func.body, (tirx.BufferStore, stores.append))
    reductions = {store.buffer: store.value for store in stores if _accumulates(store)}
    parameters = set(func.params)

    def mend(store: tirx.BufferStore) -> tirx.BufferStore:
        value = store.value
        if store.buffer in reductions:
            value = _start(value, reductions[store.buffer])
        # TVM keeps a function's own bfloat16 buffers in float32, so only its results are rounded.
        if store.buffer in parameters and _is_rounded_to_bfloat16(value):
            value = _QUIET(value.astype("float32"))
            value = (_SCALAR(value) if in_shader else value).astype("bfloat16")
        same = value.same_as(store.value)
        return store if same else tirx.BufferStore(store.buffer, value, store.indices)

    def reducer(node: tirx.CommReducer) -> tirx.CommReducer:
        starts = list(map(_start, node.identity_element, node.result))
        return tirx.CommReducer(node.lhs, node.rhs, node.result, starts)

    return tvm_ffi.structural_map(
        func.body, [(tirx.BufferStore, mend), (tirx.CommReducer, reducer)]
    )


def _accumulates(store: tirx.BufferStore) -> bool:
    return isinstance(store.value, _EXTREMES) and any(
        isinstance(side, tvm.ir.TensorLoad) and side.source.same_as(store.buffer)
        for side in (store.value.a, store.value.b)
    )


def _start(value: Expr, step: Expr) -> Expr:
    """An infinity, if the value is the finite number that TVM starts this reduction with."""
    if not isinstance(value, tirx.FloatImm) or not isinstance(step, _EXTREMES):
        return value
    dtype, sign = str(value.ty.dtype), 1 if isinstance(step, tirx.Min) else -1
    is_last = value.value == sign * tirx.max_value(dtype).value
    return tirx.FloatImm(dtype, sign * math.inf) if is_last else value


def _is_rounded_to_bfloat16(value: Expr) -> bool:
    if isinstance(value, tvm.ir.Call) and getattr(value.op, "name", "") == "tirx.reinterpret":
        return False
    return str(value.ty.dtype) == "bfloat16" and not isinstance(value, tvm.ir.TensorLoad)


def _is_float(value: Expr) -> bool:
    return is_float(value.ty.dtype)
