"""Arithmetic, comparisons and casts, with broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import dims, faults
from tensorkiln_compiler.frontends.graph.builder import compute, conform, current, emit, may_fold
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.spans import span
from tensorkiln_compiler.frontends.graph.value import (
    Invalid,
    Operand,
    Unsupported,
    Value,
    as_value,
    constant,
    exact_entries,
)
from tensorkiln_compiler.ir.dtypes import DTYPES, FLOATS, HALVES


def _truncated(a: Dim, b: Dim) -> Dim | None:
    return a // b if dims.at_most(0, a) and dims.at_most(0, b) else None


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# Each operator on arrays, and on sizes (None where the result is no size).
_BINARY: dict[str, tuple[Callable[..., Any], Callable[[Any, Any], Any] | None]] = {
    "add": (np.add, operator.add),
    "subtract": (np.subtract, operator.sub),
    "multiply": (np.multiply, operator.mul),
    "divide": (_divide, _truncated),
    "floor_divide": (np.floor_divide, operator.floordiv),
    "floor_mod": (np.mod, operator.mod),
    "mod": (np.fmod, lambda a, b: None if _truncated(a, b) is None else a % b),
    "power": (np.power, None),
    "atan2": (np.arctan2, None),
    "minimum": (np.minimum, dims.minimum),
    "maximum": (np.maximum, dims.maximum),
    "equal": (np.equal, dims.equal),
    "not_equal": (np.not_equal, lambda a, b: 1 - dims.equal(a, b)),
    "less": (np.less, dims.less),
    "greater": (np.greater, lambda a, b: dims.less(b, a)),
    "less_equal": (np.less_equal, lambda a, b: 1 - dims.less(b, a)),
    "greater_equal": (np.greater_equal, lambda a, b: 1 - dims.less(a, b)),
    "logical_and": (np.logical_and, operator.mul),
    "logical_or": (np.logical_or, dims.maximum),
    "bitwise_and": (np.bitwise_and, None),
    "bitwise_or": (np.bitwise_or, None),
    "bitwise_xor": (np.bitwise_xor, None),
    "left_shift": (np.left_shift, None),
    "right_shift": (np.right_shift, None),
}
_COMPARISONS = {"equal", "not_equal", "less", "greater", "less_equal", "greater_equal"}
_ON_BOOLEANS = {
    **dict.fromkeys(("bitwise_and", "logical_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "logical_or", "add", "maximum"), "logical_or"),
    "bitwise_xor": "not_equal",
}
_DIVISIONS = ("divide", "floor_divide", "floor_mod", "mod")
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "logical_and": 1, "logical_or": 0}


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(x)


_UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{
        name: getattr(np, name)
        for name in ("abs", "ceil", "floor", "trunc", "round", "sign", "sqrt", "exp", "log",
                     "sin", "cos", "tan", "sinh", "cosh", "tanh", "expm1", "log1p", "isnan",
                     "logical_not", "bitwise_not")
    },
    **{f"a{name}": getattr(np, f"arc{name}")
       for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "erf": _erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}  # fmt: skip
_UNARY_ON_SIZES: dict[str, Callable[[Any], Any]] = {
    "floor": lambda size: size // 1,
    "ceil": lambda size: -(-size // 1),
    "abs": lambda size: dims.maximum(size, -size),
    "relu": lambda size: dims.maximum(size, 0),
    "logical_not": lambda size: 1 - size,
}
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


def broadcast_shape(shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes], strict=True)
    try:
        return tuple(
            reduce(current().unify, [size for size in column if size != 1] or [1])
            for column in columns
        )
    except Invalid as error:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise Invalid(f"shapes {listed} do not broadcast") from error


def fit(value: Value, shape: Sequence[Dim]) -> Value:
    """Makes the value's sizes those of a shape that it broadcasts to, but for its ones."""
    wanted = shape[len(shape) - value.rank :]
    return conform(
        value, [1 if own == 1 else size for own, size in zip(value.shape, wanted, strict=True)]
    )


def _operands(*operands: Operand) -> tuple[list[Value], tuple[Dim, ...]]:
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), "int64")
    values = [as_value(operand, dtype) for operand in operands]
    if any(value.dtype != dtype for value in values):
        raise Invalid(f"operands {values} must have one type")
    return values, broadcast_shape([value.shape for value in values])


def _numbers(value: Value) -> np.ndarray:
    array = value.array()
    return array.astype(np.float32) if value.dtype in HALVES else array


def _on_sizes(
    function: Callable[..., Any] | None, values: Sequence[Value], dtype: str
) -> Value | None:
    entries = [exact_entries(value) for value in values]
    if function is None or any(entry is None for entry in entries):
        return None
    result = np.asarray(np.frompyfunc(function, len(values), 1)(*entries), object)
    return None if any(entry is None for entry in result.flat) else constant(result, dtype)


def _is_rounded(value: Value) -> bool:
    """Whether the model holds only a rounding of an exact size, as of `n / 3`. Its floor is the
    same, but further arithmetic would let the two fall on different sides of a whole number."""
    if value.data is None or value.is_constant:
        return False
    return any(dims.denominator(entry).bit_count() > 1 for entry in value.data.flat)


