"""ATen's operators that read, write, find and count elements by index or by mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln_compiler.frontends.graph import bags, cache, faults, indexing, movement, ordering
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip, maximum, where
from tensorkiln_compiler.frontends.graph.indexing import checked
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    expand,
    flatten,
    full,
    iota,
    move_axis,
    reshape,
    stack,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts
from tensorkiln_compiler.ir.dtypes import highest, lowest
from tensorkiln_compiler.ir.host_calls import NUMBER

Indices = Sequence[Value | None]
_COMBINE = {
    "sum": "add",
    "add": "add",
    "prod": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
    "mean": "mean",
}


def _fitted(mask: Value, x: Value, axis: int) -> Value:
    """A mask must have the sizes of the axes that it covers."""
    return conform(mask, list(map(unify, x.shape[axis:], mask.shape)))


def _points(x: Value, indices: Indices) -> list[Value | None]:
    """With each boolean mask replaced by the indices of its true elements."""
    points: list[Value | None] = []
    for index in indices:
        if index and index.dtype in ("bool", "uint8"):
            points += ordering.nonzero(_fitted(index, x, len(points)))
        else:
            points.append(index and checked(x, index, len(points)))
    return points


def _take(x: Value, index: Value, axis: int) -> Value:
    return indexing.take(x, checked(x, index, axis, wraps=False), axis)


def _index_put(x: Value, indices: Indices, updates: Value, accumulate: bool) -> Value:
    *skipped, mask = indices
    updates = updates.to(x.dtype)
    if mask and mask.dtype == "bool" and not any(skipped):
        mask, rest = _fitted(mask, x, len(skipped)), x.rank - len(skipped) - mask.rank
        if all(size == 1 for size in updates.shape[: max(updates.rank - rest, 0)]):
            # The same for every chosen element, so their number need not be known.
            updates = reshape(updates, updates.shape[max(updates.rank - rest, 0) :])
            return where(
                reshape(mask, [*mask.shape, *[1] * rest]), x + updates if accumulate else updates, x
            )
    return indexing.assign(x, _points(x, indices), updates, "add" if accumulate else "set")


convert_all(
    {
        "index.Tensor": lambda x, indices: indexing.subscript(x, _points(x, indices)),
        # PyTorch's decompositions use it for indices that they have kept in range.
        "_unsafe_index.Tensor": indexing.subscript,
        "index_put _unsafe_index_put": _index_put,
        "index_select": lambda x, axis, index: _take(x, flatten(index), axis),
        "embedding": lambda table, ids, *_: _take(table, ids, 0),
        "gather": lambda x, axis, index, *, sparse_grad=False: indexing.gather(
            x, checked(x, index, axis, wraps=False), axis
        ),
    },
    by_parts=True,
)


@converts("scatter")
def _scatter(x: Value, axis: int, index: Value, source: Any, *, reduce: str | None = None) -> Value:
    updates = (
        source if isinstance(source, Value) and source.rank else full(index.shape, source, x.dtype)
    )
    if (
        not reduce
        and cache.is_cache(x, axis)
        and (places := cache.scattered_places(index, updates))
    ):
        return cache.write(x, updates, places)
    index = checked(x, index, axis, wraps=False)
    return indexing.scatter(x, index, updates, axis, _COMBINE[reduce] if reduce else "set")


@converts("scatter_reduce")
def _scatter_reduce(
    x: Value, axis: int, index: Value, source: Value, how: str, *, include_self: bool = True
) -> Value:
    if not include_self:
        start = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(how, 0)
        x = _scatter(x, axis, index, start)
    if how != "mean":
        return _scatter(x, axis, index, source, reduce=how)
    counts = _scatter(full(x.shape, int(include_self), x.dtype), axis, index, 1, reduce="sum")
    total = _scatter(x, axis, index, source, reduce="sum")
    return total / maximum(counts, 1) if x.is_float else total // maximum(counts, 1)


@converts("index_reduce")
def _index_reduce(
    x: Value, axis: int, index: Value, source: Value, how: str, *, include_self: bool = True
) -> Value:
    places = expand(along(index, x.axis(axis), x.rank), source.shape)
    return _scatter_reduce(x, axis, places, source, how, include_self=include_self)


@converts("index_copy.default", by_parts=True)
def _index_copy(x: Value, axis: int, index: Value, source: Value, add: bool = False) -> Value:
    """PyTorch's decomposition would let a negative index count from the end."""
    if not add and cache.is_cache(x, axis):
        return cache.write(x, source, index)
    rows, source = (each if each.rank else flatten(each) for each in (x, source))
    places = [None] * x.axis(axis) + [flatten(checked(x, index, axis, wraps=False))]
    return reshape(indexing.assign(rows, places, source, "add" if add else "set"), x.shape)


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(x: Value, axis: int, index: Value, fill: Any) -> Value:
    """It takes a negative index, but decomposes into `index_copy`."""
    places = [None] * x.axis(axis) + [flatten(index)]
    return reshape(
        _index_put(x if x.rank else flatten(x), places, typed(fill, x.dtype), False), x.shape
    )


