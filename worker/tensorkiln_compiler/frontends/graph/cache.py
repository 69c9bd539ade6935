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
from tensorkiln_compiler.frontends.graph.movement import concat, flatten, iota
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
    if past is current().caches[past].tensor:
        raise Unsupported("makes a cache longer, but no `attention_mask` says how long it is")
    whole = write_from(past, rows, held)
    present = current().caches[past].present = first_rows(whole, held + count)
    return present


def write_from(past: Value, rows: Value, start: Value | Dim) -> Value:
    memo, count = current().memo, rows.shape[LENGTH_AXIS]
    if ("places", start, count) not in memo:
        first = flatten(start).to("int64") if isinstance(start, Value) else start
        memo["places", start, count] = iota(count) + first
    return write(past, rows, memo["places", start, count])


def write(past: Value, rows: Value, places: Value) -> Value:
    """Gives the whole cache. If a place lies outside it, the call fails and writes nothing."""
    graph = current()
    slot = graph.caches[past]
    if slot.written is not None or not graph.is_outermost:
        raise Unsupported("writes a cache a second time, or in a branch or a loop")
    cache, writer = slot.tensor, KernelWriter("write_cache")
    rows = conform(rows.to(cache.dtype), [*cache.shape[:2], places.size, cache.shape[-1]])
    tensors = [cache, rows, _checked(places, cache.shape[LENGTH_AXIS])]
    kernel = TeamKernel(writer, graph.on_gpu)
    graph.bound_to_threads |= graph.on_gpu
    buffers = [tirx.decl_buffer(writer.shape(t.shape), t.dtype, "x", layout=None) for t in tensors]
    _copy_rows(kernel, *[Array(kernel, b, t.dtype) for b, t in zip(buffers, tensors, strict=True)])
    scalars = writer.scalars(tensors)
    func = graph.blocks.add_func(finished_kernel([*buffers, *scalars], kernel.body()), writer.name)
    arguments = [*map(as_expr, tensors), *writer.passed(tensors)]
    call = relax.call_tir_inplace(func, arguments, [0], tensor_type(cache.shape, cache.dtype))
    slot.written = slot.present = wrap(graph.bind(call), cache.shape)
    return slot.written


def _checked(places: Value, length: Dim) -> Value:
    """The places, or -1 for each if any is out of range."""
    memo = current().memo
    if ("cache_places", places) not in memo:
        flat = flatten(places).to("int64")
        problem = f"writes at position {NUMBER}, but the cache has only those from 0 to {NUMBER}"
        faults.check_between(flat, length - 1, problem)
        outside = reduce("max", ((flat < 0) | (flat >= length)).to("int32"), [0], True)
        memo["cache_places", places] = where(outside.equals(0), flat, -1)
    return memo["cache_places", places]


def _copy_rows(kernel: TeamKernel, cache: Array, rows: Array, places: Array) -> None:
    _, heads, count, depth = rows.shape
    if kernel.on_gpu:
        with kernel.each(heads * count * depth) as item:
            head, row, column = item // depth // count, item // depth % count, item % depth
            with kernel.when(places[row] >= 0):
                cache[0, head, places[row], column] = rows[0, head, row, column]
        return
    # One token's rows are copied sooner than another thread wakes.
    with (
        kernel.serial(heads) as head,
        kernel.serial(count) as row,
        kernel.when(places[row] >= 0),
        kernel.serial(depth) as column,
    ):
        cache[0, head, places[row], column] = rows[0, head, row, column]
