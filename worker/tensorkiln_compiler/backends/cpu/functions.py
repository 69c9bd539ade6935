"""exp, log, pow, sin, erf, tanh and their kin in plain arithmetic, which vectorizes unlike libm.

The coefficients are minimax fits of the relative error, apart from those said to be series.
A NaN passes through each clamp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln_compiler.backends.cpu.bindings import Bindings, legalize_bindings
from tensorkiln_compiler.backends.cpu.code import fma
from tensorkiln_compiler.ir.dtypes import SINGLE_AND_HALVES
from tensorkiln_compiler.ir.tir_code import function_name
from tensorkiln_compiler.lowering.remainders import remainder

Expr = Any

# exp(r) for |r| <= ln(2) / 2.
_EXP = (1.0, 1.0, 0.49999994, 0.1666652, 0.041668393, 0.008368757, 0.0013814517)
# log((1 + s) / (1 - s)) = 2s + s³ P(s²), by its series.
_LOG = (2 / 3, 2 / 5, 2 / 7, 2 / 9)
_ROOT_OF_HALF_BITS = 0x3F3504F3
# f(x) = x P(x²) / Q(x²), up to a limit beyond which f rounds to 1.
_ERF = (
    3.92,
    (1.1283792, 0.18892027, 0.051389966, 0.0035461262, 0.00022939952),
    (1.0, 0.50075895, 0.11246666, 0.014356661, 0.0010450117, 2.3132807e-05, -1.1251837e-07),
)
_TANH = (
    9.02,
    (1.0, 0.13382687, 0.0034974574, 2.0635818e-05, 1.3384285e-08),
    (1.0, 0.46716008, 0.02588436, 0.0003288517, 7.790247e-07),
)
# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves the nearest integer in the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# 2^192 / 2π. In float64, a float32 times any 26 of its bits is exact.
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
_TURNS_BITS, _PART_BITS, _EXACT_PARTS = 192, 26, 5
# sin(πr) = r P(r²) for |r| <= 1/2, by its series.
_SINE = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7))
# In float64: log2((1 + s) / (1 - s)) = s P(s²), and 2^r for |r| <= 1/2, by their series.
_LOG2 = tuple(2 / math.log(2) / (2 * n + 1) for n in range(7))
_EXP2 = tuple(math.log(2) ** n / math.factorial(n) for n in range(9))
_WIDE_ROOT_OF_HALF_BITS, _WIDE_ROUNDER = 0x3FE6A09E667F3BCD, 1.5 * 2**52
# atan(t) = t + t³ P(t²) for |t| <= tan(π/8), by its series.
_ARCTANGENT = tuple((-1) ** n / (2 * n + 1) for n in range(1, 10))


def exp(let: Bindings, x: Expr) -> Expr:
    mantissa, rounded = _reduce_exp(let, let(_clamp(x, -104.0, 89.0)))
    # Two factors, as the whole power of two may be no normal number while the result is one.
    exponent = let(tirx.reinterpret("int32", rounded) - _ROUNDER_BITS)
    half = let(exponent >> 1)
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_negative(x: Expr) -> Expr:
    """For softmax, where x <= 0. What would be a denormal number, slow to multiply, is zero."""
    let = Bindings()
    mantissa, rounded = _reduce_exp(let, let(tirx.Max(_number(-88.0), x)))
    exponent = tirx.reinterpret("int32", rounded) - _ROUNDER_BITS
    return let.around(mantissa * _power_of_two(exponent))


def log(let: Bindings, x: Expr) -> Expr:
    x = let(x)
    return _at_the_ends(x, _finite_log(let, x))


def log1p(let: Bindings, x: Expr) -> Expr:
    x = let(x)
    whole = let(x + _number(1))
    # What the sum has lost, times the slope. TVM would simplify (x + 1) - 1 to x.
    lost = x - fma(whole, 1.0, -1.0)
    return _at_the_ends(whole, _finite_log(let, whole) + lost / whole)


def _finite_log(let: Bindings, x: Expr) -> Expr:
    """Of a positive number, as a power of two times a factor between the roots of 1/2 and 2."""
    is_denormal = x < _number(2.0**-126)
    bits = tirx.reinterpret("int32", tirx.Select(is_denormal, x * _number(2.0**24), x))
    moved = let(bits - _ROOT_OF_HALF_BITS)
    exponent = (moved >> _MANTISSA_BITS).astype("float32")
    exponent = let(exponent - tirx.Select(is_denormal, _number(24), _number(0)))
    factor = tirx.reinterpret("float32", (moved & (2**_MANTISSA_BITS - 1)) + _ROOT_OF_HALF_BITS)
    rest = let(factor - _number(1))
    s = let(rest / (factor + _number(1)))
    square = let(s * s)
    # 2s = rest - s rest, whose first term is exact.
    near = fma(s, fma(square, _polynomial(square, _LOG), rest * _number(-1)), rest)
    return fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, near))


def _at_the_ends(x: Expr, logarithm: Expr) -> Expr:
    below = tirx.Select(x < _number(0), _number(math.nan), _number(-math.inf))
    # x itself for infinity and NaN.
    finite = tirx.Select(x > _number(0), logarithm, below)
    return tirx.Select(x < _number(math.inf), finite, x)


def power(let: Bindings, x: Expr, y: Expr) -> Expr:
    """In float64, since the exponent multiplies the logarithm's error."""
    x, y = let(x), let(y)
    logarithm, exponent = let(_wide_log2(let, let(tirx.abs(x)))), let(y.astype("float64"))
    # 1 to any power is 1, as is anything to the power of 0, and -1 to an infinite one.
    is_one = tirx.any(y.equal(_number(0)), x.equal(_number(1)))
    is_one = tirx.any(is_one, tirx.all(x.equal(_number(-1)), tirx.abs(y) >= _number(2.0**24)))
    product = tirx.Select(is_one, _wide(0), exponent * logarithm)
    size = let(_wide_exp2(let, product).astype("float32"))
    near = let(tirx.Min(_wide(2.0**30), tirx.Max(_wide(-(2.0**30)), exponent)))
    is_whole = _nearest(near).equal(near)
    parity = tirx.reinterpret("int64", fma(near, _wide(1), _wide(_WIDE_ROUNDER))).astype("int32")
    sign = tirx.Select(is_whole, parity << 31, 0) & tirx.reinterpret("int32", x)
    signed = tirx.reinterpret("float32", tirx.reinterpret("int32", size) | sign)
    is_complex = tirx.all(x < _number(0), x > _number(-math.inf), tirx.Not(is_whole))
    return tirx.Select(is_complex, _number(math.nan), signed)


