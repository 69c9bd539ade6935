"""Pools runs of a table's rows, without gathering them first."""

from __future__ import annotations

from tvm import tirx

from tensorkiln_compiler.frontends.graph import faults, team_kernel
from tensorkiln_compiler.frontends.graph.elementwise import clip, maximum, where
from tensorkiln_compiler.frontends.graph.indexing import check_range, from_start, take
from tensorkiln_compiler.frontends.graph.movement import concat, full, unsqueeze
from tensorkiln_compiler.frontends.graph.ordering import cumulate
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.ir.dtypes import lowest
from tensorkiln_compiler.ir.host_calls import NUMBER


def pool_rows(
    name: str, table: Value, ids: Value, starts: Value, ends: Value, factors: Value, kept: Value
) -> Value:
    """The sum, mean or max of each bag's rows, times their factors. An empty bag gives zeros.

    A bag has the `ids` from its start to its end that are `kept`.
    """
    check_range(ids, table.shape[0], wraps=False)
    for edge in (starts, ends):
        faults.check_between(edge, ids.size, f"has the offset {NUMBER}, outside 0 to {NUMBER}")
    starts, ends = (clip(edge.to("int64"), 0, ids.size) for edge in (starts, ends))
    wide = factors.widened().dtype

    def write(kernel: TeamKernel, *arrays: Array) -> None:
        rows, row, first, last, factor, counts, out = arrays
        with kernel.teams(out.shape[0]) as bag:
            with kernel.shared(out.shape[1]) as j:
                out[bag, j] = lowest(wide) if name == "max" else 0
            with kernel.serial(last[bag] - first[bag]) as step, kernel.shared(out.shape[1]) as j:
                i = first[bag] + step
                with kernel.when(counts[i] != 0):
                    term = rows[row[i], j].astype(wide) * factor[i]
                    held = out[bag, j]
                    out[bag, j] = tirx.max(held, term) if name == "max" else held + term

    flags = kept.to("int64")
    rows = from_start(ids, table.shape[0]).to("int64")
    inputs = [table, clip(rows, 0, table.shape[0] - 1), starts, ends, factors.widened(), flags]
    (pooled,) = team_kernel.run("pool_rows", write, inputs, [((starts.size, table.shape[1]), wide)])
    if name != "sum":
        before = concat([full([1], 0, "int64"), cumulate("sum", flags, 0)], 0)
        sizes = unsqueeze(take(before, ends, 0) - take(before, starts, 0), 1)
        pooled = (
            where(sizes > 0, pooled, 0) if name == "max" else pooled / maximum(sizes, 1).to(wide)
        )
    return pooled.to(table.dtype)
