"""The fused operators that ONNX Runtime's optimizers leave in a saved model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln_compiler.frontends.graph import attention, reductions
from tensorkiln_compiler.frontends.graph.attention import merge_heads, split_heads
from tensorkiln_compiler.frontends.graph.elementwise import (
    clip,
    hard_sigmoid,
    leaky_relu,
    unary,
    where,
)
from tensorkiln_compiler.frontends.graph.indexing import take
from tensorkiln_compiler.frontends.graph.movement import (
    chunk,
    concat,
    cut,
    full,
    iota,
    move_axis,
    reshape,
    select,
    split,
    stack,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import matmul, reduce
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.frontends.onnx.arithmetic import gemm
from tensorkiln_compiler.frontends.onnx.layers import SLIDING, conv
from tensorkiln_compiler.frontends.onnx.table import Node, choice, convert_all, converts

Maybe = Value | None
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x, *_: x,
    "Relu": lambda x, *_: unary("relu", x),
    "Tanh": lambda x, *_: unary("tanh", x),
    "Sigmoid": lambda x, *_: unary("sigmoid", x),
    "LeakyRelu": lambda x, alpha, *_: leaky_relu(x, alpha),
    "HardSigmoid": hard_sigmoid,
    "Clip": clip,
}


def _total(*terms: Maybe) -> Value:
    first, *others = (term for term in terms if term)
    return sum(others, first)


@converts("com.microsoft::FusedConv", passes_on=(*SLIDING, "group"))
def _fused_conv(
    x: Value,
    weight: Value,
    bias: Maybe = None,
    residual: Maybe = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **rest: Any,
) -> Value:
    total = _total(conv(x, weight, bias, **rest), residual)
    return choice("activation", activation, _ACTIVATIONS)(total, *activation_params)


@converts("com.microsoft::FusedGemm", passes_on=("alpha", "beta", "transA", "transB"))
def _fused_gemm(
    *operands: Any,
    activation: str = "",
    activation_alpha: float = 0.01,
    activation_beta: float = 0.5,
    **rest: Any,
) -> Value:
    return choice("activation", activation, _ACTIVATIONS)(
        gemm(*operands, **rest), activation_alpha, activation_beta
    )


@converts("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def _fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = move_axis(a, 0, -2) if transBatchA else a, move_axis(b, 0, -2) if transBatchB else b
    return matmul(swap_axes(a) if transA else a, swap_axes(b) if transB else b) * alpha


def _with_sum(result: Value, total: Value, node: Node) -> tuple[Any, ...]:
    if node.wants(1) or node.wants(2):
        raise Unsupported("gives its mean or deviation, which only training needs")
    return result, None, None, total


@converts("com.microsoft::SkipLayerNormalization")
def _skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Maybe = None,
    bias: Maybe = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> tuple[Any, ...]:
    total = _total(x, bias, skip)
    return _with_sum(reductions.layer_norm(total, -1, scale, shift, epsilon), total, node)


@converts("com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Maybe = None, *, epsilon: float = 1e-12, node: Node
) -> tuple[Any, ...]:
    total = _total(x, bias, skip)
    return _with_sum(reductions.rms_norm(total, -1, scale, epsilon), total, node)


@converts("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segments: Maybe,
    words: Value,
    places: Value,
    kinds: Maybe,
    scale: Value,
    shift: Value,
    mask: Maybe = None,
    positions: Maybe = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    placed = take(places, positions, 0) if positions else cut(places, 0, 0, ids.shape[1])
    total = _total(take(words, ids, 0), placed, kinds and segments and take(kinds, segments, 0))
    lengths = reduce("sum", mask.to("int32"), [1]) if mask else full(ids.shape[:1], 0, "int32")
    return reductions.layer_norm(total, -1, scale, shift, epsilon), lengths, total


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
        concat([old, new], 2) if old else new for old, new in zip(past, heads[1:], strict=True)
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
)
def _attention(
    x: Value, weight: Value, bias: Maybe = None, *others: Maybe, **rest: Any
) -> tuple[Value, Value]:
    return packed_attention(_total(matmul(x, weight), bias), *others, **rest)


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
    cache = [past and select(past, 0, side) for side in range(2)]
    result, key, value = _attend(
        heads, cache, mask, extra, unidirectional, scale, mask_filter_value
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
    if key is None or value is None:
        raise Unsupported("has its keys or values packed into another input")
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


@converts("com.microsoft::RotaryEmbedding")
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
    cos, sin = (unsqueeze(take(table, positions, 0), 1) for table in (cos, sin))
    turned = attention.rotate(heads, cos, sin, bool(interleaved))
    return turned if x.rank == 4 else merge_heads(turned)


@converts("com.microsoft::GroupNorm")
def _group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    axis = -1 if channels_last else 1
    result = move_axis(
        reductions.group_norm(move_axis(x, axis, 1), groups, scale, shift, epsilon), 1, axis
    )
    return unary("silu", result) if activation else result


@converts("com.microsoft::BiasSplitGelu")
def _bias_split_gelu(x: Value, bias: Value) -> Value:
    values, gates = chunk(x + bias, -1, 2)
    return values * unary("gelu", gates)


convert_all(
    {
        "Gelu": lambda x: unary("gelu", x),
        "BiasGelu": lambda x, bias: unary("gelu", x + bias),
        "FastGelu": lambda x, bias=None: unary("gelu_tanh", _total(x, bias)),
        "QuickGelu": lambda x, *, alpha=1.702: x * unary("sigmoid", x * alpha),
        "BiasAdd": lambda x, bias, skip: x + bias + skip,
    },
    "com.microsoft",
)
