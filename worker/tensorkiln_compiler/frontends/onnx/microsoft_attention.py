"""ONNX Runtime's attention operators, with their caches and position encodings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln_compiler.frontends.graph import attention, cache, dims
from tensorkiln_compiler.frontends.graph.attention import merge_heads, split_heads
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.constraints import expect
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.elementwise import clip, maximum, minimum, where
from tensorkiln_compiler.frontends.graph.indexing import check_lengths, check_range, gather, take
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    chunk,
    concat,
    expand,
    flatten,
    full,
    iota,
    narrow,
    reshape,
    select,
    split,
    stack,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reading import read_sizes
from tensorkiln_compiler.frontends.graph.reductions import matmul, reduce
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.microsoft import Maybe, total_of
from tensorkiln_compiler.frontends.onnx.table import converts

PLAIN_ATTENTION = {"do_rotary": 0, "past_present_share_buffer": 0}


def _key_mask(mask: Value, batch: Any, keys: Any) -> Value:
    if mask.rank == 1 and mask.shape[0] == batch:
        mask = iota(keys) < unsqueeze(mask.to("int64"), 1)
    if mask.rank not in (2, 3):
        raise Unsupported(f"has a mask of {mask}; lengths, and masks of rank 2 or 3, are supported")
    return (unsqueeze(mask, 1, 2) if mask.rank == 2 else unsqueeze(mask, 1)).to("bool")


def _attend(
    heads: list[Value],
    past: Sequence[Maybe],
    mask: Maybe,
    bias: Maybe,
    causal: int,
    scale: float,
    fill: float,
) -> tuple[Value, Value, Value]:
    query = heads[0]
    key, value = (
        cache.join([old, new], 2) if old else new for old, new in zip(past, heads[1:], strict=True)
    )
    queries, keys = query.shape[2], key.shape[2]
    masks = [bias] if bias else []
    if mask:
        masks.append(where(_key_mask(mask, query.shape[0], keys), 0, fill, query.dtype))
    if causal:
        masks.append(attention.causal_mask(queries, keys, keys - queries))
    return merge_heads(attention.attend(query, key, value, masks, scale)), key, value


@converts(
    "com.microsoft::Attention",
    passes_on=("num_heads", "mask_filter_value", "qkv_hidden_sizes", "scale", "unidirectional"),
    only=PLAIN_ATTENTION,
)
def _attention(
    x: Value, weight: Value, bias: Maybe = None, *others: Maybe, **rest: Any
) -> tuple[Value, Value]:
    return packed_attention(total_of(matmul(x, weight), bias), *others, **rest)


def packed_attention(
    packed: Value,
    mask: Maybe = None,
    past: Maybe = None,
    extra: Maybe = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    parts = split(packed, 2, qkv_hidden_sizes) if qkv_hidden_sizes else chunk(packed, 2, 3)
    heads = [split_heads(part, num_heads) for part in parts]
    sides = [past and select(past, 0, side) for side in range(2)]
    result, key, value = _attend(
        heads, sides, mask, extra, unidirectional, scale, mask_filter_value
    )
    return result, stack([key, value], 0) if key.shape == value.shape else key


@converts("com.microsoft::MultiHeadAttention")
def _multi_head_attention(
    query: Value,
    key: Maybe = None,
    value: Maybe = None,
    bias: Maybe = None,
    mask: Maybe = None,
    extra: Maybe = None,
    past_key: Maybe = None,
    past_value: Maybe = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    if key is None:
        if query.rank != 5:
            raise Unsupported("has its keys and values packed into a query of rank 3")
        query, key, value = (flatten(select(query, 3, part), 2) for part in range(3))
    elif value is None:
        key, value = (flatten(select(key, 3, part), 2) for part in range(2))
    parts = [query, key, value]
    if bias:
        shifts = split(bias, 0, [query.shape[2], query.shape[2], bias.size - 2 * query.shape[2]])
        parts = [
            part + shift if part.rank == 3 else part
            for part, shift in zip(parts, shifts, strict=True)
        ]
    heads = [split_heads(part, num_heads) for part in parts]
    return _attend(
        heads, [past_key, past_value], mask, extra, unidirectional, scale, mask_filter_value
    )


@converts("com.microsoft::RotaryEmbedding", only={"is_packed_batching": 0, "scale": 1.0})
def _rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    # The tables' width already says what rotary_embedding_dim does.
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if positions.rank < 2:
        positions = unsqueeze(iota(heads.shape[2]) + reshape(positions, []), 0)
    check_range(positions, cos.shape[0], wraps=False)
    cos, sin = (unsqueeze(take(table, positions, 0), 1) for table in (cos, sin))
    turned = attention.rotate(heads, cos, sin, bool(interleaved))
    return turned if x.rank == 4 else merge_heads(turned)


def _appended(past: Maybe, new: Value, starts: Value, room: Dim) -> Value:
    """A cache of `room` places: each item's past up to its start, the new rows, then zeros."""
    offsets = along(iota(room), 2, 4) - starts
    rows = expand(clip(offsets, 0, new.shape[2] - 1), [*new.shape[:2], room, new.shape[3]])
    added = where(offsets < new.shape[2], gather(new, rows, 2), 0)
    if past is None:
        return added
    spare = full([*past.shape[:2], room - past.shape[2], past.shape[3]], 0, past.dtype)
    return where(offsets < 0, concat([past, spare], 2), added)


