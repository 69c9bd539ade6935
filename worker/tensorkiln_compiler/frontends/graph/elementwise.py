"""Arithmetic, comparisons and casts, with broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.broadcasting import (
    broadcast_shape,
    c_function,
    common_operands,
    fit,
    pointwise,
)
from tensorkiln_compiler.frontends.graph.calls import emit
from tensorkiln_compiler.frontends.graph.divisors import check_divisor, may_trap
from tensorkiln_compiler.frontends.graph.folding import (
    BINARY,
    UNARY,
    UNARY_ON_SIZES,
    fold_sizes,
    is_rounded,
    numbers_of,
    truncated,
)
from tensorkiln_compiler.frontends.graph.value import (
    Operand,
    Unsupported,
    Value,
    as_value,
    constant,
    derived,
    may_fold,
)
from tensorkiln_compiler.ir.dtypes import DTYPES, FLOAT8, FLOATS, HALVES

_COMPARISONS = {"equal", "not_equal", "less", "greater", "less_equal", "greater_equal"}
_ON_BOOLEANS = {
    **dict.fromkeys(("bitwise_and", "logical_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "logical_or", "add", "maximum"), "logical_or"),
    "bitwise_xor": "not_equal",
}
_DIVISIONS = ("divide", "floor_divide", "floor_mod", "mod")
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "logical_and": 1, "logical_or": 0}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
# TVM builds these from formulas that lose precision or overflow, or not at all in half precision.
# The C library and CUDA both have them under the same names.
_FROM_C = {
    "tan",
    "sinh",
    "cosh",
    "asin",
    "acos",
    "atan",
    "asinh",
    "acosh",
    "atanh",
    "expm1",
    "log1p",
}


def binary(name: str, left: Operand, right: Operand) -> Value:
    """A Relax operator by name. A plain number takes the other operand's type."""
    (a, b), shape = common_operands(left, right)
    if a.dtype == "bool":
        name = _ON_BOOLEANS.get(name, name)
        if name in _COMPARISONS:
            a, b = a.to("int8"), b.to("int8")
    dtype = "bool" if name in _COMPARISONS else a.dtype
    divides_integers = name in _DIVISIONS and not a.is_float
    if divides_integers:
        check_divisor(b, dims.product(shape))
    on_arrays, on_sizes = BINARY[name]
    if may_fold(shape, a, b):
        if a.is_constant and b.is_constant:
            with np.errstate(all="ignore"):
                return constant(on_arrays(numbers_of(a), numbers_of(b)), dtype)
        on_sizes = dims.exact_quotient if name == "divide" and a.is_float else on_sizes
        if (
            not is_rounded(a)
            and not is_rounded(b)
            and (folded := fold_sizes(on_sizes, [a, b], dtype))
        ):
            return folded
    if name in _NEUTRAL:
        if a.shape == shape and b.scalar == _NEUTRAL[name]:
            return a
        if b.shape == shape and a.scalar == _NEUTRAL[name] and name not in ("subtract", "divide"):
            return b
    a, b = fit(a, shape), fit(b, shape)
    if divides_integers and may_trap(b):
        return _divide_without_trap(name, a, b)
    if name in _SPECIAL and (special := _SPECIAL[name](a, b)):
        return special
    if name in _COMPARISONS and a.dtype == "bfloat16":
        a, b = a.widened(), b.widened()
    result = emit(getattr(relax.op, name), _tidy(a, b), _tidy(b, a))
    result.origin = (name, a, b)
    return result


def _divide_without_trap(name: str, a: Value, b: Value) -> Value:
    """x86 ends the process at a division by 0, and of the lowest integer by -1."""
    is_signed = a.dtype.startswith("int")
    safe = where(b.equals(0) | b.equals(-1) if is_signed else b.equals(0), 1, b)
    result = emit(getattr(relax.op, name), _tidy(a, safe), _tidy(safe, a))
    return where(b.equals(-1), -a, result) if is_signed and "divide" in name else result


