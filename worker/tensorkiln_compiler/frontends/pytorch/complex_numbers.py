"""ATen's operators on complex tensors, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln_compiler.frontends.graph import dims, signal
from tensorkiln_compiler.frontends.graph.broadcasting import c_function
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import binary, unary
from tensorkiln_compiler.frontends.graph.movement import expand
from tensorkiln_compiler.frontends.graph.reductions import matmul
from tensorkiln_compiler.frontends.graph.signal import Complex
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.frontends.pytorch.table import convert_all


def _polar(length: Value, angle: Value) -> Complex:
    return Complex(length * unary("cos", angle), length * unary("sin", angle))


def _divide(a: Complex, b: Complex) -> Complex:
    return a.times(b.conjugate()).map(lambda part: part / (b.real * b.real + b.imag * b.imag))


def _magnitude(z: Complex) -> Value:
    return c_function("hypot", z.real, z.imag)


def _angle(z: Complex) -> Value:
    return binary("atan2", z.imag, z.real)


# Used in place of the table's converter when an operand is complex; then all are made so.
ON_COMPLEX: dict[str, Callable[..., Any]] = {
    "mul": Complex.times,
    "div": _divide,
    "reciprocal": lambda z: _divide(Complex.of(constant(1, z.real.dtype)), z),
    "abs": _magnitude,
    "exp": lambda z: _polar(unary("exp", z.real), z.imag),
    "log": lambda z: Complex(unary("log", _magnitude(z)), _angle(z)),
    **dict.fromkeys(("mm", "bmm", "matmul"), lambda a, b: a.times(b, matmul)),
}


def _scaled(x: Value, normalization: int, count: Dim) -> Value:
    total = constant(count, x.dtype)
    return x if normalization == 0 else x / (unary("sqrt", total) if normalization == 1 else total)


def _transform(
    x: Value | Complex, axes: list[int], normalization: int, forward: bool, onesided: bool = False
) -> Complex:
    shape = (x if isinstance(x, Value) else x.real).shape
    for axis in reversed(axes):
        x = signal.dft(x, axis, shape[axis], not forward, onesided and axis == axes[-1])
    return Complex.of(x).map(
        lambda part: _scaled(part, normalization, dims.product(shape[a] for a in axes))
    )


def _to_real(z: Complex, axes: list[int], normalization: int, length: Dim) -> Value:
    z = _transform(z, axes[:-1], normalization, False)
    return _scaled(signal.inverse_real_dft(z, axes[-1], length), normalization, length)


TAKE_COMPLEX: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: Complex(expand(real, imag.shape), expand(imag, real.shape)),
    "polar": _polar,
    "view_as_complex": Complex.from_pairs,
    "view_as_real": Complex.pairs,
    "real": lambda z: z.real if isinstance(z, Complex) else z,
    "imag": lambda z: z.imag,
    "angle": lambda z: _angle(Complex.of(z)),
    "_conj conj _conj_physical conj_physical": lambda z: (
        z.conjugate() if isinstance(z, Complex) else z
    ),
    "_fft_c2c": _transform,
    "_fft_r2c": lambda x, axes, normalization, onesided: _transform(
        x, axes, normalization, True, onesided
    ),
    "_fft_c2r": _to_real,
}
convert_all(TAKE_COMPLEX)
