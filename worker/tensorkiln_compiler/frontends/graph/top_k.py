"""The largest or smallest few of each line of a tensor."""

from __future__ import annotations

import itertools
from functools import partial

from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims, team_kernel
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.indexing import gather
from tensorkiln_compiler.frontends.graph.movement import (
    replaced,
)
from tensorkiln_compiler.frontends.graph.reductions import rank_of
from tensorkiln_compiler.frontends.graph.sorting import argsort
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.ir.dtypes import TYPES

# Of a top-k by insertion: the largest k, the fewest columns, those that go together, and the rows
# for which what is kept stays in registers.
_MOST_KEPT, _LEAST_COLUMNS, _BAND, _ROWS_AT_ONCE = 8, 16, 256, 4


def top_k(x: Value, k: Dim, axis: int, largest: bool) -> list[Value]:
    if isinstance(k, int) and _suits_insertion(x, k, axis):
        source = x.to("int32") if x.dtype == "bool" else x.widened()
        shape, write = replaced(x.shape, x.axis(axis), k), partial(_insert, x.axis(axis), largest)
        values, indices = team_kernel.run(
            "top_k", write, [source], [(shape, source.dtype), (shape, "int64")]
        )
        return [values.to(x.dtype), indices]
    indices = argsort(x, axis, largest, k)
    return [gather(x, indices, axis), indices]


def _insert(
    axis: int, largest: bool, kernel: TeamKernel, x: Array, values: Array, indices: Array
) -> None:
    """Adjacent columns go up together from their ends, and each keeps its first few in order."""
    (outer, length, inner), k = x.around(axis), int(values.shape[axis])
    bands = (inner + (_BAND - 1)) // _BAND
    with kernel.teams(outer * bands) as team:
        line, first = (kernel.variable(n)[0] for n in (team // bands, team % bands * _BAND))
        width, ranks = tirx.min(inner - first, _BAND), kernel.local(_BAND, "int32")
        # For each slot: the columns' ranks, places and values.
        slots = [[kernel.local(_BAND, t) for t in ("int32", "int32", x.dtype)] for _ in range(k)]
        for kept_ranks, places, found in slots:
            with kernel.shared(_BAND) as j:
                kept_ranks[j], places[j], found[j] = -(2**31), 0, 0
        with kernel.serial((length + (_ROWS_AT_ONCE - 1)) // _ROWS_AT_ONCE) as turn:
            done = turn * _ROWS_AT_ONCE
            for start, lanes in kernel.strips(width):
                with kernel.serial(tirx.min(length - done, _ROWS_AT_ONCE)) as i, lanes as lane:
                    j, place = start + lane, length - 1 - done - i
                    value = x[x.flat((line * length + place) * inner + first + j)]
                    ranks[j] = rank_of(value, False) ^ (0 if largest else -1)
                    _keep(slots, j, [ranks[j], place.astype("int32"), value])
        for slot, (_, places, found) in enumerate(slots):
            with kernel.shared(width) as j:
                here = values.flat((line * k + slot) * inner + first + j)
                values[here], indices[here] = found[j], places[j]


def _keep(slots: list[list[Array]], column: tirx.Expr, new: list[tirx.Expr]) -> None:
    """Puts it in the first slot with no higher rank, and moves the later ones."""
    beats = [new[0] >= ranks[column] for ranks, *_ in slots]
    for number, part in reversed(list(itertools.product(range(len(slots)), range(len(new))))):
        kept, value = slots[number][part], new[part]
        if number:
            value = tirx.Select(beats[number - 1], slots[number - 1][part][column], value)
        kept[column] = tirx.Select(beats[number], value, kept[column])


def _suits_insertion(x: Value, k: int, axis: int) -> bool:
    """As for the best classes of each pixel, where a CPU takes adjacent lines in vectors."""
    if current().on_gpu or x.data is not None or not x.rank or TYPES[x.dtype].bits > 32:
        return False
    is_across = not dims.at_most(dims.product(x.shape[x.axis(axis) + 1 :]), _LEAST_COLUMNS - 1)
    return is_across and 0 < k <= _MOST_KEPT and dims.at_most(k + 1, x.shape[axis])
