"""C's mathematical functions in float32.

Vulkan allows its own sine an error of 1 in 2,048, and its arc tangent of 1 in 4,096.
Its hyperbolic functions overflow, and it lacks the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorkiln_compiler.backends.portable.spirv.scalars import Scalar

# They sum to a quarter turn. The first two have few bits, so their products are exact.
_QUARTER_TURN = (1.5703125, 4.837512969970703125e-4, 7.54978995489188216e-8)
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]
_ERF_NEAR_ZERO = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)
]
# Formula 7.1.26 of Abramowitz and Stegun's handbook.
_ERF_TAIL = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
_SIGN, _INFINITY = 1 << 31, 0x7F800000


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.call("fma", x, coefficient)
    return result


def is_nan(x: Scalar) -> Scalar:
    return x.differs(x) if x.kind == "double" else (x.bits_as("uint") & ~_SIGN) > _INFINITY


def divide(x: Scalar, y: Scalar) -> Scalar:
    """A driver's quotient may be off in its last places, so that 6 / 3 rounds down to 1."""
    rough = x / y
    refined = rough + (-rough).call("fma", y, x) / y
    return ((refined.call("fabs") < math.inf) & rough.differs(0)).choose(refined, rough)


def half_bits(x: Scalar) -> Scalar:
    """Of the nearest float16. Vulkan's own conversion may round either way."""
    bits = x.bits_as("uint")
    size = bits & ~_SIGN
    normal = (size + ((15 - 127 << 23) + 0xFFF) + (size >> 13 & 1)) >> 13
    # Adding a half leaves a small number's bits, rounded, at the end of the fraction.
    small = (size.bits_as("float") + 0.5).bits_as("uint") - 0x3F000000
    beyond = (size > _INFINITY).choose(size.like(0x7E00), 0x7C00)
    finite = (size < 0x38800000).choose(small, normal)
    return (size < 0x47800000).choose(finite, beyond) | (bits >> 16 & 0x8000)


def _copysign(x: Scalar, sign: Scalar) -> Scalar:
    """Not by masks: lavapipe 22 turns those into a wrong instruction."""
    return (sign.bits_as("int") < 0).choose(-x.call("fabs"), x.call("fabs"))


def _log(x: Scalar) -> Scalar:
    """Vulkan's own is right only to within 2 ** -21 of a result near zero."""
    return ((x - 1).call("fabs") < 0.2).choose(_log_near_one(x - 1), x.call("log"))


def _log_near_one(step: Scalar) -> Scalar:
    half = step / (step + 2)
    return half * _polynomial(half * half, [2 / (2 * n + 1) for n in range(4)])


def _log1p(x: Scalar) -> Scalar:
    return (x.call("fabs") < 0.2).choose(_log_near_one(x), (x + 1).call("log"))


def _expm1(x: Scalar) -> Scalar:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
    return (x.call("fabs") < 0.35).choose(series, x.call("exp") - 1)


def _tanh(x: Scalar) -> Scalar:
    size = x.call("fabs")
    grown = _expm1((size > 10).choose(10, size) * 2)
    return _copysign(grown / (grown + 2), x)


def _sinh(x: Scalar) -> Scalar:
    size = x.call("fabs")
    return _copysign((_expm1(size) - _expm1(-size)) * 0.5, x)


def _erf(x: Scalar) -> Scalar:
    size, square = x.call("fabs"), x * x
    tail = _polynomial(1 / (size * 0.3275911 + 1), _ERF_TAIL) * (-square).call("exp")
    return (size < 0.6).choose(x * _polynomial(square, _ERF_NEAR_ZERO), _copysign(1 - tail, x))


