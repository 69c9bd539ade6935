"""Operations that make, reshape, cut and join tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.broadcasting import broadcast_shape, fit
from tensorkiln_compiler.frontends.graph.builder import current, shape_expr
from tensorkiln_compiler.frontends.graph.calls import conform, emit
from tensorkiln_compiler.frontends.graph.constraints import require, unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip, unary, where
from tensorkiln_compiler.frontends.graph.kernels import compute
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.value import (
    Invalid,
    Operand,
    Value,
    as_value,
    constant,
    derived,
    exact_entries,
    is_static,
    may_fold,
)
from tensorkiln_compiler.ir.host_calls import NUMBER

OUT_OF_RANGE = f"has the index {NUMBER}, which is out of range for a size of {NUMBER}"


def replaced(items: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    return [*items[:axis], *new, *items[axis + 1 :]]


def fold(x: Value, function: Callable[[np.ndarray], Any]) -> Value:
    """Moves the entries of a value that is known at compile time."""
    assert x.data is not None
    return constant(np.asarray(function(x.data), x.data.dtype), x.dtype)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1."""
    shape = list(shape)
    if shape.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in shape):
        raise Invalid(f"{shape} is not a shape")
    if -1 in shape:
        others = dims.product(size for size in shape if size != -1)
        if others == 0:
            raise Invalid(f"the size of -1 in {shape} is ambiguous")
        shape[shape.index(-1)] = x.size // others
    if x.shape == tuple(shape):
        return x
    if is_static([*x.shape, *shape]):
        if x.size != dims.product(shape):
            raise Invalid(f"{x} cannot be reshaped to {shape}")
        if x.data is not None:
            return derived(fold(x, lambda data: data.reshape(shape)), "reshape", x)
    if x.origin[:1] == ("reshape",):
        return reshape(x.origin[1], shape)
    if x.size != dims.product(shape):
        # Checked at run time, or a size that the model cannot take would read out of bounds.
        unify(x.size, dims.product(shape))
        flat = conform(emit(relax.op.reshape, x, shape_expr([x.size])), [dims.product(shape)])
        return reshape(flat, shape)
    result = emit(relax.op.reshape, x, shape_expr(shape))
    result.origin = ("reshape", x)
    return result


def flatten(x: Value, start: int = 0, stop: int | None = None) -> Value:
    stop = x.rank if stop is None else stop
    return reshape(x, [*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]])


