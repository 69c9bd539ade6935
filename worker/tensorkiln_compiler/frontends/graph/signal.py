"""Fourier transforms, on complex numbers held as pairs of real tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import apply
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import unary, where
from tensorkiln_compiler.frontends.graph.indexing import take
from tensorkiln_compiler.frontends.graph.movement import (
    flatten,
    full,
    iota,
    move_axis,
    narrow,
    pad,
    reshape,
    select,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import matmul
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.operators.fourier import Fourier, fast_steps

# Up to this length a transform that has no kernel is one product with a constant matrix.
_DIRECT = 512


@dataclass
class Complex:
    real: Value
    imag: Value

    @classmethod
    def of(cls, x: Value | Complex) -> Complex:
        return x if isinstance(x, Complex) else cls(x, full(x.shape, 0, x.dtype))

    @classmethod
    def from_pairs(cls, x: Value) -> Complex:
        return cls(select(x, -1, 0), select(x, -1, 1))

    def pairs(self) -> Value:
        return stack([self.real, self.imag], -1)

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times(
        self, other: Complex, product: Callable[[Value, Value], Value] = Value.__mul__
    ) -> Complex:
        return Complex(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )


def _roots(rows: Dim, columns: Dim, length: Dim, inverse: bool, dtype: str) -> Complex:
    """exp(-2 pi i * row * column / length), or its conjugate."""
    turns = unsqueeze(iota(rows), 1) * iota(columns) % length
    exact = "float64" if turns.is_constant else dtype
    angle = turns.to(exact) * (2 * math.pi if inverse else -2 * math.pi) / length
    # The sine of a rounded pi is not zero, and would decide the sign of a phase.
    sine = where((turns * 2 % length).equals(0), 0, unary("sin", angle))
    return Complex(unary("cos", angle).to(dtype), sine.to(dtype))


def _fast_transform(x: Value | Complex, bins: Dim, inverse: bool) -> Complex | None:
    parts = [x] if isinstance(x, Value) else [x.real, x.imag]
    (*leading, length), graph = parts[0].shape, current()
    if "fourier" not in graph.whole or parts[0].dtype != "float32" or parts[0].is_constant:
        return None
    if not (
        isinstance(length, int) and isinstance(bins, int) and fast_steps(length, len(parts) == 1)
    ):
        return None
    roots = _roots(2, length, length, inverse, "float32").map(lambda part: select(part, 0, 1))
    rows = [reshape(part, [dims.product(leading), length]) for part in parts]
    result = apply(Fourier(bins), [roots.pairs(), *rows], [2, rows[0].shape[0], bins])
    return Complex(*(reshape(select(result, 0, part), [*leading, bins]) for part in range(2)))


def _transform(x: Value | Complex, bins: Dim, inverse: bool) -> Complex:
    """The first `bins` terms along the last axis, unscaled."""
    first = x if isinstance(x, Value) else x.real
    length = first.shape[-1]
    if (fast := _fast_transform(x, bins, inverse)) is not None:
        return fast
    factors = (
        range(math.isqrt(length), 1, -1) if isinstance(length, int) and length > _DIRECT else ()
    )
    rows = next((factor for factor in factors if length % factor == 0), None)
    if rows is None:
        roots = _roots(length, bins, length, inverse, first.dtype)
        return (
            roots.map(lambda part: matmul(x, part))
            if isinstance(x, Value)
            else x.times(roots, matmul)
        )
    # Cooley and Tukey: transform the columns of a matrix, turn each entry, transform the rows.
    columns = length // rows
    grid = Complex.of(x).map(
        lambda part: swap_axes(reshape(part, [*first.shape[:-1], rows, columns]))
    )
    grid = _transform(grid, rows, inverse).times(
        _roots(columns, rows, length, inverse, first.dtype)
    )
    grid = _transform(grid.map(swap_axes), columns, inverse)
    return grid.map(lambda part: narrow(flatten(swap_axes(part), first.rank - 1), -1, 0, bins))


def _sized(x: Value, axis: int, length: Dim) -> Value:
    x = move_axis(x.widened(), axis, -1)
    kept = dims.minimum(length, x.shape[-1])
    return pad(narrow(x, -1, 0, kept), [(0, length - kept)])


def dft(x: Value | Complex, axis: int, length: Dim, inverse: bool, onesided: bool) -> Complex:
    """Unscaled, of the signal cut or padded to `length`."""
    x = (
        _sized(x, axis, length)
        if isinstance(x, Value)
        else x.map(lambda part: _sized(part, axis, length))
    )
    result = _transform(x, length // 2 + 1 if onesided else length, inverse)
    return result.map(lambda part: move_axis(part, -1, axis))


def inverse_real_dft(x: Complex, axis: int, length: Dim) -> Value:
    """The real signal whose one-sided spectrum this is, unscaled."""
    bins = length // 2 + 1
    mirrored = where((iota(bins) * 2 % length).equals(0), 1, 2)
    half = x.map(lambda part: _sized(part, axis, bins))
    half = half.map(lambda part: part * mirrored.to(part.dtype))
    return move_axis(dft(half, -1, length, True, False).real, -1, axis)


def frames(x: Value, axis: int, length: Dim, hop: Dim) -> Value:
    """Overlapping stretches: the axis becomes one for the frame and one for the place in it."""
    count = (x.shape[axis] - length) // hop + 1
    return take(x, unsqueeze(iota(count) * hop, 1) + iota(length), axis)