@converts(
    "com.microsoft::GroupQueryAttention",
    only={
        "causal": 1,
        "k_quant_type": b"NONE",
        "v_quant_type": b"NONE",
        "qk_output": 0,
        "sliding_window_cache": 0,
    },
)
def _group_query_attention(
    query: Value,
    key: Maybe,
    value: Maybe,
    past_key: Maybe,
    past_value: Maybe,
    last_places: Value,
    total: Value,
    cos: Maybe = None,
    sin: Maybe = None,
    positions: Maybe = None,
    bias: Maybe = None,
    sinks: Maybe = None,
    *others: Maybe,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    """The cache grows to `total` places, or keeps its size if it has room to spare."""
    if others:  # qk_norm_epsilon serves one of these.
        raise Unsupported("quantizes its cache, normalizes its heads or takes padded chunks")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        query, key, value = split(split_heads(query, sum(counts)), 1, counts)
    query, key, value = map(split_heads, (query, key, value), counts)
    length, in_place = query.shape[2], cache.is_cache(past_key) and cache.is_cache(past_value)
    if in_place:
        assert past_key
        room = cache.room_of(past_key)
    else:
        (longest,), held = read_sizes(total), past_key.shape[2] if past_key else 0
        expect(longest, held + length)
        room = dims.maximum(longest, held)

    # The layers share what they can, which with a cache in place is also their mask.
    memo = current().memo if in_place else {}
    if ("ends", last_places, length) not in memo:
        ends = reshape(last_places.to("int64") + 1, [-1, 1, 1, 1])
        check_lengths(ends, room)
        memo["ends", last_places, length] = ends, maximum(ends - length, 0)
    ends, starts = memo["ends", last_places, length]
    if do_rotary:
        assert cos and sin
        places = select(starts, 3, 0) + iota(length)
        if positions:  # In a first prompt, every item counts on from the very first position.
            counted = narrow(flatten(positions), 0, 0, 1) + iota(length)
            is_first = (reduce("max", ends, None) if in_place else constant(longest)).equals(length)
            places = unsqueeze(where(is_first, counted, positions), 1)
        check_range(places, cos.shape[0], wraps=False)
        cos, sin = take(cos, places, 0), take(sin, places, 0)
        query, key = (attention.rotate(x, cos, sin, bool(rotary_interleaved)) for x in (query, key))
    if in_place:
        assert past_key and past_value
        key, value = (
            cache.write_from(past_key, key, starts),
            cache.write_from(past_value, value, starts),
        )
    else:
        key, value = (
            _appended(past_key, key, starts, room),
            _appended(past_value, value, starts, room),
        )

    # The heads that share keys become further rows of one head, so the cache is not repeated.
    # The kernel for a cache in place shares them itself.
    group = 1 if in_place else num_heads // kv_num_heads

    def grouped(x: Value) -> Value:
        if in_place:
            return x
        spread = expand(x, [x.shape[0], num_heads, length, x.shape[3]])
        return reshape(spread, [x.shape[0], kv_num_heads, -1, x.shape[3]])

    if ("visible", ends, local_window_size) not in memo:
        rows = along(iota(group * length) % length, 2, 4)
        newest = minimum(rows + starts, ends - 1)  # Padding sees what the last real row does.
        visible = iota(room) <= newest
        if local_window_size >= 0:
            visible = visible & (iota(room) > newest - local_window_size)
        memo["visible", ends, local_window_size] = visible
    visible = memo["visible", ends, local_window_size]
    masks = [grouped(take(bias, minimum(iota(room), bias.shape[3] - 1), 3))] if bias else []
    if sinks is None and smooth_softmax == 1:
        sinks = full([num_heads], 0, query.dtype)
    sinks = sinks and grouped(reshape(sinks, [1, -1, 1, 1]))
    result = attention.attend(
        grouped(query), key, value, [*masks, visible], scale, softcap, sinks=sinks
    )
    return merge_heads(reshape(result, query.shape)), key, value