def unsqueeze(x: Value, *axes: int) -> Value:
    shape = list(x.shape)
    for axis in sorted(x.axis(axis, len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Value, *axes: int) -> Value:
    dropped = {x.axis(axis) for axis in axes}
    x = conform(x, [unify(s, 1) if i in dropped else s for i, s in enumerate(x.shape)])
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return reshape(x, [x.size, *[1] * (rank - axis - 1)]) if x.size != 1 else reshape(x, [])


def permute(x: Value, axes: Sequence[int]) -> Value:
    order = [x.axis(axis) for axis in axes]
    if sorted(order) != list(range(x.rank)):
        raise Invalid(f"{list(axes)} is not a permutation of the axes of {x}")
    if order == sorted(order):
        return x
    if x.data is not None:
        return derived(fold(x, lambda data: data.transpose(order)), "permute", x, order)
    if x.origin[:1] == ("permute",):
        return permute(x.origin[1], [x.origin[2][axis] for axis in order])
    result = emit(relax.op.permute_dims, x, order)
    result.origin = ("permute", x, order)
    return result


def swap_axes(x: Value, a: int = -1, b: int = -2) -> Value:
    if x.rank < 2:
        return x
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return permute(x, order)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(x.axis(target), order.pop(x.axis(source)))
    return permute(x, order)


def expand(x: Value, shape: Sequence[Dim]) -> Value:
    """Broadcasts the value and the shape together."""
    shape = broadcast_shape([x.shape, shape], stretch=True)
    if x.shape == shape:
        return x
    if may_fold(shape, x) and (x.is_constant or dims.at_most(dims.product(shape), 64)):
        return fold(x, lambda data: np.broadcast_to(data, shape))  # type: ignore[arg-type]
    x = fit(x, shape)
    if x.size == dims.product(shape) and x.shape == shape[len(shape) - x.rank :]:
        return reshape(x, shape)
    result = emit(relax.op.broadcast_to, x, shape_expr(shape))
    result.origin = ("expand", x)
    return result


def full(shape: Sequence[Dim], fill: Operand, dtype: str) -> Value:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise Invalid(f"{list(shape)} is not a shape")
    return expand(reshape(as_value(fill, dtype).to(dtype), []), shape)


def iota(length: Dim) -> Value:
    """0, 1, 2, ... as int64."""
    if may_fold([length]):
        return constant(np.arange(length, dtype=np.int64))  # type: ignore[arg-type]
    memo = current().memo
    if ("iota", length) not in memo:
        memo["iota", length] = compute("arange", [length], lambda index: index[0])
        memo["iota", length].origin = ("iota", length)
    return memo["iota", length]


def positions(x: Value, axis: int) -> Value:
    """Each element's index along an axis, shaped to broadcast against the tensor."""
    axis = x.axis(axis)
    return reshape(iota(x.shape[axis]), [x.shape[axis], *[1] * (x.rank - axis - 1)])


def concat(parts: Sequence[Value], axis: int) -> Value:
    # Exporters pad lists of parts with empty vectors, whatever the rank of the others.
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]
    axis = parts[0].axis(axis)
    if len({(part.rank, part.dtype) for part in parts}) > 1 or parts[0].rank == 0:
        raise Invalid(f"{list(parts)} cannot be joined")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    columns = zip(*[replaced(part.shape, axis, 0) for part in parts], strict=True)
    shape = [reduce(unify, column) for column in columns]
    if all(part.is_constant for part in parts):
        return constant(np.concatenate([part.array() for part in parts], axis))
    known = [exact_entries(part) for part in parts]
    if all(entries is not None for entries in known):
        return constant(np.concatenate(known, axis), parts[0].dtype)  # type: ignore[arg-type]
    fitted = [conform(part, replaced(shape, axis, part.shape[axis])) for part in parts]
    result = emit(relax.op.concat, fitted, axis)
    if (
        result.rank == 1
        and not result.is_float
        and dims.at_most(result.size, 16)
        and is_static(result.shape)
    ):
        result.entries = [
            entry
            for part, entries in zip(parts, known, strict=True)
            for entry in (entries if entries is not None else part.entries or [None] * part.size)  # type: ignore[operator]
        ]
    return result


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def narrow(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """`length` elements from `start`, all of which must exist."""
    axis = x.axis(axis)
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    if isinstance(length, int) and length < 0:
        raise Invalid(f"a slice of {x} has a length of {length}")
    if isinstance(start, int) and isinstance(length, int):
        stop = start + length * step
        if x.data is not None:
            cut = slice(start, stop if stop >= 0 else None, step) if length else slice(0)
            return fold(x, lambda data: data[(*[slice(None)] * axis, cut)])
        if step > 0 and length and isinstance(x.shape[axis], int):
            stop -= step - 1
            return emit(relax.op.strided_slice, x, [axis], [start], [stop], [step], True)
    result = compute(
        "slice",
        replaced(x.shape, axis, length),
        lambda i, data, first: data(*replaced(i, axis, first + i[axis] * step)),
        x,
        start,
    )
    result.origin = ("slice", x)
    return result


def select(x: Value, axis: int, index: Dim) -> Value:
    size = x.shape[axis]
    for lesser, greater in ((-size, index), (index + 1, size)):
        require(lesser, greater, OUT_OF_RANGE, index, size)
    if dims.at_most(size, index) or dims.at_most(index, -size - 1):  # In a branch, if it is taken.
        return full(replaced(x.shape, x.axis(axis)), 0, x.dtype)
    return squeeze(narrow(x, axis, index + dims.less(index, 0) * size, 1), axis)


def slice_bounds(
    size: Dim, start: Operand | None, stop: Operand | None, step: int
) -> tuple[Dim, Dim]:
    """Python's rules for a slice, as its first index and its length."""
    if step == 0:
        raise Invalid("the step of a slice is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(index: Operand | None, default: Dim) -> Value:
        value = as_value(default if index is None else index, "int64").to("int64")
        if value.scalar is not None and abs(value.scalar) > dims.LARGEST:
            return constant(high if value.scalar > 0 else low)
        return value if index is None else clip(where(value < 0, value + size, value), low, high)

    first, last = place(start, low if step > 0 else high), place(stop, high if step > 0 else low)
    span = last - first if step > 0 else first - last
    length = clip((span + (abs(step) - 1)) // abs(step), 0, None)
    return read_sizes(clip(first, 0, None))[0], read_sizes(length)[0]


def cut(x: Value, axis: int, start: Operand | None, stop: Operand | None, step: int = 1) -> Value:
    return narrow(x, axis, *slice_bounds(x.shape[x.axis(axis)], start, stop, step), step)


def split(x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    axis = x.axis(axis)
    x = conform(x, replaced(x.shape, axis, unify(x.shape[axis], sum(lengths))))
    return [narrow(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


def chunk(x: Value, axis: int, count: int) -> list[Value]:
    """Equal parts, but for a shorter last one."""
    size = x.shape[x.axis(axis)]
    each = dims.ceildiv(size, count)
    ends = [dims.minimum(each * (i + 1), size) for i in range(count - 1)] + [size]
    return split(x, axis, [end - start for start, end in zip([0, *ends], ends, strict=False)])


def flip(x: Value, axis: int) -> Value:
    size = x.shape[x.axis(axis)]
    return narrow(x, axis, size - 1, size, -1)


def roll(x: Value, axis: int, shift: Dim) -> Value:
    axis = x.axis(axis)
    size = x.shape[axis]
    kept = -shift if dims.at_most(shift, 0) else size - shift
    if not (dims.at_most(0, kept) and dims.at_most(kept, size)):
        kept = -shift % dims.maximum(size, 1)
    return concat([narrow(x, axis, kept, size - kept), narrow(x, axis, 0, kept)], axis)


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    x = reshape(x, [*[1] * (len(repeats) - x.rank), *x.shape])
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    if all(1 in pair for pair in zip(x.shape, repeats, strict=True)):
        return expand(x, shape)
    if may_fold(shape, x):
        return fold(x, lambda data: np.tile(data, repeats))  # type: ignore[arg-type]
    return compute(
        "tile",
        shape,
        lambda index, data: data(*[i % size for i, size in zip(index, data.shape, strict=True)]),
        x,
    )


def _reflect(i: tirx.Expr, size: tirx.Expr) -> tirx.Expr:
    period = tirx.max(2 * (size - 1), 1)
    return tirx.min(i % period, period - i % period)


_EDGES: dict[str, Callable[[Any, Any], Any]] = {
    "edge": lambda i, size: tirx.max(tirx.min(i, size - 1), 0),
    "wrap": lambda i, size: i % size,
    "reflect": _reflect,
}


def pad(
    x: Value, widths: Sequence[tuple[Dim, Dim]], mode: str = "constant", fill: Operand = 0
) -> Value:
    """`widths` is for the last axes. A negative width crops."""
    widths = [*[(0, 0)] * (x.rank - len(widths)), *widths]
    for axis, pair in enumerate(widths):
        before, after = (-width if dims.at_most(width, 0) else 0 for width in pair)
        before = dims.minimum(before, x.shape[axis])
        after = dims.minimum(after, x.shape[axis] - before)
        x = narrow(x, axis, before, x.shape[axis] - before - after)
        widths[axis] = (pair[0] + before, pair[1] + after)
    if all(pair == (0, 0) for pair in widths):
        return x
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    filler = reshape(as_value(fill, x.dtype).to(x.dtype), [])
    flat = [width for pair in widths for width in pair]
    if mode == "constant" and x.size == 0:
        return expand(filler, shape)
    if mode == "constant" and filler.scalar == 0 and is_static(flat) and x.is_float:
        if x.is_constant:
            return fold(x, lambda data: np.pad(data, widths))  # type: ignore[arg-type]
        result = emit(relax.op.nn.pad, x, tuple(flat))
        result.origin = ("pad", x, widths)
        return result
    padded = [axis for axis, pair in enumerate(widths) if pair != (0, 0)]

    def element(index: list[Any], data: Any, outside: Any, offsets: list[Any]) -> tirx.Expr:
        source = [i - offset for i, offset in zip(index, offsets, strict=True)]
        if mode == "constant":
            inside = [tirx.all(source[a] >= 0, source[a] < data.shape[a]) for a in padded]
            return tirx.if_then_else(tirx.all(*inside), data(*source), outside())
        for axis in padded:
            source[axis] = _EDGES[mode](source[axis], data.shape[axis])
        return data(*source)

    return compute("pad", shape, element, x, filler if mode == "constant" else None, flat[::2])


def triangle(x: Value, diagonal: Operand, upper: bool) -> Value:
    offset = positions(x, -1) - positions(x, -2)
    return where(offset >= diagonal if upper else offset <= diagonal, x, 0)


def arange(start: Value, stop: Value, step: Value) -> Value:
    """From three scalars of one type."""
    if start.is_float:
        count = unary("ceil", (stop.to("float64") - start.to("float64")) / step.to("float64"))
    else:
        count = -((start - stop) // step)
    (length,) = read_sizes(clip(count.to("int64"), 0, None))
    return iota(length).to(start.dtype) * step + start
