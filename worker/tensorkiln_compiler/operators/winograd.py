"""A 3x3 convolution by Winograd's minimal filtering, with a fraction of the multiplications."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.polynomial import polynomial
from tvm import te, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.extents import Extent
from tensorkiln_compiler.ir.operator import ROLE, Operator, reduce_axis, tensor, wide

# Where the polynomials are evaluated, besides infinity. These keep every coefficient exact in
# fp32, and round less than the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}


@dataclass(frozen=True)
class WinogradConv(Operator):
    """Computes an NHWC image in squares of `side` pixels, each from a patch two pixels larger.

    Weights are transformed, and are `[patch * patch, panels, channels, width]`.
    """

    name: ClassVar[str] = "winograd_conv"
    side: int
    padding: Sequence[int]
    filters: int

    @property
    def patch(self) -> int:
        return self.side + 2

    def input_transform(self) -> np.ndarray:
        points = _POINTS[self.side]
        rows = [np.append(polynomial.polyfromroots(_others(points, p)), 0) for p in points]
        return np.array([*rows, polynomial.polyfromroots(points)])

    def output_transform(self) -> np.ndarray:
        return _evaluation(_POINTS[self.side], self.side).T

    def transform_weights(self, weights: Any) -> Any:
        """HWIO as `[patch * patch, I, O]`."""
        points = _POINTS[self.side]
        scales = [np.prod([p - other for other in _others(points, p)]) for p in points]
        matrix = _evaluation(points, 3) / np.array([*scales, 1])[:, None]
        flat = np.kron(matrix, matrix) @ weights.astype("float64").reshape(9, -1)
        return flat.astype("float32").reshape(-1, *weights.shape[2:])

    def output_size(self, height: Extent, width: Extent) -> list[Extent]:
        return [
            extents.simplify(size + (self.padding[axis] + self.padding[axis + 2] - 2))
            for axis, size in enumerate((height, width))
        ]

    def compute(self, *inputs: te.Tensor) -> te.Tensor:
        image, panels = inputs
        (batch, height, width, channels), lanes = image.shape, panels.shape[-1]
        side, patch, size = self.side, self.patch, self.output_size(height, width)
        squares = [batch, *(extents.ceil_div(extent, side) for extent in size)]
        into, back = self.input_transform(), self.output_transform()
        r1, r2, r3, r4 = (reduce_axis(patch, "r") for _ in range(4))
        k = reduce_axis(channels, "k")

        def spread_rows(n: Any, y: Any, x: Any, i: Any, j: Any, c: Any) -> tirx.Expr:
            row, column = y * side + r1 - self.padding[0], x * side + j - self.padding[1]
            inside = tirx.all(row >= 0, row < height, column >= 0, column < width)
            pixel = tirx.if_then_else(inside, wide(image[n, row, column, c]), _number(0))
            return te.sum(_entry(into, i, r1) * pixel, r1)

        def spread_columns(n: Any, y: Any, x: Any, i: Any, j: Any, c: Any) -> tirx.Expr:
            return te.sum(_entry(into, j, r2) * rows[n, y, x, i, r2, c], r2)

        def multiply(n: Any, y: Any, x: Any, i: Any, j: Any, c: Any) -> tirx.Expr:
            weight = panels[i * patch + j, c // lanes, k, c % lanes]
            return te.sum(spread[n, y, x, i, j, k] * weight, k)

        def gather_rows(n: Any, y: Any, x: Any, i: Any, j: Any, c: Any) -> tirx.Expr:
            return te.sum(_entry(back, i, r3) * products[n, y, x, r3, j, c], r3)

        def element(n: Any, y: Any, x: Any, c: Any) -> tirx.Expr:
            value = gathered[n, y // side, x // side, y % side, r4, c]
            return te.sum(_entry(back, x % side, r4) * value, r4)

        rows = tensor([*squares, patch, patch, channels], spread_rows, "rows", {ROLE: "first"})
        spread = tensor(rows.shape, spread_columns, "spread")
        shape = [*squares, patch, patch, self.filters]
        products = tensor(shape, multiply, "products", {ROLE: "products"})
        gathered = tensor([*squares, side, patch, self.filters], gather_rows, "gathered")
        return tensor([batch, *size, self.filters], element, self.name, self.annotation())


def _others(points: Sequence[float], point: float) -> list[float]:
    return [other for other in points if other != point]


def _evaluation(points: Sequence[float], terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at the points and at infinity."""
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


def _entry(matrix: np.ndarray, row: Any, column: Any) -> tirx.Expr:
    value, position = _number(0), row * matrix.shape[1] + column
    for at in np.flatnonzero(matrix):
        value = tirx.Select(
            tirx.EQ(position, extents.as_expression(int(at))), _number(matrix.flat[at]), value
        )
    return value


def _number(value: float) -> tirx.Expr:
    return tirx.FloatImm("float32", float(value))
