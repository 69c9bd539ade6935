"""Running totals, and selections whose size depends on the data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims, team_kernel
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.elementwise import unary
from tensorkiln_compiler.frontends.graph.indexing import gather, put_points, take, unravel
from tensorkiln_compiler.frontends.graph.kernels import compute
from tensorkiln_compiler.frontends.graph.movement import (
    flatten,
    flip,
    full,
    iota,
    move_axis,
    narrow,
    pad,
    reshape,
    select,
    stack,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.sorting import along_rows, argsort, is_below, merge_sort
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value, constant
from tensorkiln_compiler.operators.serial import Scan, TruePositions


def _log_add_exp(a: Any, b: Any) -> Any:
    # Equal operands may be infinite, and then have no difference.
    gap = tirx.Select(a == b, tirx.const(0, a.ty.dtype), tirx.min(a, b) - tirx.max(a, b))
    return tirx.max(a, b) + tirx.log(tirx.exp(gap) + 1)


_STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "max": tirx.max,
    "min": tirx.min,
    "logsumexp": _log_add_exp,
}
# Where a GPU has no kernel for scans, a long line goes in pieces, a thread each.
_PIECE = 32
_FEW_COLUMNS, _BAND, _COMPACTED = 15, 256, 4096


def cumulate(
    name: str, x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    """The running sum, prod, max, min or logsumexp."""
    if x.rank == 0 or x.size == 0:
        return x
    if reverse:
        return flip(cumulate(name, flip(x, axis), axis, exclusive), axis)

    axis = x.axis(axis)
    inner = dims.product(x.shape[axis + 1 :])
    if not (current().on_gpu or exclusive or x.is_constant or dims.at_most(inner, _FEW_COLUMNS)):
        wide, write_columns = x.widened(), partial(_scan_columns, name, axis)
        (result,) = team_kernel.run(f"cum{name}", write_columns, [wide], [(x.shape, wide.dtype)])
        return result.to(x.dtype)

    def write(kernel: TeamKernel, rows: Array, out: Array) -> None:
        with kernel.each(rows.shape[0]) as row, kernel.when(rows.shape[1] > 0):
            total = kernel.variable(rows[row, 0], rows.dtype)
            out[row, 0] = total[0]
            with kernel.serial(rows.shape[1] - 1) as i:
                total[0] = _STEPS[name](total[0], rows[row, i + 1])
                out[row, i + 1] = total[0]

    def scan(rows: Value) -> Value:
        count, length = rows.shape
        operator = Scan(name) if "scan" in current().whole else None
        if name == "sum" and isinstance(length, int) and length > 8 * _PIECE and not operator:
            pieces = reshape(pad(rows, [(0, -length % _PIECE)]), [count, -1, _PIECE])
            earlier = cumulate(name, reduce(name, pieces, [2], True), 1, exclusive=True)
            return narrow(flatten(cumulate(name, pieces, 2) + earlier, 1), 1, 0, length)
        if rows.is_constant and name in ("sum", "prod"):
            return constant(getattr(np, f"cum{name}")(rows.data, 1), rows.dtype)
        return team_kernel.run(f"cum{name}", write, [rows], [(rows.shape, rows.dtype)], operator)[0]

    def shifted(rows: Value) -> Value:
        return pad(scan(rows), [(1, -1)], fill=int(name == "prod"))

    return along_rows(x.widened(), axis, shifted if exclusive else scan).to(x.dtype)


def _scan_columns(name: str, axis: int, kernel: TeamKernel, x: Array, out: Array) -> None:
    """Adjacent columns go down together, so that a CPU takes them in vectors."""
    outer, length, inner = x.around(axis)
    bands = (inner + (_BAND - 1)) // _BAND
    with kernel.teams(outer * bands) as team, kernel.when(length > 0):
        first = team % bands * _BAND
        width, start = tirx.min(inner - first, _BAND), team // bands * length * inner + first
        with kernel.shared(width) as j:
            out[x.flat(start + j)] = x[x.flat(start + j)]
        with kernel.serial(length - 1) as i, kernel.shared(width) as j:
            above, here = (x.flat(start + (i + step) * inner + j) for step in (0, 1))
            out[here] = _STEPS[name](out[above], x[here])


def true_positions(mask: Value) -> Value:
    """The flat indices of the true elements."""
    mask = flatten(mask.to("bool"))
    if mask.is_constant:
        return constant(np.flatnonzero(mask.array()), "int64")
    most = min(int(dims.bounds(mask.size)[1]), dims.LARGEST)
    if not current().on_gpu:
        return _compact(mask.to("uint8"), most)
    dtype = "int32" if dims.at_most(mask.size, dims.LARGEST) else "int64"
    if "true_positions" in current().whole and mask.size != 0:
        return _listed(mask, dtype, most)
    # A plain cast would go before the reshape, which would then need a kernel of its own.
    ones = compute("ones", mask.shape, lambda i, flags: flags(*i).astype(dtype), mask)
    ranks = cumulate("sum", ones, 0)
    is_known = dims.at_most(1, mask.size)
    total = select(ranks, 0, -1) if is_known else reduce("sum", ones, None)
    (count,) = read_sizes(total.to("int64"), most)

    def write(kernel: TeamKernel, flags: Array, ranks: Array, out: Array) -> None:
        with kernel.each(flags.shape[0]) as i, kernel.when(flags[i] != 0):
            out[ranks[i].astype("int64") - 1] = i

    return team_kernel.run("nonzero", write, [ones, ranks], [([count], "int64")])[0]


def _listed(mask: Value, dtype: str, most: int) -> Value:
    """All the work is queued before the count is waited for."""

    def write(kernel: TeamKernel, flags: Array, out: Array, total: Array) -> None:
        with kernel.each(1):
            place = kernel.variable(0)
            with kernel.serial(flags.shape[0]) as i, kernel.when(flags[i] != 0):
                out[place[0]] = i.astype(dtype)
                place[0] = place[0] + 1
            total[0] = place[0]

    flags = compute("flags", mask.shape, lambda i, given: given(*i).astype("uint8"), mask)
    outputs: list[Any] = [(mask.shape, dtype), ([1], "int64")]
    found, total = team_kernel.run("true_positions", write, [flags], outputs, TruePositions())
    count = read_sizes(total, most)
    return compute("nonzero", count, lambda i, given: given(*i).astype("int64"), found)


def _compact(flags: Value, most: int) -> Value:
    """Counts each piece's true elements, and then has each piece write its own positions."""

    def write_counts(kernel: TeamKernel, given: Array, out: Array) -> None:
        with kernel.each(out.shape[0]) as piece:
            first, total = piece * _COMPACTED, kernel.variable(0)
            with kernel.serial(tirx.min(given.shape[0] - first, _COMPACTED)) as i:
                total[0] = total[0] + given[first + i].astype("int64")
            out[piece] = total[0]

    def write(kernel: TeamKernel, given: Array, counts: Array, ends: Array, out: Array) -> None:
        with kernel.each(counts.shape[0]) as piece:
            place = kernel.variable(ends[piece] - counts[piece])
            i = kernel.variable(piece * _COMPACTED)
            # No branch on the data: the position of a false element is written over.
            with kernel.repeat_while(place[0] < ends[piece]):
                out[place[0]] = i[0]
                place[0] = place[0] + given[i[0]].astype("int64")
                i[0] = i[0] + 1

    pieces = [dims.ceildiv(flags.size, _COMPACTED)]
    (counts,) = team_kernel.run("count_true", write_counts, [flags], [(pieces, "int64")])
    (count,) = read_sizes(reduce("sum", counts, None), most)
    inputs = [flags, counts, cumulate("sum", counts, 0)]
    return team_kernel.run("nonzero", write, inputs, [([count], "int64")])[0]


