"""Reading and writing at indices that are themselves tensors.

A negative index counts from the end. One that is out of range is clamped when reading and skipped
when writing, so that no kernel touches foreign memory. Indices that come from the model must also
go through `check_range`, which then makes the call fail.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import dims, faults, team_kernel
from tensorkiln_compiler.frontends.graph.broadcasting import broadcast_shape
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import emit
from tensorkiln_compiler.frontends.graph.constraints import note_index, require, require_below
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip, unary, where
from tensorkiln_compiler.frontends.graph.kernels import compute, settled
from tensorkiln_compiler.frontends.graph.movement import (
    OUT_OF_RANGE,
    expand,
    flatten,
    fold,
    full,
    iota,
    move_axis,
    narrow,
    permute,
    positions,
    replaced,
    reshape,
    select,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.sorting import argsort
from tensorkiln_compiler.frontends.graph.spans import note_picked, span
from tensorkiln_compiler.frontends.graph.steps import Steps, dequantize, steps_of
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant, may_fold
from tensorkiln_compiler.ir.dtypes import BYTES
from tensorkiln_compiler.ir.host_calls import NUMBER
from tensorkiln_compiler.operators.serial import ScatterAdd

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "set": lambda old, new: new,
    "add": lambda old, new: old + new,
    "mul": lambda old, new: old * new,
    "max": tirx.max,
    "min": tirx.min,
}
# A GPU thread takes a third of a microsecond for each update of a line. More are sorted first,
# or added all at once.
_FEW_UPDATES = 128


def check_range(indices: Value, size: Dim, wraps: bool = True) -> None:
    """Has a call fail if an index is not within an axis. With `wraps`, one may be negative."""
    first, known = -size if wraps else 0, span(indices)
    if indices.size == 0 or known.within(first, size - 1):
        return
    # Even a clamped index needs one element to read.
    require(dims.minimum(indices.size, 1), size, "has an index into an empty tensor")
    if known.exact:  # As with a table of positions, which sets the longest sequence.
        require_below(known.high, size)
    if known.exact and dims.at_most(1, indices.size):
        require(first, known.low, OUT_OF_RANGE, known.low, size)
        require(known.high + 1, size, OUT_OF_RANGE, known.high, size)
    elif wraps:
        faults.check(
            _unexpanded(indices), lambda i, n: tirx.any(i < -n, i >= n), OUT_OF_RANGE, size
        )
    else:
        problem = f"has the index {NUMBER}, outside 0 to {NUMBER}"
        faults.check_between(_unexpanded(indices), size - 1, problem)


def checked(x: Value, indices: Value, axis: int, wraps: bool = True) -> Value:
    """The model's own indices into an axis of `x`, which `check_range` has seen."""
    check_range(indices, x.shape[x.axis(axis)] if x.rank else 1, wraps)
    return indices


def check_lengths(lengths: Value, room: Dim) -> None:
    faults.check_between(lengths, room, f"has a length of {NUMBER}, outside 0 to {NUMBER}")


def require_elements(x: Value, axes: Iterable[int] | None) -> None:
    """For an operator that picks one element along these axes, or of all."""
    count = dims.product(x.shape[axis] for axis in axes) if axes and x.rank else x.size
    require(1, count, "picks an element from none")


def from_start(indices: Value, size: Dim) -> Value:
    note_index(indices, size)
    indices = indices.to("int64")
    is_natural = dims.at_most(0, span(indices).low)
    return indices if is_natural else where(indices < 0, indices + size, indices)


def _readable(indices: Value, size: Dim) -> Value:
    indices = from_start(indices, size)
    in_range = span(indices).within(0, size - 1)
    return indices if in_range else clip(indices, 0, dims.maximum(size - 1, 0))


def _require_room(indices: Value, x: Value, axes: Iterable[int]) -> None:
    """Along these axes an index's own position is used in `x`."""
    for axis in axes:
        needed, size = indices.shape[axis], x.shape[axis]
        problem = f"has {NUMBER} indices along axis {axis}, for a size of {NUMBER}"
        require(needed, size, problem, needed, size)


