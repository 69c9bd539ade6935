"""ATen's operators that make, move and index tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorkiln_compiler.frontends.graph import (
    bags,
    dims,
    faults,
    indexing,
    movement,
    ordering,
    signal,
)
from tensorkiln_compiler.frontends.graph.builder import conform, current, read_signed, read_sizes
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import bit_cast, clip, maximum, unary, where
from tensorkiln_compiler.frontends.graph.indexing import checked
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    concat,
    expand,
    flatten,
    full,
    iota,
    move_axis,
    permute,
    reshape,
    select,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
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


def _expand(x: Value, sizes: list[Dim], *, implicit: bool = False) -> Value:
    return expand(x, [1 if size == -1 else size for size in sizes])


def _squeeze(x: Value, axes: Any = None) -> Value:
    axes = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return movement.squeeze(x, *[axis for axis in axes if x.rank and x.shape[axis] == 1])


def _split(x: Value, each: Any, axis: int) -> list[Value]:
    if isinstance(each, list):
        return movement.split(x, axis, each)
    count = dims.ceildiv(x.shape[axis], each)
    if not isinstance(count, int):
        raise Unsupported("splits into a number of parts that is known only at run time")
    return movement.split(x, axis, [*[each] * (count - 1), x.shape[axis] - each * (count - 1)])


def _unflatten(x: Value, axis: int, sizes: list[Dim]) -> Value:
    return reshape(x, movement.replaced(x.shape, x.axis(axis), *sizes))


def _flip(x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = movement.flip(x, axis)
    return x


def _pad(x: Value, amounts: list[Dim], mode: str = "constant", fill: Any = None) -> Value:
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    for size, pair in zip(x.shape[::-1], widths[::-1], strict=False):
        for width in pair if mode in ("reflect", "circular") else ():
            problem = f"pads a size of {NUMBER} by {NUMBER}, which is too much"
            current().require(width + (mode == "reflect"), size, problem, size, width)
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return movement.pad(x, widths, mode, typed(fill or 0, x.dtype))


def _slice_scatter(x: Value, part: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    first, _ = movement.slice_bounds(x.shape[axis], start, stop, step)
    return indexing.put_slice(x, part.to(x.dtype), axis, first, step)


def _select_scatter(x: Value, part: Value, axis: int, index: Dim) -> Value:
    indexing.check_range(constant(index, "int64"), x.shape[axis])
    return _slice_scatter(x, unsqueeze(part, axis), axis, index, None, 1)


def _diagonal_places(x: Value, offset: int, a: int, b: int) -> tuple[Value, list[Value]]:
    """The tensor with the two axes first, and the diagonal's indices in them."""
    a, b = x.axis(a), x.axis(b)
    row, column = max(-offset, 0), max(offset, 0)
    steps = iota(dims.maximum(dims.minimum(x.shape[a] - row, x.shape[b] - column), 0))
    return permute(x, [a, b, *[axis for axis in range(x.rank) if axis not in (a, b)]]), [
        steps + row,
        steps + column,
    ]


def _diagonal_scatter(x: Value, part: Value, offset: int, a: int, b: int) -> Value:
    written = indexing.put_points(*_diagonal_places(x, offset, a, b), move_axis(part, -1, 0))
    order = [
        x.axis(a),
        x.axis(b),
        *[axis for axis in range(x.rank) if axis not in (x.axis(a), x.axis(b))],
    ]
    return permute(written, [order.index(axis) for axis in range(x.rank)])


def _fitted(mask: Value, x: Value, axis: int) -> Value:
    """A mask must have the sizes of the axes that it covers."""
    return conform(mask, list(map(current().unify, x.shape[axis:], mask.shape)))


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
        "alias clone contiguous detach detach_ lift_fresh lift_fresh_copy _to_copy to type_as "
        "resolve_conj resolve_neg prims.convert_element_type": lambda x, *_: x,
        "copy": lambda x, source, _: expand(source, x.shape),
        "view.default reshape _unsafe_view view_copy.default": reshape,
        "view_as reshape_as": lambda x, other: reshape(x, other.shape),
        "flatten.using_ints": lambda x, start, end: flatten(x, x.axis(start), x.axis(end) + 1),
        "unflatten.int": _unflatten,
        "permute permute_copy": permute,
        "transpose.int": swap_axes,
        "t": lambda x: swap_axes(x),
        "squeeze": _squeeze,
        "unsqueeze": unsqueeze,
        "expand": _expand,
        "expand_as": lambda x, other: expand(x, other.shape),
        "prims.broadcast_in_dim": lambda x, shape, kept: expand(
            unsqueeze(x, *[axis for axis in range(len(shape)) if axis not in kept]), shape
        ),
        "repeat": movement.tile,
        "cat concat": lambda parts, axis, *, out: concat([part.to(out) for part in parts], axis),
        "stack": lambda parts, axis, *, out: stack([part.to(out) for part in parts], axis),
        "slice.Tensor": movement.cut,
        "select.int": select,
        "split.Tensor split.sizes split_with_sizes": _split,
        "chunk": lambda x, count, axis: _split(x, dims.ceildiv(x.shape[axis], count), axis),
        "unbind.int": lambda x, axis: [movement.squeeze(part, axis) for part in _split(x, 1, axis)],
        "flip": _flip,
        "unfold": lambda x, axis, size, step: move_axis(
            signal.frames(x, x.axis(axis), size, step), x.axis(axis) + 1, -1
        ),
        "tril": lambda x, diagonal: movement.triangle(x, diagonal, False),
        "triu": lambda x, diagonal: movement.triangle(x, diagonal, True),
        "pad": _pad,
        "constant_pad_nd": lambda x, amounts, fill: _pad(x, amounts, "constant", fill),
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, amounts: _pad(
            x, amounts, "reflect"
        ),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, amounts: _pad(
            x, amounts, "replicate"
        ),
        "slice_scatter": _slice_scatter,
        "select_scatter": _select_scatter,
        "diagonal.default": lambda x, *how: move_axis(
            indexing.take_points(*_diagonal_places(x, *how)), 0, -1
        ),
        "diagonal_scatter": _diagonal_scatter,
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