def nonzero(x: Value) -> list[Value]:
    """For each axis, the indices of the elements that are not zero."""
    return unravel(true_positions(x), x.shape)


def nonzero_matrix(x: Value, axis: int) -> Value:
    """`nonzero` as one matrix, in which `axis` goes through the axes of `x`."""
    flat = true_positions(x)
    # A narrow division is several times as fast, and can be done in vectors.
    dtype = "uint32" if dims.at_most(x.size, 2**32 - 1) else "uint64"

    def element(place: list[Any], given: Any, sizes: list[Any]) -> tirx.Expr:
        rest, found = given(place[1 - axis]).astype(dtype), []
        for size in sizes[:0:-1]:
            divisor = tirx.max(size, 1).astype(dtype)
            found.append(tirx.truncmod(rest, divisor))
            rest = tirx.truncdiv(rest, divisor)
        for number, each in enumerate(reversed(found), 1):
            rest = tirx.Select(place[axis].equal(number), each, rest)
        return rest.astype("int64")

    if flat.is_constant or x.rank < 2:
        return stack(unravel(flat, x.shape), axis)
    shape = [x.rank, flat.size] if axis == 0 else [flat.size, x.rank]
    matrix = compute("coordinates", shape, element, flat, list(x.shape))
    matrix.origin = ("nonzero", flat, x.shape, axis)
    return matrix


