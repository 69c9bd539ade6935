"""torch.linalg, and ATen's rarer products."""

from __future__ import annotations

from typing import Any

from tensorkiln_compiler.frontends.graph import faults, matrices
from tensorkiln_compiler.frontends.graph.movement import select, swap_axes, triangle, unsqueeze
from tensorkiln_compiler.frontends.graph.reductions import einsum, matmul
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts


@converts("_linalg_check_errors")
def _check_errors(info: Value, operator: str, *, is_matrix: bool = True) -> None:
    indefinite = "is given a matrix that is not positive definite"
    faults.forbid(info.differs(0), indefinite if "cholesky" in operator else matrices.SINGULAR)


def _checked(operator: str, check: bool, result: Value, info: Value) -> list[Value]:
    if check:
        _check_errors(info, operator)
    return [result, info]


@converts("linalg_solve_ex.default")
def _solve(a: Value, b: Value, *, left: bool = True, check_errors: bool = False) -> list[Value]:
    if b.rank == 1 or b.shape == a.shape[:-1]:
        columns, info = _solve(a, unsqueeze(b, -1), check_errors=check_errors)
        return [select(columns, -1, 0), info]
    result, info = matrices.try_solve(*((a, b) if left else (swap_axes(a), swap_axes(b))))
    return _checked("solve", check_errors, result if left else swap_axes(result), info)


@converts("_linalg_solve_ex.default")
def _solve_with_factors(a: Value, b: Value, **options: bool) -> list[Value | None]:
    result, info = _solve(a, b, **options)
    return [result, None, None, info]


@converts("linalg_inv_ex.default")
def _inverse(x: Value, *, check_errors: bool = False) -> list[Value]:
    return _checked("inv", check_errors, *matrices.try_solve(x, matrices.identity(x)))


def _solve_matrix(a: Value, b: Value, left: bool) -> Value:
    if left:
        return matrices.solve(a, b, strict=False)
    return swap_axes(matrices.solve(swap_axes(a), swap_axes(b), strict=False))


@converts("linalg_solve_triangular.default")
def _solve_triangular(
    a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if unitriangular:
        return _solve_matrix(triangle(a, 1 if upper else -1, upper) + matrices.identity(a), b, left)
    return _solve_matrix(triangle(a, 0, upper), b, left)


@converts("linalg_cholesky_ex.default")
def _cholesky(x: Value, *, upper: bool = False, check_errors: bool = False) -> list[Value]:
    factor, info = matrices.try_cholesky(swap_axes(x) if upper else x)
    return _checked("cholesky", check_errors, swap_axes(factor) if upper else factor, info)


@converts("bilinear")
def _bilinear(a: Value, b: Value, weight: Value, bias: Any) -> Value:
    result = einsum("...i,oij,...j->...o", [a, weight, b])
    return result + bias if bias else result


convert_all(
    {
        "linalg_solve.default": lambda a, b, **how: _solve(a, b, **how, check_errors=True)[0],
        "linalg_cholesky.default": lambda x, **how: _cholesky(x, **how, check_errors=True)[0],
        "_linalg_det.default linalg_det.default": matrices.determinant,
        "linalg_inv.default inverse.default": matrices.inverse,
        "_int_mm.default": lambda a, b: matmul(a.to("int16"), b.to("int16"), "int32"),
    }
)
