"""The order of each line of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims, team_kernel
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.movement import (
    full,
    move_axis,
    narrow,
    reshape,
)
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.ir.dtypes import is_float
from tensorkiln_compiler.operators.serial import Selection


def along_rows(x: Value, axis: int, work: Callable[[Value], Value]) -> Value:
    """Applies `work` to a matrix whose rows are the lines of `x` along an axis."""
    moved = move_axis(x, axis, -1)
    result = work(reshape(moved, [dims.product(moved.shape[:-1]), moved.shape[-1]]))
    return move_axis(reshape(result, [*moved.shape[:-1], result.shape[-1]]), -1, axis)


def is_below(a: Any, b: Any) -> Any:
    """A total order, in which NaN is above every number."""
    if not is_float(a.ty.dtype):
        return a < b
    return tirx.all(tirx.Not(tirx.isnan(a)), tirx.any(tirx.isnan(b), a < b))


def merge_sort(
    kernel: TeamKernel, precedes: Callable[..., Any], count: Any, out: Array, work: Array
) -> None:
    """Stable. In each round, every element finds its rank in the neighbouring run by bisection."""
    length = work.shape[2]
    with kernel.teams(count) as row:
        with kernel.shared(length) as i:
            work[row, 0, i] = i
        width, side = kernel.variable(1), kernel.variable(0)
        with kernel.repeat_while(width[0] < length):
            with kernel.shared(length) as i:
                run, item = i // width[0], work[row, side[0], i]
                is_left = run % 2 == 0
                start = tirx.min(tirx.Select(is_left, run + 1, run - 1) * width[0], length)
                low, high = (
                    kernel.variable(start),
                    kernel.variable(tirx.min(start + width[0], length)),
                )
                with kernel.repeat_while(low[0] < high[0]):
                    middle = kernel.variable((low[0] + high[0]) // 2)
                    other = work[row, side[0], middle[0]]
                    before, after = precedes(row, other, item), precedes(row, item, other)
                    ahead = kernel.variable(tirx.Select(is_left, before, tirx.Not(after)), "int32")
                    low[0] = tirx.Select(ahead[0] != 0, middle[0] + 1, low[0])
                    high[0] = tirx.Select(ahead[0] != 0, high[0], middle[0])
                place = run // 2 * 2 * width[0] + i % width[0] + low[0] - start
                work[row, 1 - side[0], place] = item
            width[0], side[0] = width[0] * 2, 1 - side[0]
        with kernel.shared(out.shape[1]) as i:
            out[row, i] = work[row, side[0], i]


def argsort(x: Value, axis: int, descending: bool = False, first: Dim | None = None) -> Value:
    """Stable. A NaN counts as the largest number. With `first`, no more places than that."""
    if x.rank == 0:
        return full([], 0, "int64")
    wanted = x.shape[axis] if first is None else dims.minimum(first, x.shape[axis])
    if x.size == 0 or wanted == 0:
        return narrow(full(x.shape, 0, "int64"), axis, 0, wanted)
    keys = x.to("int32") if x.dtype == "bool" else x.widened()

    def write(kernel: TeamKernel, rows: Array, out: Array, work: Array) -> None:
        def precedes(row: Any, a: Any, b: Any) -> Any:
            a, b = (b, a) if descending else (a, b)
            return is_below(rows[row, a], rows[row, b])

        merge_sort(kernel, precedes, rows.shape[0], out, work)

    def sort(rows: Value) -> Value:
        count, length = rows.shape
        outputs = [([count, wanted], "int64"), ([count, 2, length], "int64")]
        return team_kernel.run("argsort", write, [rows], outputs, Selection(descending))[0]

    return along_rows(keys, axis, sort)