def unique(x: Value, axis: int | None, in_order: bool = True) -> list[Value]:
    """The distinct slices, where each first occurs, which each slice is, and how often."""
    x, axis = (flatten(x), 0) if axis is None else (x, x.axis(axis))
    rows = flatten(move_axis(x, axis, 0), 1).widened()
    rows = rows.to("int32") if x.dtype == "bool" else rows
    length = rows.shape[0]

    def write(kernel: TeamKernel, table: Array, out: Array, work: Array) -> None:
        def precedes(_: Any, a: Any, b: Any) -> Any:
            column = kernel.variable(0)
            left, right = table[a, column[0]], table[b, column[0]]
            tied = tirx.Not(tirx.any(is_below(left, right), is_below(right, left)))
            with kernel.repeat_while(tirx.all(column[0] < table.shape[1] - 1, tied)):
                column[0] = column[0] + 1
            return is_below(left, right)

        merge_sort(kernel, precedes, 1, out, work)

    outputs = [([1, length], "int64"), ([1, 2, length], "int64")]
    order = flatten(team_kernel.run("sort_rows", write, [rows], outputs)[0])
    changed = take(rows, order, 0).differs(take(rows, take(order, iota(length) - 1, 0), 0))
    is_first = reduce("max", changed, [1]) | iota(length).equals(0)
    starts = true_positions(is_first)
    firsts = take(order, starts, 0)
    counts = pad(starts, [(0, 1)], fill=length)
    counts = narrow(counts, 0, 1, starts.size) - starts
    inverse = put_points(order, [order], cumulate("sum", is_first.to("int64"), 0) - 1)
    if not in_order:
        arrival = argsort(firsts, 0)
        firsts, counts = take(firsts, arrival, 0), take(counts, arrival, 0)
        inverse = take(argsort(arrival, 0), inverse, 0)
    return [take(x, firsts, axis), firsts, inverse, counts]


def search_sorted(table: Value, x: Value, right: bool) -> Value:
    """How many entries along the table's last axis come before each element, and all before NaN."""
    entries = table if table.rank == 1 else reshape(table, [*table.shape[:-1], 1, table.shape[-1]])
    items = reshape(x, [*x.shape, 1])
    before = entries <= items if right else entries < items
    if x.is_float:
        before = before | unary("isnan", items)
    return reduce("sum", before.to("int64"), [-1])


def suppress_overlaps(
    corners: Value, scores: Value, limit: Value, overlap: Value, threshold: Value | None
) -> Value:
    """Greedy non-maximum suppression. Gives rows of image, class and box.

    `corners` is [images, boxes, 4], the low corner first; `scores` is [images, classes, boxes].
    """
    images, classes, boxes = scores.shape
    order = argsort(scores, 2, descending=True)
    alive = full(scores.shape, 1, "int32")
    if threshold is not None:
        alive = (gather(scores, order, 2) > threshold).to("int32")

    def write(
        kernel: TeamKernel,
        box: Array,
        rank: Array,
        start: Array,
        most: Array,
        iou: Array,
        keep: Array,
    ) -> None:
        with kernel.teams(images * classes) as team:
            n, c = team // kernel.size(classes), team % kernel.size(classes)
            with kernel.shared(boxes) as j:
                keep[n, c, j] = start[n, c, j]
            kept = kernel.variable(0)
            with (
                kernel.serial(boxes) as i,
                kernel.when(tirx.all(keep[n, c, i] != 0, kept[0] < most[0])),
            ):
                kept[0] = kept[0] + 1
                with kernel.shared(kernel.size(boxes) - i - 1) as later:
                    j = i + 1 + later
                    a, b = ([box[n, rank[n, c, k], side] for side in range(4)] for k in (i, j))
                    zero = tirx.const(0, box.dtype)
                    height, width = (
                        tirx.max(tirx.min(a[s + 2], b[s + 2]) - tirx.max(a[s], b[s]), zero)
                        for s in range(2)
                    )
                    union = sum((r[2] - r[0]) * (r[3] - r[1]) for r in (a, b)) - height * width
                    with kernel.when(height * width / union > iou[0]):
                        keep[n, c, j] = 0

    settings = [reshape(limit.to("int64"), [1]), reshape(overlap.to("float32"), [1])]
    inputs = [corners.to("float32"), order, alive, *settings]
    (keep,) = team_kernel.run("suppress", write, inputs, [(scores.shape, "int32")])
    chosen = true_positions(keep.differs(0) & (cumulate("sum", keep, 2).to("int64") <= settings[0]))
    line = chosen // boxes
    return stack([line // classes, line % classes, take(flatten(order), chosen, 0)], 1)