def _wide_log2(let: Bindings, x: Expr) -> Expr:
    """Of a float32 that is not negative."""
    root = tirx.const(_WIDE_ROOT_OF_HALF_BITS, "int64")
    moved = let(tirx.reinterpret("int64", x.astype("float64")) - root)
    factor = let(tirx.reinterpret("float64", (moved & tirx.const(2**52 - 1, "int64")) + root))
    s = let((factor - _wide(1)) / (factor + _wide(1)))
    finite = fma(s, _polynomial(let(s * s), _LOG2), (moved >> 52).astype("int32").astype("float64"))
    within = tirx.Select(x > _number(0), finite, _wide(-math.inf))
    return tirx.Select(x < _number(math.inf), within, x.astype("float64"))


def _wide_exp2(let: Bindings, x: Expr) -> Expr:
    """Right for every result that a float32 can hold."""
    x = let(tirx.Min(_wide(200), tirx.Max(_wide(-200), x)))
    rounded = let(fma(x, _wide(1), _wide(_WIDE_ROUNDER)))
    scale = tirx.reinterpret("float64", (tirx.reinterpret("int64", rounded) + 1023) << 52)
    return _polynomial(let(x - (rounded - _wide(_WIDE_ROUNDER))), _EXP2) * scale


def sin(let: Bindings, x: Expr) -> Expr:
    return _sine(let, _turns(let, x))


def cos(let: Bindings, x: Expr) -> Expr:
    return _sine(let, _turns(let, x) + _wide(0.25))


def _turns(let: Bindings, x: Expr) -> Expr:
    """x / 2π in float64, less whole numbers. It takes no branch, however large x is."""
    x, rest, total = let(x.astype("float64")), _TURNS, None
    for number in range(1, _EXACT_PARTS + 1):
        below = _TURNS_BITS - number * _PART_BITS
        part, rest = divmod(rest, 1 << below)
        product = let(x * _wide(math.ldexp(part, below - _TURNS_BITS)))
        is_whole = tirx.abs(product) >= _wide(2.0**50)
        fraction = tirx.Select(is_whole, _wide(0), product - _nearest(product))
        total = fraction if total is None else total + fraction
    return fma(x, _wide(math.ldexp(rest, -_TURNS_BITS)), total)


def _sine(let: Bindings, turns: Expr) -> Expr:
    halves = let(turns * _wide(2))
    rounded = let(fma(halves, _wide(1), _wide(_WIDE_ROUNDER)))
    rest = let(halves - (rounded - _wide(_WIDE_ROUNDER)))
    series = _polynomial(let(rest * rest), _SINE)
    # An odd number of half turns changes the sign.
    bits = tirx.reinterpret("int64", rest * series) ^ (tirx.reinterpret("int64", rounded) << 63)
    return tirx.reinterpret("float64", bits).astype("float32")


def _nearest(x: Expr) -> Expr:
    """The whole number, for a float64 below 2^51. TVM would simplify (x + c) - c to x."""
    return fma(x, _wide(1), _wide(_WIDE_ROUNDER)) - _wide(_WIDE_ROUNDER)


def atan(let: Bindings, x: Expr) -> Expr:
    x = let(x)
    size, one = let(tirx.abs(x)), _number(1)

    def by_range(low: Expr, middle: Expr, high: Expr) -> Expr:
        above = tirx.Select(size > _number(math.sqrt(2) + 1), high, middle)
        return tirx.Select(size > _number(math.sqrt(2) - 1), above, low)

    rest = let(by_range(size, size - one, _number(-1)) / by_range(one, size + one, size))
    square = let(rest * rest)
    near = fma(rest * square, _polynomial(square, _ARCTANGENT), rest)
    return _with_sign(by_range(*map(_number, (0, math.pi / 4, math.pi / 2))) + near, x)