def take(x: Value, indices: Value, axis: int, wraps: bool = True) -> Value:
    """Without `wraps`, the caller knows that no index is negative."""
    axis = x.axis(axis)
    shape = replaced(x.shape, axis, *indices.shape)
    if indices.size == 1 and indices.data is not None:
        index = indices.data.item()
        return reshape(select(x, axis, index), shape)
    indices = from_start(indices, x.shape[axis]) if wraps else indices
    if indices.is_constant and may_fold(shape, x):
        return fold(x, lambda data: np.take(data, indices.array(), axis, mode="clip"))
    if x.is_constant and (table := steps_of(x)) and table.codes.dtype in BYTES:
        return _take_steps(table, indices, axis).to(x.dtype)
    result = emit(relax.op.take, x, settled(indices), axis, mode="clip")
    result.sources = x.sources
    note_picked(result, x)
    return result


def _take_steps(table: Steps, indices: Value, axis: int) -> Value:
    """Rows are picked first, so that the table stays at a byte a number."""

    def picked(part: Value) -> Value:
        if not part.rank:
            return part
        shape = [1] * (table.codes.rank - part.rank) + list(part.shape)
        if shape[axis] == 1 and part is not table.codes:
            return reshape(part, replaced(shape, axis, *[1] * indices.rank))
        return take(reshape(part, shape), indices, axis, wraps=False)

    return dequantize(*map(picked, table))


def gather(x: Value, indices: Value, axis: int) -> Value:
    """One element for each index; along the other axes, the index's own position."""
    axis = x.axis(axis)
    if x.rank != indices.rank:
        raise Invalid(f"{x} and its indices {indices} differ in rank")
    if x.rank <= 1:
        return take(flatten(x), indices, 0)
    _require_room(indices, x, replaced(range(x.rank), axis))
    result = compute(
        "gather",
        indices.shape,
        lambda i, data, at: data(*replaced(i, axis, at(*i))),
        x,
        settled(_readable(indices, x.shape[axis])),
    )
    result.sources = x.sources
    note_picked(result, x)
    return result


