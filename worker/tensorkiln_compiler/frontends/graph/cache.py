"""Writes a language model's new keys and values into its cache, in place.

With `kv_cache`, the importer lists each input that is part of the cache in `GraphBuilder.caches`.
The converters of the operators that exporters update a cache with ask `is_cache` first.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import faults
from tensorkiln_compiler.frontends.graph.builder import current, tensor_type
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import where
from tensorkiln_compiler.frontends.graph.kernels import (
    KernelWriter,
    as_expr,
    compute,
    finished_kernel,
)
from tensorkiln_compiler.frontends.graph.movement import concat, iota, reshape
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.frontends.graph.wrapping import wrap
from tensorkiln_compiler.ir.host_calls import NUMBER
from tensorkiln_compiler.operators.cache import FIRST_ROWS

LENGTH_AXIS = 2


def is_cache(x: Value | None, axis: int = LENGTH_AXIS) -> bool:
    return x is not None and x in current().caches and x.axis(axis) == LENGTH_AXIS


def room_of(past: Value) -> Dim:
    return current().caches[past].tensor.shape[LENGTH_AXIS]


def first_rows(cache: Value, length: Dim) -> Value:
    """A cache as a model sees it that lets it grow. Attention reads these rows where they are."""
    shape = [*cache.shape[:LENGTH_AXIS], length, cache.shape[-1]]
    return compute(FIRST_ROWS, shape, lambda index, rows: rows(*index), cache)


def join(parts: Sequence[Value], axis: int) -> Value:
    """`concat`, which writes the new rows after the old where the first part is a cache."""
    if len(parts) != 2 or not is_cache(parts[0], axis):
        return concat(parts, axis)
    past, rows = parts
    held, count = past.shape[LENGTH_AXIS], rows.shape[LENGTH_AXIS]
    if not current().caches[past].grows:
        raise Unsupported("makes a cache longer, but no `attention_mask` says how long it is")
    whole = write_from(past, rows, held)
    present = current().caches[past].present = first_rows(whole, held + count)
    return present


def write_from(past: Value, rows: Value, start: Value | Dim) -> Value:
    memo, count = current().memo, rows.shape[LENGTH_AXIS]
    if ("places", start, count) not in memo:
        first = reshape(start.to("int64"), [-1, 1]) if isinstance(start, Value) else start
        memo["places", start, count] = reshape(iota(count), [1, count]) + first
    return write(past, rows, memo["places", start, count])


def scattered_places(index: Value, rows: Value) -> Value | None:
    """For `write`, if a scatter's index is the same for all heads and columns of each row."""
    kind, *sources = index.origin or (None,)
    if kind != "expand" or index.shape != rows.shape:
        return None
    (places,) = sources
    is_by_row = places.rank == 4 and places.shape[1:] == (1, rows.shape[LENGTH_AXIS], 1)
    return places if is_by_row else None


def write(past: Value, rows: Value, places: Value) -> Value:
    """Gives the whole cache. `places` has a row for each text, or is one text's. If a place lies
    outside the cache, the call fails and writes nothing."""
    graph = current()
    slot = graph.caches[past]
    if slot.written is not None or not graph.is_outermost:
        raise Unsupported("writes a cache a second time, or in a branch or a loop")
    cache, writer = slot.tensor, KernelWriter("write_cache")
    places = _checked(places, cache.shape[LENGTH_AXIS])
    if places.shape[0] != cache.shape[0]:
        raise Unsupported("writes all texts at the same positions, so `kv_cache.batch` must be 1")
    rows = conform(rows.to(cache.dtype), [*cache.shape[:2], places.shape[1], cache.shape[-1]])
    tensors = [cache, rows, places]
    kernel = TeamKernel(writer, graph.on_gpu)
    graph.bound_to_threads |= graph.on_gpu
    buffers = [tirx.decl_buffer(writer.shape(t.shape), t.dtype, "x", layout=None) for t in tensors]
    _copy_rows(kernel, *[Array(kernel, b, t.dtype) for b, t in zip(buffers, tensors, strict=True)])
    scalars = writer.scalars(tensors)
    func = graph.blocks.add_func(finished_kernel([*buffers, *scalars], kernel.body()), writer.name)
    arguments = [*map(as_expr, tensors), *writer.passed(tensors)]
    call = relax.call_tir_inplace(func, arguments, [0], tensor_type(cache.shape, cache.dtype))
    slot.written = wrap(graph.bind(call), cache.shape)
    slot.present = slot.written.to(past.dtype)
    return slot.present


def _checked(places: Value, length: Dim) -> Value:
    """The places as `[texts, rows]`, or -1 for each if any is out of range."""
    memo = current().memo
    if ("cache_places", places) not in memo:
        texts = [places.shape[0]] if places.rank > 1 else []
        wide = reshape(places, [*texts, -1]).to("int64")
        problem = f"writes at position {NUMBER}, but the cache has only those from 0 to {NUMBER}"
        faults.check_between(wide, length - 1, problem)
        outside = reduce("max", ((wide < 0) | (wide >= length)).to("int32"), range(wide.rank), True)
        memo["cache_places", places] = reshape(
            where(outside.equals(0), wide, -1), [*(texts or [1]), -1]
        )
    return memo["cache_places", places]


def _copy_rows(kernel: TeamKernel, cache: Array, rows: Array, places: Array) -> None:
    texts, heads, count, depth = rows.shape
    if kernel.on_gpu:
        with kernel.each(texts * heads * count * depth) as item:
            outer, row, column = item // depth // count, item // depth % count, item % depth
            text, head = outer // heads, outer % heads
            with kernel.when(places[text, row] >= 0):
                cache[text, head, places[text, row], column] = rows[text, head, row, column]
        return
    # One token's rows are copied sooner than another thread wakes.
    with (
        kernel.serial(texts) as text,
        kernel.serial(heads) as head,
        kernel.serial(count) as row,
        kernel.when(places[text, row] >= 0),
        kernel.serial(depth) as column,
    ):
        cache[text, head, places[text, row], column] = rows[text, head, row, column]
