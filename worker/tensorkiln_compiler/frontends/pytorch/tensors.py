"""ATen's operators that reshape, cut, join and pad tensors."""

from __future__ import annotations

from typing import Any

from tensorkiln_compiler.frontends.graph import dims, indexing, movement, signal
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import bit_cast
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    concat,
    expand,
    flatten,
    iota,
    move_axis,
    permute,
    reshape,
    select,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_signed
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.table import convert_all, converts
from tensorkiln_compiler.ir.host_calls import NUMBER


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


def _roll(x: Value, shifts: list[Dim], axes: list[int] | None) -> Value:
    if not axes:
        return reshape(_roll(flatten(x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = movement.roll(x, axis, shift)
    return x


def _pad(x: Value, amounts: list[Dim], mode: str = "constant", fill: Any = None) -> Value:
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    for size, pair in zip(x.shape[::-1], widths[::-1], strict=False):
        for width in pair if mode in ("reflect", "circular") else ():
            problem = f"pads a size of {NUMBER} by {NUMBER}, which is too much"
            require(width + (mode == "reflect"), size, problem, size, width)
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
        "roll": _roll,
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


@converts("_local_scalar_dense item")
def _item(x: Value) -> Value | Dim:
    return read_signed(x.to("int64"))[0] if "int" in x.dtype else reshape(x, [])


convert_all({"view.dtype": lambda x, _, *, out: bit_cast(x, out)})
convert_all(
    {"sym_size.int": lambda x, axis: x.shape[axis], "sym_numel": lambda x: x.size}, by_parts=True
)