@converts("index_add.default", by_parts=True)
def _index_add(x: Value, axis: int, index: Value, source: Value, *, alpha: Any = 1) -> Value:
    return _index_copy(x, axis, index, source * typed(alpha, source.dtype), add=True)


@converts("put")
def _put(x: Value, places: Value, source: Value, accumulate: bool) -> Value:
    return reshape(_index_put(flatten(x), [flatten(places)], flatten(source), accumulate), x.shape)


@converts("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    factors: Value | None,
    includes_end: bool,
    padding: int | None = None,
) -> list[Value]:
    edges = offsets if includes_end else movement.pad(offsets, [(0, 1)], fill=ids.size)
    starts, ends = (movement.narrow(edges, 0, first, edges.size - 1) for first in range(2))
    kept = ids.differs(-1 if padding is None else padding)
    factors = factors or full(ids.shape, 1, table.dtype)
    return [bags.pool_rows(("sum", "mean", "max")[mode], table, ids, starts, ends, factors, kept)]


@converts("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    mask = expand(mask, x.shape)
    turns = ordering.cumulate("sum", flatten(mask).to("int64"), 0, exclusive=True)
    problem = f"has a mask that chooses {NUMBER} elements, but a source of only {NUMBER}"
    faults.check_between(reduce("sum", mask.to("int64"), None), source.size, problem)
    return where(mask, reshape(indexing.take(flatten(source), turns, 0), mask.shape), x)


@converts("repeat_interleave.Tensor")
def _repeated_indices(counts: Value, *, output_size: Dim | None = None) -> Value:
    faults.check(counts, lambda count, _: count < 0, f"repeats an element {NUMBER} times")
    total = (
        read_sizes(reduce("sum", maximum(counts, 0), None))[0]
        if output_size is None
        else output_size
    )
    return ordering.search_sorted(
        ordering.cumulate("sum", counts.to("int64"), 0), iota(total), True
    )


@converts("_unique2")
def _unique(x: Value, *_: bool) -> list[Value]:
    values, _first, inverse, counts = ordering.unique(x, None)
    return [values, reshape(inverse, x.shape), counts]


@converts("unique_consecutive")
def _unique_consecutive(x: Value, _inverse: bool, _counts: bool, axis: int | None) -> list[Value]:
    items = flatten(x) if axis is None else move_axis(x, axis, 0)
    places = iota(items.shape[0])
    changed = items.differs(indexing.take(items, places - 1, 0))
    is_first = reduce("max", flatten(unsqueeze(changed, 1), 1), [1]) | places.equals(0)
    starts = ordering.true_positions(is_first)
    runs = ordering.cumulate("sum", is_first.to("int64"), 0) - 1
    ends = movement.narrow(movement.pad(starts, [(0, 1)], fill=places.size), 0, 1, starts.size)
    if axis is None:
        return [indexing.take(items, starts, 0), reshape(runs, x.shape), ends - starts]
    return [indexing.take(x, starts, axis), runs, ends - starts]


@converts("nonzero_static")
def _nonzero_static(x: Value, *, size: Dim, fill_value: int = -1) -> Value:
    flags = flatten(x.to("bool"))
    turns = where(flags, ordering.cumulate("sum", flags.to("int64"), 0, exclusive=True), size)
    flat = indexing.put_points(full([size], -1, "int64"), [turns], iota(x.size))
    return where(unsqueeze(flat, 1) < 0, fill_value, stack(indexing.unravel(flat, x.shape), 1))


@converts("histc")
def _histogram(x: Value, bins: int, low: float, high: float) -> Value:
    numbers = flatten(x.widened() if x.is_float else x.to("float32"))
    first, last = typed(low, numbers.dtype), typed(high, numbers.dtype)
    if low == high:
        first, last = reduce("min", numbers, None), reduce("max", numbers, None)
        margin = first.equals(last).to(numbers.dtype)
        first, last = first - margin, last + margin
    places = clip(((numbers - first) * bins / (last - first)).to("int64"), 0, bins - 1)
    inside = ((numbers >= first) & (numbers <= last)).to("int64")
    return _scatter(full([bins], 0, "int64"), 0, places, inside, reduce="sum")


@converts("one_hot")
def _one_hot(x: Value, depth: Dim) -> Value:
    depth = read_sizes(maximum(reduce("max", x, None) + 1, 0))[0] if depth == -1 else depth
    indexing.check_range(x, depth, wraps=False)
    return indexing.one_hot(x, depth, -1)


@converts("bincount")
def _bincount(x: Value, weights: Value | None, least: Dim, *, out: str) -> Value:
    (size,) = read_sizes(maximum(reduce("max", x.to("int64"), None) + 1, least))
    return _scatter(full([size], 0, out), 0, x, weights.to(out) if weights else 1, reduce="sum")


convert_all(
    {
        "scatter_add": lambda x, axis, index, source: _scatter(
            x, axis, index, source, reduce="sum"
        ),
        "nonzero": lambda x: ordering.nonzero_matrix(x, 1),
        "masked_select": lambda x, mask: indexing.take(
            flatten(expand(x, mask.shape)), ordering.true_positions(expand(mask, x.shape)), 0
        ),
    }
)