def _strided_places(sizes: list[Dim], strides: list[Dim], offset: Dim | None) -> Value:
    places = constant(offset or 0, "int64")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = places + along(iota(size), axis, len(sizes)) * stride
    return expand(places, sizes)


@converts("as_strided", by_parts=True)
def _as_strided(
    x: Value, sizes: list[Dim], strides: list[Dim], offset: Dim | None, *, layout: list[int]
) -> Value:
    """`layout` is the order of the axes in the memory that the strides walk."""
    storage = permute(x, layout)
    kept = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    dense = all(
        stride == dims.product(s for s, _ in kept[i + 1 :]) for i, (_, stride) in enumerate(kept)
    )
    if dense and not offset and dims.product(sizes) == x.size:
        return reshape(storage, sizes)
    return indexing.take(flatten(storage), _strided_places(sizes, strides, offset), 0)


@converts("scatter")
def _scatter(x: Value, axis: int, index: Value, source: Any, *, reduce: str | None = None) -> Value:
    updates = (
        source if isinstance(source, Value) and source.rank else full(index.shape, source, x.dtype)
    )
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


@converts("arange")
def _arange(*numbers: Any, out: str) -> Value:
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    is_whole = not any(
        isinstance(n, float) or (isinstance(n, Value) and n.is_float) for n in numbers
    )
    return movement.arange(
        *(typed(n, "int64" if is_whole else "float64") for n in (start, stop, step))
    )


def _cosine_window(length: Any, periodic: bool, *terms: float) -> Value:
    """Older PyTorch has no decomposition for these."""
    steps = movement.arange(*(typed(n, "int64") for n in (0, length, 1))).to("float64")
    span = typed(length, "float64") - (not periodic)
    angle = steps * (2 * math.pi) / maximum(span, 1)
    waves = [unary("cos", angle * k) * term for k, term in enumerate(terms)]
    return where(typed(length, "int64").equals(1), 1, sum(waves[1:], waves[0]))


@converts("hann_window")
def _hann_window(length: Any, periodic: bool = True) -> Value:
    return _cosine_window(length, periodic, 0.5, -0.5)


@converts("hamming_window")
def _hamming_window(length: Any, periodic: bool = True, a: float = 0.54, b: float = 0.46) -> Value:
    return _cosine_window(length, periodic, a, -b)


@converts("blackman_window")
def _blackman_window(length: Any, periodic: bool = True) -> Value:
    return _cosine_window(length, periodic, 0.42, -0.5, 0.08)


@converts("_local_scalar_dense item")
def _item(x: Value) -> Value | Dim:
    return read_signed(x.to("int64"))[0] if "int" in x.dtype else reshape(x, [])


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
    return where(unsqueeze(flat, 1) < 0, fill_value, stack(ordering.unravel(flat, x), 1))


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
        "nonzero": lambda x: stack(ordering.nonzero(x), 1),
        "masked_select": lambda x, mask: indexing.take(
            flatten(expand(x, mask.shape)), ordering.true_positions(expand(mask, x.shape)), 0
        ),
        "full": lambda shape, fill, *, out: full(shape, typed(fill, out), out),
        "zeros empty.memory_format empty_strided empty_permuted": lambda shape, *_, out: full(
            shape, 0, out
        ),
        "ones": lambda shape, *, out: full(shape, 1, out),
        "full_like fill": lambda x, fill, *, out: full(x.shape, typed(fill, out), out),
        "zeros_like empty_like": lambda x, *, out: full(x.shape, 0, out),
        "ones_like": lambda x, *, out: full(x.shape, 1, out),
        "new_full": lambda _, shape, fill, *, out: full(shape, typed(fill, out), out),
        "new_zeros new_empty": lambda _, shape, *, out: full(shape, 0, out),
        "new_ones": lambda _, shape, *, out: full(shape, 1, out),
        "scalar_tensor": lambda number, *, out: typed(number, out),
        "prims.iota": lambda length, *, start, step, requires_grad: iota(length) * step + start,
        "view.dtype": lambda x, _, *, out: bit_cast(x, out),
    }
)
convert_all(
    {"sym_size.int": lambda x, axis: x.shape[axis], "sym_numel": lambda x: x.size}, by_parts=True
)
