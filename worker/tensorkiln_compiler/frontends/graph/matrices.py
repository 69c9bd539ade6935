"""Determinants, linear systems and factors. Each matrix of a batch gets one thread."""

from __future__ import annotations

from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims, faults, team_kernel
from tensorkiln_compiler.frontends.graph.broadcasting import broadcast_shape
from tensorkiln_compiler.frontends.graph.elementwise import where
from tensorkiln_compiler.frontends.graph.movement import (
    concat,
    expand,
    iota,
    narrow,
    reshape,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value

SINGULAR = "is given a singular matrix"


def _batch(x: Value) -> Value:
    return reshape(x.widened(), [dims.product(x.shape[:-2]), *x.shape[-2:]])


def _eliminate(x: Value, upwards: bool) -> list[Value]:
    """Gaussian elimination with row pivoting, of matrices that may have further columns.

    Gives the determinants, the number from 1 of the first zero pivot or else 0, and what is left.
    With `upwards`, the square part is left diagonal and each row is divided by its pivot.
    """
    matrices = _batch(x)

    def write(kernel: TeamKernel, given: Array, out: Array, singular: Array, m: Array) -> None:
        rows, columns = map(kernel.size, matrices.shape[1:])

        def clear(b: tirx.Expr, row: tirx.Expr, k: tirx.Expr) -> None:
            factor = kernel.variable(m[b, row, k] / m[b, k, k], m.dtype)
            with kernel.serial(columns - k) as j:
                m[b, row, k + j] = m[b, row, k + j] - factor[0] * m[b, k, k + j]

        with kernel.each(given.shape[0]) as b:
            with kernel.serial(rows) as i, kernel.serial(columns) as j:
                m[b, i, j] = given[b, i, j]
            out[b], singular[b] = 1, 0
            with kernel.serial(rows) as k:
                pivot = kernel.variable(k)
                with (
                    kernel.serial(rows - k) as i,
                    kernel.when(tirx.abs(m[b, k + i, k]) > tirx.abs(m[b, pivot[0], k])),
                ):
                    pivot[0] = k + i
                with kernel.serial(columns) as j:
                    held = kernel.variable(m[b, k, j], m.dtype)
                    m[b, k, j] = m[b, pivot[0], j]
                    m[b, pivot[0], j] = held[0]
                out[b] = out[b] * tirx.Select(pivot[0] == k, m[b, k, k], -m[b, k, k])
                with kernel.when(tirx.all(m[b, k, k] == 0, singular[b] == 0)):
                    singular[b] = k + 1
                with kernel.when(m[b, k, k] != 0), kernel.serial(rows - k - 1) as i:
                    clear(b, k + 1 + i, k)
            if upwards:
                with kernel.serial(rows) as done:
                    k = rows - 1 - done
                    with kernel.serial(k) as i:
                        clear(b, i, k)
                    with kernel.serial(columns - rows) as j:
                        m[b, k, rows + j] = m[b, k, rows + j] / m[b, k, k]

    batch = matrices.shape[:1]
    outputs = [(batch, matrices.dtype), (batch, "int32"), (matrices.shape, matrices.dtype)]
    return team_kernel.run("eliminate", write, [matrices], outputs)


def determinant(x: Value) -> Value:
    return reshape(_eliminate(x, False)[0], x.shape[:-2]).to(x.dtype)


def try_solve(a: Value, b: Value) -> tuple[Value, Value]:
    """The x for which a @ x is b, and for each matrix LAPACK's `info`: 0 unless it is singular."""
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    a, b = (expand(x, [*batch, *x.shape[-2:]]) for x in (a, b))
    _, singular, left = _eliminate(concat([a, b], -1), True)
    solution = reshape(narrow(left, 2, a.shape[-1], b.shape[-1]), b.shape).to(b.dtype)
    return solution, reshape(singular, batch)


def solve(a: Value, b: Value, strict: bool = True) -> Value:
    """A singular `a` makes the call fail, or without `strict` gives numbers that are not finite."""
    solution, info = try_solve(a, b)
    if strict:
        faults.forbid(info.differs(0), SINGULAR)
    return solution


def identity(x: Value) -> Value:
    return unsqueeze(iota(x.shape[-1]), 1).equals(iota(x.shape[-1])).to(x.dtype)


def inverse(x: Value, strict: bool = True) -> Value:
    return solve(x, identity(x), strict)


def try_cholesky(x: Value) -> tuple[Value, Value]:
    """The lower factor, from the lower triangle, and `info`: 0 unless there is none."""
    matrices = _batch(x)

    def write(kernel: TeamKernel, given: Array, out: Array) -> None:
        size = kernel.size(x.shape[-1])
        with kernel.each(given.shape[0]) as b, kernel.serial(size) as i, kernel.serial(size) as j:
            out[b, i, j] = 0
            with kernel.when(j <= i):
                rest = kernel.variable(given[b, i, j], out.dtype)
                with kernel.serial(j) as k:
                    rest[0] = rest[0] - out[b, i, k] * out[b, j, k]
                out[b, i, j] = tirx.if_then_else(i == j, tirx.sqrt(rest[0]), rest[0] / out[b, j, j])

    (factor,) = team_kernel.run("cholesky", write, [matrices], [(matrices.shape, matrices.dtype)])
    size = x.shape[-1]
    failed = where(factor > 0, 0, identity(factor)).differs(0)
    first = reduce("min", where(failed, iota(size), size), [1, 2])
    info = where(first < size, first + 1, 0).to("int32")
    return reshape(factor, x.shape).to(x.dtype), reshape(info, x.shape[:-2])