def _tidy(value: Value, other: Value) -> Value:
    """A constant of one element as a scalar, which TVM puts in the kernel's code."""
    if value.scalar is not None and 0 < value.rank <= other.rank and other.scalar is None:
        value = constant(value.array().reshape(()))
    if value.rank == 0 and value.scalar is not None:
        number = value.scalar
        # TVM's literals cannot be NaN in every back end, nor unsigned beyond the signed range.
        if other.rank and (number != number or (value.dtype == "uint64" and number >= 2**63)):
            return constant(value.array().reshape(1))
    return value


def _power(a: Value, b: Value) -> Value:
    exponent = b.scalar if b.rank <= a.rank else None
    if exponent in (1, 2, 3, 4):
        return reduce(operator.mul, [a] * int(exponent))
    if not a.is_float:
        return _integer_power(a, b)
    if exponent in (0.5, -0.5):
        return unary("sqrt" if exponent > 0 else "rsqrt", a)
    if exponent == 0.75:  # That of nearly every local response norm.
        root = unary("sqrt", where(a.equals(-math.inf), math.inf, a.widened()))
        return (root * unary("sqrt", root)).to(a.dtype)
    if exponent in (-1, -2):
        return 1 / _power(a, -b)
    return c_function("pow", a, b)


def _integer_power(a: Value, b: Value) -> Value:
    result = where(b < 0, where(unary("abs", a).equals(1), 1, 0, a.dtype), 1)
    # Only 0, 1 and -1 survive an exponent of 64, and then only its parity matters.
    b = where((b > 63) | (b < 0), (b & 1) + 62, b)
    for bit in range(6):
        result = where((b & (1 << bit)).differs(0), result * a, result)
        a = a * a
    return result


def _floor_mod(a: Value, b: Value) -> Value | None:
    if not a.is_float:
        return None
    rest = c_function("fmod", a, b)
    moved = where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return c_function("copysign", moved, b)


def _shift(name: str) -> Callable[[Value, Value], Value]:
    def shift(a: Value, b: Value) -> Value:
        bits = np.dtype(a.dtype).itemsize * 8
        shifted = emit(getattr(relax.op, name), a, clip(b, 0, bits - 1))
        signed = name == "right_shift" and a.dtype.startswith("int")
        return where((b >= 0) & (b < bits), shifted, -(a < 0).to(a.dtype) if signed else 0)

    return shift


def _unordered(a: Value, b: Value) -> Value:
    return (
        emit(relax.op.not_equal, a.widened(), b.widened()) | unary("isnan", a) | unary("isnan", b)
    )


_SPECIAL: dict[str, Callable[[Value, Value], Value | None]] = {
    "power": _power,
    "atan2": lambda a, b: c_function("atan2", a, b),
    "mod": lambda a, b: c_function("fmod", a, b) if a.is_float else None,
    "floor_mod": _floor_mod,
    "floor_divide": lambda a, b: unary("floor", a / b) if a.is_float else None,
    # TVM's "not equal" is false for a NaN on the CPU.
    "not_equal": lambda a, b: _unordered(a, b) if a.is_float else None,
    "left_shift": _shift("left_shift"),
    "right_shift": _shift("right_shift"),
}


def unary(name: str, x: Value) -> Value:
    if name in _ROUNDINGS and not x.is_float:
        return x
    if name == "isnan" and not x.is_float:
        return x.differs(x)
    dtype = "bool" if name == "isnan" else x.dtype
    if x.is_constant:
        with np.errstate(all="ignore"):
            return constant(UNARY[name](numbers_of(x)), dtype)
    if folded := fold_sizes(UNARY_ON_SIZES.get(name), [x], dtype):
        return folded
    if name in _FROM_C or (name == "erf" and x.dtype == "float64"):
        return c_function(name, x)
    if name == "abs" and not x.is_float:
        return maximum(x, -x) if x.dtype.startswith("int") else x
    if x.dtype in HALVES and name in (*_ROUNDINGS, "isnan", "rsqrt", "sin", "cos", "log"):
        return unary(name, x.widened()).to(dtype)
    if name == "round":
        return pointwise("round", tirx.nearbyint, x)
    result = emit(getattr(relax.op, name, None) or getattr(relax.op.nn, name), x)
    result.origin = (name, x)
    return result


