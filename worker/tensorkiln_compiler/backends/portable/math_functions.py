"""Mathematical functions on GPUs other than NVIDIA's.

Kernels call C's functions by C's names, such as `asinf`, which only a CPU and CUDA know. And for
AMD, TVM leaves `exp` and its kin to LLVM, which approximates them and aborts on float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

Expr = Any
_C_FUNCTIONS = {
    *("tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "erf"),
    *("expm1", "log1p", "pow", "fmod", "copysign"),
}
_OCML = _C_FUNCTIONS | {"exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tanh"}
_OCML.add("sigmoid")  # By way of its exp.


def _fmod(x: Expr, y: Expr) -> Expr:
    return x - y * tirx.trunc(x / y)


def _expm1(x: Expr) -> Expr:
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tirx.Select(tirx.abs(x) < 0.1, series, tirx.exp(x) - 1.0)


def _log1p(x: Expr) -> Expr:
    half = x / (2.0 + x)
    series = 2.0 * half * (1.0 + half * half * (1 / 3 + half * half * (1 / 5)))
    return tirx.Select(tirx.abs(x) < 0.1, series, tirx.log(1.0 + x))


def _copysign(x: Expr, sign: Expr) -> Expr:
    return tirx.Select(tirx.reinterpret("int32", sign) < 0, -tirx.abs(x), tirx.abs(x))


def is_nan_by_bits(x: Expr) -> Expr:
    """A shader's compiler assumes that `x != x` is false."""
    return (tirx.reinterpret("int32", x) & 0x7FFFFFFF) > 0x7F800000


def _signed_pow(x: Expr, y: Expr) -> Expr:
    """WGSL's `pow` is exp2(y * log2(x)), so it knows neither a negative base nor 0 ** 0."""
    whole, odd = tirx.floor(y).equal(y), (tirx.floor(y * 0.5) * 2.0) < y
    size = tirx.call_pure_extern("float32", "pow", tirx.Select(whole, tirx.abs(x), x), y)
    signed = tirx.Select(tirx.all(x < 0.0, odd), -size, size)
    return tirx.Select(y.equal(0.0), tirx.const(1, "float32"), signed)


# What a shading language lacks.
_METAL: dict[str, Callable[..., Expr]] = {"expm1": _expm1, "log1p": _log1p, "isnan": is_nan_by_bits}
_WGSL: dict[str, Callable[..., Expr]] = {"copysign": _copysign, "pow": _signed_pow, "fmod": _fmod}
_FORMULAS = {"metal": _METAL, "webgpu": _METAL | _WGSL}


def lower_math(module: tvm.IRModule, kind: str) -> tvm.IRModule:
    """For a module of device functions, before their intrinsics are lowered."""

    def lower(call: tvm.ir.Call) -> Expr:
        name, arguments = getattr(call.op, "name", "").removeprefix("tirx."), list(call.args)
        if name == "call_pure_extern":
            name = arguments.pop(0).value
            name = name if name in _C_FUNCTIONS else name.removesuffix("f")
            known = name in _C_FUNCTIONS
        elif kind == "rocm":
            # AMD's library has no vector forms, and LLVM's do for the types that get vectorized.
            known = name in _OCML and tvm.DataType(str(call.ty.dtype)).lanes == 1
        else:
            known = name in _FORMULAS.get(kind, ())
        return _call(kind, name, arguments, tvm.DataType(str(call.ty.dtype))) if known else call

    lowered = {
        name: func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, lower)))
        for name, func in module.functions.items()
    }
    return tvm.IRModule(lowered, attrs=module.attrs)


def _call(kind: str, name: str, arguments: list[Expr], dtype: tvm.DataType) -> Expr:
    formula = _FORMULAS.get(kind, {}).get(name)
    if dtype.lanes > 1 and formula:
        raise ValueError(f"{name} has no vector form on {kind}")
    if formula:
        return formula(*(each.astype("float32") for each in arguments)).astype(str(dtype))
    if name == "sigmoid":
        return 1.0 / (1.0 + _call(kind, "exp", [-arguments[0]], dtype))
    symbol = f"__ocml_{name}_f{dtype.bits}" if kind == "rocm" else name
    return tirx.call_pure_extern(str(dtype), symbol, *arguments)
