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


def _select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return tirx.Select(condition, then, otherwise)


def _expm1(x: Expr) -> Expr:
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return _select(tirx.abs(x) < 0.1, series, tirx.exp(x) - 1.0)


def _log1p(x: Expr) -> Expr:
    half = x / (2.0 + x)
    series = 2.0 * half * (1.0 + half * half * (1 / 3 + half * half * (1 / 5)))
    return _select(tirx.abs(x) < 0.1, series, tirx.log(1.0 + x))


def _copysign(x: Expr, sign: Expr) -> Expr:
    return _select(tirx.reinterpret("int32", sign) < 0, -tirx.abs(x), tirx.abs(x))


def _signed_pow(x: Expr, y: Expr) -> Expr:
    """WGSL's `pow` is exp2(y * log2(x)), so it knows neither a negative base nor 0 ** 0."""
    whole, odd = tirx.floor(y).equal(y), (tirx.floor(y * 0.5) * 2.0) < y
    size = tirx.call_pure_extern("float32", "pow", _select(whole, tirx.abs(x), x), y)
    signed = _select(tirx.all(x < 0.0, odd), -size, size)
    return _select(y.equal(0.0), tirx.const(1, "float32"), signed)


# What a shading language lacks.
_FORMULAS: dict[str, dict[str, Callable[..., Expr]]] = {
    "metal": {"expm1": _expm1, "log1p": _log1p},
    "webgpu": {
        "expm1": _expm1,
        "log1p": _log1p,
        "copysign": _copysign,
        "pow": _signed_pow,
        "fmod": lambda x, y: x - y * tirx.trunc(x / y),
    },
}


def lower_math(module: tvm.IRModule, kind: str) -> tvm.IRModule:
    """For a module of device functions, before their intrinsics are lowered."""

    def lower(call: tvm.ir.Call) -> Expr:
        name, arguments = getattr(call.op, "name", "").removeprefix("tirx."), list(call.args)
        if name == "call_pure_extern":
            name = arguments.pop(0).value
            name = name if name in _C_FUNCTIONS else name.removesuffix("f")
            known = name in _C_FUNCTIONS
        else:
            known = name in _OCML if kind == "rocm" else name in _FORMULAS.get(kind, ())
        return _call(kind, name, arguments, call.ty) if known else call

    lowered = {
        name: func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, lower)))
        for name, func in module.functions.items()
    }
    return tvm.IRModule(lowered, attrs=module.attrs)


def _call(kind: str, name: str, arguments: list[Expr], result: Any) -> Expr:
    dtype = tvm.DataType(str(result.dtype))
    formula = _FORMULAS.get(kind, {}).get(name)
    if dtype.lanes > 1 and (formula or kind == "rocm"):
        by_lane = [
            _call(
                kind,
                name,
                parts := [tirx.Shuffle([each], [lane]) for each in arguments],
                parts[0].ty,
            )
            for lane in range(dtype.lanes)
        ]
        return tirx.Shuffle(by_lane, list(range(dtype.lanes)))
    if formula:
        return formula(*(each.astype("float32") for each in arguments)).astype(str(dtype))
    symbol = f"__ocml_{name}_f{dtype.bits}" if kind == "rocm" else name
    return tirx.call_pure_extern(str(dtype), symbol, *arguments)