def _sine(x: Scalar, quarters_ahead: int) -> Scalar:
    turns = (x * (2 / math.pi)).call("nearbyint")
    for part in _QUARTER_TURN:
        x = turns.call("fma", -part, x)
    quarter = turns.to("int") + quarters_ahead
    sine, cosine = x * _polynomial(x * x, _SINE), _polynomial(x * x, _COSINE)
    value = (quarter & 1).to("bool").choose(cosine, sine)
    return (quarter & 2).to("bool").choose(-value, value)


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    across, up = x.call("fabs"), y.call("fabs")
    is_steep = up > across
    slope = is_steep.choose(across, up) / is_steep.choose(up, across)
    slope = up.equals(across).choose(up.to("bool").to("float"), slope)
    for _ in range(2):  # Each halves the angle.
        slope = slope / (slope.call("fma", slope, 1).call("sqrt") + 1)
    angle = slope * _polynomial(slope * slope, [4 * (-1) ** n / (2 * n + 1) for n in range(6)])
    angle = is_steep.choose(math.pi / 2 - angle, angle)
    return _copysign((x.bits_as("int") < 0).choose(math.pi - angle, angle), y)


def _other_side(x: Scalar) -> Scalar:
    return ((1 - x) * (x + 1)).call("sqrt")


def _asinh(x: Scalar) -> Scalar:
    size, square = x.call("fabs"), x * x
    usual = _log1p(size + square / ((square + 1).call("sqrt") + 1))
    return _copysign((size > 1e8).choose(size.call("log") + math.log(2), usual), x)


def _acosh(x: Scalar) -> Scalar:
    usual = _log1p(x - 1 + ((x - 1) * (x + 1)).call("sqrt"))
    return (x < 1).choose(math.nan, (x > 1e8).choose(x.call("log") + math.log(2), usual))


def _pow(x: Scalar, y: Scalar) -> Scalar:
    size = (y * _log(x.call("fabs"))).call("exp")
    is_whole = y.call("floor").equals(y)
    is_odd = is_whole & (y * 0.5).call("floor").differs(y * 0.5)
    # Callers compare and round the powers of whole numbers.
    is_exact = is_whole & (y >= 0) & x.call("floor").equals(x) & (size < 2.0**18)
    size = is_exact.choose(size.call("nearbyint"), size)
    is_undefined = (x < 0) & (x > -math.inf) & ~is_whole
    signed = is_undefined.choose(math.nan, is_odd.choose(_copysign(size, x), size))
    is_one = y.equals(0) | x.equals(1) | x.equals(-1) & y.call("fabs").equals(math.inf)
    return is_one.choose(1, signed)


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Of 12 bits each, so that the products of two numbers' are exact."""
    high = (x.bits_as("uint") & ~0xFFF).bits_as("float")
    return high, x - high


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    """Exact for quotients up to about 2 ** 60. Not every device has a real fused multiply-add."""
    rest, step = x.call("fabs"), y.call("fabs")
    c, d = _halves(step)
    for _ in range(3):
        count = (rest / step).call("nearbyint")
        (a, b), product = _halves(count), count * step
        rest = rest - product - (a * c - product + a * d + b * c + b * d)
    rest = (rest < 0).choose(rest + step, rest)
    return (x.call("fabs") < step).choose(x, _copysign(rest, x))


# Vulkan has these for doubles too.
EXACT = ("nearbyint", "trunc", "fabs", "floor", "ceil", "sqrt", "fma")
IN_FLOAT32: dict[str, Callable[..., Scalar]] = {
    "exp": lambda x: x.call("exp"),
    "exp2": lambda x: x.call("exp2"),
    "exp10": lambda x: (x * math.log(10)).call("exp"),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: x.call("log2"),
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "log1p": _log1p,
    "pow": _pow,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: _sine(x, 0) / _sine(x, 1),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, x.like(1)),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": lambda x: (x.call("exp") + (-x).call("exp")) * 0.5,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "erf": _erf,
    "fmod": _fmod,
    "copysign": _copysign,
    "hypot": lambda x, y: x.call("fma", x, y * y).call("sqrt"),
}
