"""Gives NaN and the infinities their meaning in the kernels that TVM generates.

Left to itself, TVM drops a NaN in `Min` and `Max`, simplifies `x == x` to true and `not a < b` to
`b <= a`, starts a maximum at the lowest finite number, and rounds some NaNs to a bfloat16 zero.
All this is mended in lowering, so it is no part of a kernel's key.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tensorkiln_compiler.backends.portable.math_functions import is_nan_by_bits
from tensorkiln_compiler.lowering.opaque import Expr, Opaque, map_bodies, rewrite

_UNKNOWN = Opaque("unknown")
_QUIET = Opaque("quiet_nan")
# TVM cannot write a choice between vectors in every shading language.
_SHADERS = ("opencl", "metal", "webgpu", "vulkan")
_SCALAR = Opaque("scalar", vectorized=False)
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_EXTREMES = (tirx.Min, tirx.Max)


def protect_non_finite(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The step before TVM's pipeline."""
    in_shader = target.kind.name in _SHADERS

    def comparison(node: Any) -> Expr:
        return _UNKNOWN(type(node)(_UNKNOWN(node.a), node.b)) if _is_float(node.a) else node

    def extreme(node: Any) -> Expr:
        return _SCALAR(node) if in_shader and _is_float(node) else node

    if target.kind.name != "llvm":  # This pass knows a reduction by its original form.
        module = s_tir.transform.LowerCrossThreadReduction()(module)
    module = map_bodies(module, lambda func: _with_mended_stores(func, in_shader))
    return rewrite(module, (_COMPARISONS, comparison), (_EXTREMES, extreme))


def lower_non_finite(module: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The last step before code generation, as TVM's own lowering of `erf` makes a `Min`."""

    def call(node: tvm.ir.Call) -> Expr:
        if _QUIET.made(node):
            return _quiet(node.args[0], target)
        return node.args[0] if _UNKNOWN.made(node) or _SCALAR.made(node) else node

    def extreme(node: Any) -> Expr:
        return _extreme(node, target) if _is_float(node) else node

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


def _extreme(node: Any, target: tvm.target.Target) -> Expr:
    kind, dtype, is_max = type(node), str(node.ty.dtype), isinstance(node, tirx.Max)
    if target.kind.name == "cuda":
        return tirx.call_pure_extern(dtype, "max_nan" if is_max else "min_nan", node.a, node.b)
    is_llvm = target.kind.name in ("llvm", "rocm")
    on_arm = str(target.attrs.get("mtriple", "")).startswith(("aarch64", "arm64"))
    if on_arm and not dtype.startswith("float16"):
        name = "llvm.maximum" if is_max else "llvm.minimum"
        return tirx.call_llvm_pure_intrin(dtype, name, node.a, node.b)
    a, b = (node.b, node.a) if _is_number(node.b) else (node.a, node.b)
    # For LLVM these are x86's own instructions, which give their second operand if either is NaN.
    if is_llvm and _is_number(a):
        return kind(a, b)
    if is_llvm:
        return _bound(lambda x: tirx.Select(_is_nan(x, target), x, kind(x, b)), a)

    def choose(x: Expr, y: Expr) -> Expr:
        result = tirx.Select(_is_nan(y, target), y, kind(x, y))
        return result if _is_number(x) else tirx.Select(_is_nan(x, target), x, result)

    return _bound(lambda x: _bound(lambda y: choose(x, y), b), a)


def _quiet(value: Expr, target: tvm.target.Target) -> Expr:
    """With the one NaN that rounding to bfloat16 cannot carry into the sign."""
    dtype = tvm.DataType(str(value.ty.dtype))
    if target.kind.name == "cuda":
        return tirx.call_pure_extern(str(dtype), "quiet_nan", value)
    nan = tirx.FloatImm("float32", math.nan)
    nan = tirx.Broadcast(nan, dtype.lanes) if dtype.lanes > 1 else nan
    return _bound(lambda x: tirx.Select(_is_nan(x, target), nan, x), value)


def _is_nan(value: Expr, target: tvm.target.Target) -> Expr:
    if target.kind.name in ("metal", "webgpu"):
        return is_nan_by_bits(value.astype("float32"))
    return tirx.Not(tirx.EQ(value, value))


def _bound(use: Callable[[Expr], Expr], value: Expr) -> Expr:
    if isinstance(value, tirx.Var | tirx.FloatImm):
        return use(value)
    name = tirx.Var("operand", value.ty)
    return tirx.Let(name, value, use(name))


def _is_float(value: Expr) -> bool:
    return "float" in str(value.ty.dtype)


def _is_number(value: Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and not math.isnan(value.value)