def cast(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return derived(constant(x.data, dtype), "cast", x)
    if dtype not in DTYPES or x.dtype == FLOAT8:
        odd = dtype if x.dtype in DTYPES else x.dtype
        raise Unsupported(f"computes in {odd}, which is supported only for weights")
    if dtype == "bool":
        return x.differs(0)
    if x.data is not None and dtype in ("int32", "int64", "float32", "float64"):
        whole = dtype not in FLOATS and x.is_float
        if folded := fold_sizes(lambda size: truncated(size, 1) if whole else size, [x], dtype):
            return folded
    if x.origin[:1] == ("cast",) and x.origin[1].dtype == dtype and _holds(x.dtype, dtype):
        return x.origin[1]
    source = x
    if {x.dtype, dtype} & set(HALVES) and "float32" not in (x.dtype, dtype):
        source = x.to("float32")  # CUDA lacks most direct conversions of the half types.
    result = emit(relax.op.astype, source, dtype)
    result.origin = ("cast", x)
    if x.entries and dtype in ("int32", "int64"):
        result.entries = x.entries
    return result


def bit_cast(x: Value, dtype: str) -> Value:
    if np.dtype(x.dtype).itemsize != np.dtype(dtype).itemsize:
        raise Unsupported(f"reads {x.dtype} as {dtype}, which has another width")
    if x.is_constant:
        return constant(x.array().view(dtype))
    if "bool" in (x.dtype, dtype):
        return x.to(dtype)
    return pointwise("bit_cast", lambda element: tirx.reinterpret(dtype, element), x)


def _holds(wide: str, narrow: str) -> bool:
    return (
        wide in ("float32", "float64")
        if narrow in HALVES
        else bool(np.can_cast(narrow, wide)) and "int64" not in narrow
    )


def where(condition: Value, yes: Operand, no: Operand, dtype: str = "int64") -> Value:
    """`dtype` is for when both choices are plain numbers."""
    dtype = next((x.dtype for x in (yes, no) if isinstance(x, Value)), dtype)
    (a, b), _ = common_operands(as_value(yes, dtype), no)
    condition = condition.to("bool")
    shape = broadcast_shape([condition.shape, a.shape, b.shape], stretch=True)
    if may_fold(shape, condition, a, b):
        if all(value.is_constant for value in (condition, a, b)):
            return constant(np.where(condition.array(), a.array(), b.array()))
        if folded := fold_sizes(lambda c, x, y: c * x + (1 - c) * y, [condition, a, b], dtype):
            return folded
    if condition.is_constant:
        for chosen, always in ((a, condition.array().all()), (b, not condition.array().any())):
            if always and chosen.shape == shape:
                return chosen
    result = emit(relax.op.where, *[fit(value, shape) for value in (condition, a, b)])
    result.origin = ("where", condition, a, b)
    return result


def minimum(a: Operand, b: Operand) -> Value:
    return binary("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return binary("maximum", a, b)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def is_infinite(x: Value) -> Value:
    return unary("abs", x.widened()).equals(np.inf) if x.is_float else x.differs(x)


def softplus(x: Value) -> Value:
    result = maximum(x, 0) + unary("log1p", unary("exp", -unary("abs", x)))
    result.origin = ("softplus", x)
    return result


def mish(x: Value) -> Value:
    """x tanh(softplus(x)), with one exponential. From 20 on, the ratio rounds to 1."""
    wide = x.widened()
    power = unary("exp", minimum(wide, 20))
    grown = power * (power + 2)
    return (wide * (grown / (grown + 2))).to(x.dtype)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float, input_scale: float = 1) -> Value:
    return where(x > 0, x, unary("expm1", x * input_scale) * alpha)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)