def binary(name: str, left: Operand, right: Operand) -> Value:
    """A Relax operator by name. A plain number takes the other operand's type."""
    (a, b), shape = _operands(left, right)
    if a.dtype == "bool":
        name = _ON_BOOLEANS.get(name, name)
        if name in _COMPARISONS:
            a, b = a.to("int8"), b.to("int8")
    dtype = "bool" if name in _COMPARISONS else a.dtype
    divides_integers = name in _DIVISIONS and not a.is_float
    if divides_integers:
        _check_divisor(b, dims.product(shape))
    on_arrays, on_sizes = _BINARY[name]
    if may_fold(shape, a, b):
        if a.is_constant and b.is_constant:
            with np.errstate(all="ignore"):
                return constant(on_arrays(_numbers(a), _numbers(b)), dtype)
        on_sizes = dims.exact_quotient if name == "divide" and a.is_float else on_sizes
        if (
            not _is_rounded(a)
            and not _is_rounded(b)
            and (folded := _on_sizes(on_sizes, [a, b], dtype))
        ):
            return folded
    if name in _NEUTRAL:
        if a.shape == shape and b.scalar == _NEUTRAL[name]:
            return a
        if b.shape == shape and a.scalar == _NEUTRAL[name] and name not in ("subtract", "divide"):
            return b
    a, b = fit(a, shape), fit(b, shape)
    if divides_integers and _may_trap(b):
        return _divide_without_trap(name, a, b)
    if name in _SPECIAL and (special := _SPECIAL[name](a, b)):
        return special
    if name in _COMPARISONS and a.dtype == "bfloat16":
        a, b = a.widened(), b.widened()
    result = emit(getattr(relax.op, name), _tidy(a, b), _tidy(b, a))
    result.origin = (name, a, b)
    return result


def _check_divisor(divisor: Value, count: Dim) -> None:
    """`count` is the number of quotients: with none, nothing is divided."""
    problem = "divides an integer by zero"
    if divisor.is_constant:
        current().require(dims.minimum(count, int(not divisor.array().all())), 0, problem)
    elif divisor.data is not None:
        for size in divisor.data.flat:
            current().require(dims.minimum(count, 1), dims.maximum(size, -size), problem)
    elif not dims.at_most(1, span(divisor).low):
        faults.check(divisor, lambda entry, n: tirx.all(entry == 0, n > 0), problem, count)


def _may_trap(divisor: Value) -> bool:
    if divisor.is_constant:
        return bool(np.isin(divisor.array(), (0, -1)).any())
    return not dims.at_most(1 if divisor.data is None else 0, span(divisor).low)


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


def pointwise(name: str, formula: Callable[..., tirx.Expr], *values: Value) -> Value:
    """Applies a formula on TVM's scalar expressions to each element."""
    shape = broadcast_shape([value.shape for value in values])

    def read(index: list[tirx.Expr], value: Value, tensor: Any) -> tirx.Expr:
        own = zip(value.shape, index[len(index) - value.rank :], strict=True)
        return tensor(*[0 if size == 1 else i for size, i in own])

    def element(index: list[tirx.Expr], *tensors: Any) -> tirx.Expr:
        return formula(*[read(index, *pair) for pair in zip(values, tensors, strict=True)])

    return compute(name, shape, element, *[fit(value, shape) for value in values])


def c_function(name: str, *values: Value) -> Value:
    wide = [value.widened() for value in values]
    symbol = name + ("f" if wide[0].dtype == "float32" else "")
    result = pointwise(name, lambda *xs: tirx.call_pure_extern(wide[0].dtype, symbol, *xs), *wide)
    return result.to(values[0].dtype)


def _power(a: Value, b: Value) -> Value:
    exponent = b.scalar if b.rank <= a.rank else None
    if exponent in (1, 2, 3, 4):
        return reduce(operator.mul, [a] * int(exponent))
    if not a.is_float:
        return _integer_power(a, b)
    if exponent in (0.5, -0.5):
        return unary("sqrt" if exponent > 0 else "rsqrt", a)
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
            return constant(_UNARY[name](_numbers(x)), dtype)
    if folded := _on_sizes(_UNARY_ON_SIZES.get(name), [x], dtype):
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
        return constant(x.data, dtype)
    if dtype not in DTYPES:
        raise Unsupported(f"computes in {dtype}, which is supported only for weights")
    if dtype == "bool":
        return x.differs(0)
    if x.data is not None and dtype in ("int32", "int64", "float32", "float64"):
        whole = dtype not in FLOATS and x.is_float
        if folded := _on_sizes(lambda size: _truncated(size, 1) if whole else size, [x], dtype):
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
    (a, b), _ = _operands(as_value(yes, dtype), no)
    condition = condition.to("bool")
    shape = broadcast_shape([condition.shape, a.shape, b.shape])
    if may_fold(shape, condition, a, b):
        if all(value.is_constant for value in (condition, a, b)):
            return constant(np.where(condition.array(), a.array(), b.array()))
        if folded := _on_sizes(lambda c, x, y: c * x + (1 - c) * y, [condition, a, b], dtype):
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
    return maximum(x, 0) + unary("log1p", unary("exp", -unary("abs", x)))


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float, input_scale: float = 1) -> Value:
    return where(x > 0, x, unary("expm1", x * input_scale) * alpha)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)