def fmod(let: Bindings, x: Expr, y: Expr) -> Expr:
    return remainder(x, y)


def _with_sign(size: Expr, of: Expr) -> Expr:
    """`size` is not negative."""
    sign = tirx.reinterpret("int32", of) & tirx.const(-(2**31), "int32")
    return tirx.reinterpret("float32", tirx.reinterpret("int32", size) | sign)


def erf(let: Bindings, x: Expr) -> Expr:
    return _saturating(let, x, *_ERF)


def tanh(let: Bindings, x: Expr) -> Expr:
    return _saturating(let, x, *_TANH)


def sigmoid(let: Bindings, x: Expr) -> Expr:
    return _number(1) / (_number(1) + exp(let, x * _number(-1)))


def nearbyint(let: Bindings, x: Expr) -> Expr:
    """TVM leaves a loop with this one scalar. In LLVM its `round` takes ties to even too."""
    return tirx.round(x)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    f"tirx.{function.__name__}": function
    for function in (exp, log, sin, cos, erf, tanh, sigmoid, nearbyint)
} | {"log1pf": log1p, "powf": power, "atanf": atan, "fmodf": fmod}
_BRANCH = "if_then_else"


def calls_functions(node: Any) -> bool:
    return any(function_name(call) in _FUNCTIONS for call in _calls(node))


def expand(let: Bindings, value: Expr) -> Expr:
    """Spells out the calls of these functions, but not in a branch: it may guard a load."""
    if not calls_functions(value):
        return value
    calls = _calls(value)
    guarded = {
        inner for call in calls if function_name(call).endswith(_BRANCH) for inner in _calls(call)
    }
    spelled: dict[int, list[tuple[tvm.ir.Call, Expr]]] = {}

    def replace(call: tvm.ir.Call) -> Expr:
        function = None if call in guarded else _FUNCTIONS.get(function_name(call))
        if function is None or str(call.ty.dtype) not in SINGLE_AND_HALVES:
            return call
        # Inlining repeats a value for each of its uses, and a chain of them doubles at each step.
        alike = spelled.setdefault(tvm_ffi.structural_hash(call), [])
        if (
            found := next((v for c, v in alike if tvm_ffi.structural_equal(c, call)), None)
        ) is None:
            given = [x.astype("float32") for x in call.args if not isinstance(x, tvm.ir.StringImm)]
            alike.append((call, found := let(function(let, *given))))
        return found.astype(str(call.ty.dtype))

    return tvm_ffi.structural_map(value, (tvm.ir.Call, replace))


def expanded(value: Expr) -> Expr:
    let = Bindings()
    return let.around(expand(let, value))


def expand_calls(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`expand` for every value that a scheduled function stores."""

    def whole(value: Expr) -> Expr:
        if isinstance(value, tvm.ir.Call) and function_name(value).endswith(_BRANCH):
            return tirx.if_then_else(value.args[0], *map(whole, value.args[1:]))
        return expanded(value)

    def rewrite(store: tirx.BufferStore) -> tirx.BufferStore:
        return tirx.BufferStore(store.buffer, whole(store.value), store.indices)

    if not calls_functions(func.body):
        return func
    # TVM widens a function's own bfloat16 buffers, and would miss their uses in bound values.
    if any(str(buffer.dtype) == "bfloat16" for buffer in func.body.block.alloc_buffers):
        return func
    body = tvm_ffi.structural_map(func.body, (tirx.BufferStore, rewrite))
    return func.with_body(legalize_bindings(body))


def _calls(node: Any) -> list[tvm.ir.Call]:
    found: list[tvm.ir.Call] = []
    tvm_ffi.structural_walk(node, (tvm.ir.Call, found.append))
    return found


def _reduce_exp(let: Bindings, x: Expr) -> tuple[Expr, Expr]:
    """Splits exp(x) into a factor near 1 and a power of two, whose exponent is in low bits."""
    rounded = let(fma(x, 1 / math.log(2), _ROUNDER))
    exponent = let(rounded - _number(_ROUNDER))
    rest = let(fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x)))
    return _polynomial(rest, _EXP), rounded


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + _EXPONENT_BIAS) << _MANTISSA_BITS)


def _saturating(
    let: Bindings, x: Expr, limit: float, above: Sequence[float], below: Sequence[float]
) -> Expr:
    x = let(x)
    square = let(tirx.Min(_number(limit * limit), x * x))
    # Past the limit the ratio stays as it is, so the product passes 1 and is cut to exactly that.
    ratio = _polynomial(square, above) / _polynomial(square, below)
    return _clamp(x * ratio, -1.0, 1.0)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    number = _wide if str(x.ty.dtype) == "float64" else _number
    value = number(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = fma(value, x, number(coefficient))
    return value


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(_number(high), tirx.Max(_number(low), x))


def _number(value: float) -> Expr:
    return tirx.FloatImm("float32", value)


def _wide(value: float) -> Expr:
    return tirx.FloatImm("float64", value)