def unravel(flat: Value, shape: Sequence[Dim]) -> list[Value]:
    """For each axis, the indices that flat ones stand for."""
    steps = [flat // dims.product(shape[axis + 1 :]) for axis in range(len(shape))]
    indices = [*steps[:1], *(steps[a] - steps[a - 1] * shape[a] for a in range(1, len(shape)))]
    current().memo["unravelled", *indices] = flat, tuple(shape)
    return indices


def known_flat(x: Value, indices: Sequence[Value]) -> Value | None:
    """What `unravel` made them from, if they are for the first axes of `x`."""
    flat, shape = current().memo.get(("unravelled", *indices), (None, None))
    return flat if shape == x.shape[: len(indices)] else None


def _flat_indices(x: Value, indices: Sequence[Value], reading: bool) -> Value:
    """Indices into the first axes as indices into their product; -1 marks one to skip."""
    if known := known_flat(x, indices):
        return known
    flat, valid = constant(0, "int64"), constant(True)
    for index, size in zip(indices, x.shape, strict=False):
        index = _readable(index, size) if reading else from_start(index, size)
        flat = flat * size + index
        if not reading:
            valid = valid & (index >= 0) & (index < size)
    flat = where(valid, flat, -1)
    # No longer an index that an input's values must be kept below.
    return replace(flat, sources=frozenset())


def take_points(x: Value, indices: Sequence[Value]) -> Value:
    """`x[i, j, ...]` for indices that broadcast together."""
    if len(indices) == 1:
        return take(x, indices[0], 0)
    return take(flatten(x, 0, len(indices)), _flat_indices(x, indices, True), 0, wraps=False)


def _copy(kernel: TeamKernel, x: Array, out: Array) -> None:
    outer, size, inner = x.shape
    with kernel.each(outer * size * inner) as n:
        place = (n // inner // size, n // inner % size, n % inner)
        out[place] = x[place]


def _write_runs(combine: str, kernel: TeamKernel, *arrays: Array) -> None:
    """The updates come sorted by place, and the first of each place's applies them all in order."""
    x, places, order, new, out = arrays
    (outer, size, inner), count = x.shape, new.shape[1]
    _copy(kernel, x, out)
    with kernel.each(outer * count * inner) as n:
        a, first, b = n // inner // count, n // inner % count, n % inner
        line = b % places.shape[2]
        target = places[a, first, line]
        starts = tirx.any(first < 1, places[a, tirx.max(first - 1, 0), line] != target)
        with kernel.when(tirx.all(starts, target >= 0, target < size)):
            value, k = kernel.variable(x[a, target, b], x.dtype), kernel.variable(first)
            goes_on = places[a, tirx.min(k[0], count - 1), line] == target
            with kernel.repeat_while(tirx.all(k[0] < count, goes_on)):
                value[0] = _COMBINE[combine](value[0], new[a, order[a, k[0], line], b])
                k[0] = k[0] + 1
            out[a, target, b] = value[0]


def _write_rows(
    combine: str, kernel: TeamKernel, x: Array, at: Array, new: Array, out: Array
) -> None:
    """Lines that cannot collide run in parallel; a line's updates run in order."""
    outer, size, inner = x.shape
    _copy(kernel, x, out)
    with kernel.each(outer * inner) as n, kernel.serial(new.shape[1]) as k:
        a, b = n // inner, n % inner
        target = at[a, k, b % at.shape[2]]
        with kernel.when(tirx.all(target >= 0, target < size)):
            out[a, target, b] = _COMBINE[combine](out[a, target, b], new[a, k, b])


def _scatter(x: Value, at: Value, new: Value, combine: str) -> Value:
    """Along the middle of three axes. `at` may have a last size of one."""
    if 0 in new.shape:
        return x
    if combine == "mean":
        wide = x.widened().dtype if x.is_float else "int64"
        counts = _scatter(full(x.shape, 1, wide), at, full(new.shape, 1, wide), "add")
        total = _scatter(x.to(wide), at, new.to(wide), "add")
        return (total / counts if x.is_float else total // counts).to(x.dtype)
    is_many = not dims.at_most(at.shape[1], _FEW_UPDATES)
    at_once = combine == "add" and is_many and "scatter_add" in current().whole
    if x.dtype in ("bool", "bfloat16") or (at_once and x.dtype == "float16"):
        wide = "int32" if x.dtype == "bool" else "float32"
        return _scatter(x.to(wide), at, new.to(wide), combine).to(x.dtype)
    if combine == "set" and at.is_constant and may_fold([at.shape[0], x.shape[1], at.shape[2]]):
        # Known places turn the write into a read, which fuses with its neighbours.
        source = np.full((at.shape[0], x.shape[1], at.shape[2]), -1)  # type: ignore[type-var]
        np.put_along_axis(source, at.array(), np.arange(at.shape[1])[:, None], 1)  # type: ignore[arg-type]
        chosen = constant(np.maximum(source, 0))
        moved = take(new, flatten(chosen), 1) if at.shape[::2] == (1, 1) else gather(new, chosen, 1)
        return where(constant(source >= 0), moved, x)
    write, operands, outputs = partial(_write_rows, combine), [x, at, new], [(x.shape, x.dtype)]
    operator = ScatterAdd() if at_once and x.dtype in ScatterAdd.dtypes else None
    if "sort" in current().whole and is_many and not operator:
        keys = clip(at, -1, x.shape[1]).to("int32") if dims.at_most(x.shape[1], 2**31 - 1) else at
        order = argsort(keys, 1)
        write, operands = partial(_write_runs, combine), [x, gather(keys, order, 1), order, new]
    return team_kernel.run(f"scatter_{combine}", write, operands, outputs, operator)[0]


def _unexpanded(indices: Value) -> Value:
    """Indices as they were before a broadcast, with the same rank. They have the same values."""
    kind, *sources = indices.origin or (None,)
    if kind != "expand" or not dims.at_most(1, indices.size):
        return indices
    (source,) = sources
    return reshape(source, [1] * (indices.rank - source.rank) + list(source.shape))


def scatter(x: Value, indices: Value, updates: Value, axis: int, combine: str = "set") -> Value:
    """The inverse of `gather`. `combine` is set, add, mul, max, min or mean."""
    axis = x.axis(axis)
    _require_room(indices, x, replaced(range(min(x.rank, indices.rank)), axis))
    _require_room(indices, updates, range(min(updates.rank, indices.rank)))
    for other, size in enumerate(indices.shape):
        updates = narrow(updates, other, 0, size)
    if replaced(x.shape, axis) != replaced(indices.shape, axis):
        places = [indices if a == axis else positions(indices, a) for a in range(x.rank)]
        return put_points(x, places, updates, combine)

    def three_axes(value: Value) -> Value:
        before, after = value.shape[:axis], value.shape[axis + 1 :]
        return reshape(
            value,
            [dims.product(before), dims.product(value.shape[axis : axis + 1]), dims.product(after)],
        )

    of_rows = _unexpanded(indices)
    if of_rows.shape == (*indices.shape[: axis + 1], *[1] * (indices.rank - axis - 1)):
        indices = of_rows
    at = from_start(indices, x.shape[axis] if x.rank else 1)
    return reshape(_scatter(three_axes(x), three_axes(at), three_axes(updates), combine), x.shape)


def put_points(x: Value, indices: Sequence[Value], updates: Value, combine: str = "set") -> Value:
    """`x[i, j, ...] = updates`."""
    points, rest = broadcast_shape([index.shape for index in indices]), x.shape[len(indices) :]
    count, inner = dims.product(points), dims.product(rest)
    while updates.rank > len(points) + len(rest):
        updates = select(updates, 0, 0)
    result = _scatter(
        reshape(x, [1, dims.product(x.shape[: len(indices)]), inner]),
        reshape(expand(_flat_indices(x, indices, False), points), [1, count, 1]),
        reshape(expand(updates, [*points, *rest]), [1, count, inner]),
        combine,
    )
    return reshape(result, x.shape)


def put_slice(x: Value, part: Value, axis: int, start: Dim, step: int = 1) -> Value:
    """`x` with `part` in the place of a slice."""
    axis = x.axis(axis)
    if part.shape == x.shape or part.shape[axis] == 0:
        return part if part.shape == x.shape else x

    def element(i: list[Any], old: Any, new: Any, first: Any) -> tirx.Expr:
        offset = i[axis] - first
        inside = tirx.all(offset >= 0, offset % step == 0, offset // step < new.shape[axis])
        return tirx.if_then_else(inside, new(*replaced(i, axis, offset // step)), old(*i))

    return compute("put_slice", x.shape, element, x, part, start)


def subscript(x: Value, indices: Sequence[Value | None]) -> Value:
    """NumPy's advanced indexing; None keeps an axis."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if len(axes) == 1:
        return take(x, given[0], axes[0])
    result = take_points(permute(x, _first(axes, x.rank)), given)
    return permute(result, _placement(axes, max(index.rank for index in given), result.rank))


def assign(x: Value, indices: Sequence[Value | None], updates: Value, combine: str) -> Value:
    """`x[indices] = updates`, with indices as for `subscript`."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    points = max(index.rank for index in given)
    rank = x.rank - len(axes) + points
    updates = reshape(updates, ([1] * rank + list(updates.shape))[-rank:] if rank else [])
    updates = permute(updates, np.argsort(_placement(axes, points, rank)).tolist())
    order = _first(axes, x.rank)
    return permute(
        put_points(permute(x, order), given, updates, combine), np.argsort(order).tolist()
    )


def _first(axes: list[int], rank: int) -> list[int]:
    return axes + [axis for axis in range(rank) if axis not in axes]


def _placement(axes: list[int], points: int, rank: int) -> list[int]:
    """The axes of the points stay in front, unless the indexed axes were neighbours."""
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return [*range(points, points + before), *range(points), *range(points + before, rank)]


def one_hot(indices: Value, depth: Dim, axis: int) -> Value:
    note_index(indices, depth)
    hot = unsqueeze(indices.to("int64"), -1).equals(iota(depth))
    return move_axis(hot, -1, axis)


def floor_index(x: Value) -> Value:
    return unary("floor", x).to("int64")
