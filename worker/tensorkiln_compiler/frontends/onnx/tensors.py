"""ONNX's operators on shapes and indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph import cache, dims, faults, indexing, movement, ordering
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import maximum, minimum, where
from tensorkiln_compiler.frontends.graph.indexing import checked
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    concat,
    flatten,
    full,
    permute,
    positions,
    reshape,
    select,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_signed, read_sizes
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.top_k import top_k
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.table import (
    OnnxNode,
    choice,
    convert_all,
    converts,
    dtype_of,
    one_of,
)
from tensorkiln_compiler.ir.host_calls import NUMBER

_COMBINE = {"none": "set", **{name: name for name in ("add", "mul", "max", "min", "mean")}}


def sizes_value(sizes: Any) -> Value:
    return constant(np.array(list(sizes), object), "int64")


def entries(vector: Value) -> list[Value]:
    """Each entry as a scalar, which is known at compile time wherever it can be."""
    if not isinstance(vector.size, int):
        raise Unsupported("takes a list whose length is known only at run time")
    known = vector.entries or [None] * vector.size
    flat = flatten(vector)
    return [
        select(flat, 0, i) if entry is None else constant(entry, vector.dtype)
        for i, entry in enumerate(known)
    ]


def _axes(given: Value | None, attribute: list[int] | None) -> list[int] | None:
    return given.ints("its axes") if given else attribute


convert_all(
    {
        "Identity": lambda x: (x,),
        "Shape": lambda x, *, start=0, end=None: sizes_value(x.shape[start:end]),
        "Size": lambda x: constant(x.size, "int64"),
        "Transpose": lambda x, *, perm=None: permute(
            x, range(x.rank)[::-1] if perm is None else perm
        ),
        "Flatten": lambda x, *, axis=1: reshape(
            x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])]
        ),
        "Unsqueeze": lambda x, given=None, *, axes=None: unsqueeze(x, *_axes(given, axes) or ()),
        "Concat": lambda *parts, axis: cache.join(parts, axis),
        "Expand": lambda x, shape: movement.expand(x, read_sizes(shape)),
        "Tile": lambda x, repeats: movement.tile(x, read_sizes(repeats)),
        "Trilu": lambda x, k=None, *, upper=1: movement.triangle(
            x, reshape(k, []) if k else 0, bool(upper)
        ),
        "Gather": lambda x, indices, *, axis=0: indexing.take(x, checked(x, indices, axis), axis),
        "GatherElements": lambda x, indices, *, axis=0: indexing.gather(
            x, checked(x, indices, axis), axis
        ),
        "NonZero": lambda x: ordering.nonzero_matrix(x if x.rank else flatten(x), 0),
        "Unique": lambda x, *, axis=None, sorted=1: tuple(ordering.unique(x, axis, bool(sorted))),
    }
)


@converts("Reshape")
def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    if shape.data is not None:
        sizes = read_sizes(shape)
        return reshape(
            x, [x.shape[i] if s == 0 and not allowzero else s for i, s in enumerate(sizes)]
        )
    known = shape.entries or [None] * len(entries(shape))
    if not allowzero:
        own = [*x.shape, *[0] * len(known)][: len(known)]
        shape = where(shape.equals(0), sizes_value(own), shape)
        known = [size if entry == 0 else entry for entry, size in zip(known, own, strict=True)]
    rest = constant(x.size, "int64") // maximum(-reduce("prod", shape, None), 1)
    sizes = read_sizes(where(shape < 0, rest, shape))
    return reshape(
        x, [s if entry in (None, -1) else entry for s, entry in zip(sizes, known, strict=True)]
    )


@converts("Split")
def _split(
    x: Value,
    lengths: Value | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    node: OnnxNode,
) -> tuple[Value, ...]:
    if sizes := read_sizes(lengths) if lengths else split:
        return tuple(movement.split(x, axis, sizes))
    return tuple(movement.chunk(x, axis, num_outputs or len(node.outputs)))


@converts("Slice", "DynamicSlice")
def _slice(
    x: Value,
    first: Value | None = None,
    last: Value | None = None,
    given: Value | None = None,
    steps: Value | None = None,
    *,
    starts: list[int] | None = None,
    ends: list[int] | None = None,
    axes: list[int] | None = None,
) -> Value:
    begins, stops = (
        entries(first or constant(starts, "int64")),
        entries(last or constant(ends, "int64")),
    )
    strides = steps.ints("its steps") if steps else [1] * len(begins)
    for axis, *bounds in zip(
        _axes(given, axes) or range(len(begins)), begins, stops, strides, strict=True
    ):
        x = movement.cut(x, axis, *bounds)  # type: ignore[arg-type]
    return x


@converts("Pad")
def _pad(
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    pads: list[int] | None = None,
    value: float = 0.0,
) -> Value:
    amounts = read_signed(given or constant(pads, "int64"))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for place, axis in enumerate(axes.ints("its axes") if axes else range(x.rank)):
        widths[axis] = (amounts[place], amounts[place + len(amounts) // 2])
    mode = one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    return movement.pad(x, widths, mode, fill if fill and fill.size != 0 else value)


@converts("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = value or constant(0, "float32")
    return full(read_sizes(shape), fill, fill.dtype)


@converts("EyeLike")
def _eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return (positions(x, 1) - positions(x, 0)).equals(k).to(dtype_of(dtype) if dtype else x.dtype)


@converts("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    wide = dtype_of(stash_type) if start.widened() is not start else dtype
    return movement.arange(*(reshape(x, []).to(wide) for x in (start, limit, delta))).to(dtype)


@converts("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (size,) = read_sizes(depth.to("int64"))
    off, on = entries(values)
    return where(
        indexing.one_hot(indexing.from_start(indices.to("int64"), size), size, axis), on, off
    )


@converts("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    columns = _columns(indices)
    places = [*[positions(columns[0], a) for a in range(batch_dims)], *columns]
    return indexing.take_points(x, _checked_points(x, places))


def _checked_points(x: Value, columns: list[Value]) -> list[Value]:
    if indexing.known_flat(x, columns):
        return columns
    return [checked(x, column, axis) for axis, column in enumerate(columns)]


def _columns(indices: Value) -> list[Value]:
    match indices.origin:
        case ("permute", Value(origin=("nonzero", flat, shape, 0)), _):  # That is, `x[mask]`.
            return indexing.unravel(flat, shape)
    if not isinstance(indices.shape[-1], int):
        raise Unsupported("has indices whose last size is symbolic")
    return [select(indices, -1, column) for column in range(indices.shape[-1])]


@converts("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return indexing.put_points(
        x, _checked_points(x, _columns(indices)), updates, choice("reduction", reduction, _COMBINE)
    )


@converts("ScatterElements", "Scatter")
def _scatter(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    combine = choice("reduction", reduction, _COMBINE)
    return indexing.scatter(x, checked(x, indices, axis), updates, axis, combine)


@converts("TensorScatter")
def _tensor_scatter(
    past: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    if mode == "linear" and cache.is_cache(past, axis):
        return cache.write_from(past, update, starts or 0)
    offset = positions(past, axis) - (along(starts, 0, past.rank) if starts else 0)
    if one_of("mode", mode, "linear", "circular") == "circular":
        offset = offset % past.shape[axis]
    else:
        last = past.shape[axis] - update.shape[axis]
        problem = f"writes from place {NUMBER}, but its rows fit only from 0 to {NUMBER}"
        require(0, last, problem, 0, last)
        if starts:
            faults.check_between(starts, last, problem)
    moved = indexing.gather(update, movement.expand(offset, past.shape) % update.shape[axis], axis)
    return where((offset >= 0) & (offset < update.shape[axis]), moved, past)


@converts("Compress")
def _compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (flatten(x), 0) if axis is None else (x, axis)
    # A condition that is longer than the axis is cut off.
    flags = movement.narrow(flatten(condition), 0, 0, dims.minimum(condition.size, x.shape[axis]))
    return indexing.take(x, ordering.true_positions(flags), axis)


@converts("ReverseSequence")
def _reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    indexing.check_lengths(lengths, x.shape[time_axis])
    time, ends = positions(x, time_axis), along(lengths, batch_axis, x.rank)
    return indexing.gather(
        x, movement.expand(where(time < ends, ends - 1 - time, time), x.shape), time_axis
    )


@converts("TopK")
def _top_k(
    x: Value,
    given: Value | None = None,
    *,
    axis: int = -1,
    k: int = 1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Value, ...]:
    # A sorted result is also a valid unsorted one.
    count, size = read_sizes(given)[0] if given else k, x.shape[axis]
    require(count, size, f"wants the top {NUMBER} of only {NUMBER}", count, size)
    return tuple(top_k(x, count, axis, bool(largest)))


@converts("NonMaxSuppression")
def _non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    a, b = movement.chunk(boxes, 2, 2)
    corners = [a - b / 2, a + b / 2] if center_point_box else [minimum(a, b), maximum(a, b)]
    return ordering.suppress_overlaps(
        concat(corners, 2), scores, limit or constant(0), overlap or constant(0.0), threshold
    )


@converts("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    block, rest = [blocksize] * 2, channels // blocksize**2
    parts, order = choice(
        "mode",
        mode,
        {"DCR": ([*block, rest], [0, 3, 4, 1, 5, 2]), "CRD": ([rest, *block], [0, 1, 4, 2, 5, 3])},
    )
    moved = permute(reshape(x, [batch, *parts, height, width]), order)
    return reshape(moved, [batch, rest, height * blocksize, width * blocksize])


@converts("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    order = choice("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    blocks = reshape(
        x, [batch, channels, height // blocksize, blocksize, width // blocksize, blocksize]
    )
    return flatten(permute(blocks, order), 1, 4)
