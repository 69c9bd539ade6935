"""torch.linalg, and ATen's rarer products."""

from __future__ import annotations

from typing import Any

from tensorkiln_compiler.frontends.graph import matrices
from tensorkiln_compiler.frontends.graph.movement import select, swap_axes, triangle, unsqueeze
from tensorkiln_compiler.frontends.graph.reductions import einsum, matmul
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts


@converts("linalg_solve.default")
def _solve(a: Value, b: Value, *, left: bool = True) -> Value:
    if b.rank == 1 or b.shape == a.shape[:-1]:
        return select(matrices.solve(a, unsqueeze(b, -1)), -1, 0)
    return _solve_matrix(a, b, left)


def _solve_matrix(a: Value, b: Value, left: bool, strict: bool = True) -> Value:
    if left:
        return matrices.solve(a, b, strict)
    return swap_axes(matrices.solve(swap_axes(a), swap_axes(b), strict))


@converts("linalg_solve_triangular.default")
def _solve_triangular(
    a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if unitriangular:
        return _solve_matrix(
            triangle(a, 1 if upper else -1, upper) + matrices.identity(a), b, left, False
        )
    return _solve_matrix(triangle(a, 0, upper), b, left, strict=False)


@converts("linalg_cholesky.default")
def _cholesky(x: Value, *, upper: bool = False) -> Value:
    return swap_axes(matrices.cholesky(swap_axes(x))) if upper else matrices.cholesky(x)


@converts("bilinear")
def _bilinear(a: Value, b: Value, weight: Value, bias: Any) -> Value:
    result = einsum("...i,oij,...j->...o", [a, weight, b])
    return result + bias if bias else result


convert_all(
    {
        "linalg_det.default": matrices.determinant,
        "linalg_inv.default inverse.default": matrices.inverse,
        "_int_mm.default": lambda a, b: matmul(a.to("int16"), b.to("int16"), "int32"),
    }
)
