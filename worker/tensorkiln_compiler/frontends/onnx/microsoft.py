"""The fused operators that ONNX Runtime's optimizers leave in a saved model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln_compiler.frontends.graph import dims, reductions, windows
from tensorkiln_compiler.frontends.graph.elementwise import unary
from tensorkiln_compiler.frontends.graph.indexing import check_range, take
from tensorkiln_compiler.frontends.graph.movement import (
    chunk,
    cut,
    full,
    move_axis,
    reshape,
    swap_axes,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.reductions import matmul, reduce
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.frontends.onnx.arithmetic import gemm
from tensorkiln_compiler.frontends.onnx.layers import SLIDING, conv, sliding
from tensorkiln_compiler.frontends.onnx.table import (
    CONVERTERS,
    OnnxNode,
    convert_all,
    converts,
    one_of,
)

Maybe = Value | None
# Those that ONNX Runtime fuses into a product or a convolution.
_ACTIVATIONS = (
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu",
    "ScaledTanh", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
)  # fmt: skip


def _activate(x: Value, name: str, parameters: Mapping[str, float | None]) -> Value:
    if not one_of("activation", name, "", *_ACTIVATIONS):
        return x
    converter = CONVERTERS[name]
    given = {key: parameters.get(key) for key in converter.keywords}
    return converter.function(x, **{k: value for k, value in given.items() if value is not None})


def total_of(*terms: Maybe) -> Value:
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
    total = total_of(conv(x, weight, bias, **rest), residual)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    return _activate(total, activation, dict(zip(names, activation_params, strict=False)))


def channels_first(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return move_axis(function(move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


@converts("com.microsoft::NhwcConv", passes_on=(*SLIDING, "group"))
def _channels_last_conv(x: Value, weight: Value, bias: Maybe = None, **rest: Any) -> Value:
    return channels_first(lambda image: conv(image, move_axis(weight, -1, 1), bias, **rest), x, 1)


@converts("com.microsoft::NhwcMaxPool", passes_on=SLIDING)
def _channels_last_max_pool(x: Value, *, ceil_mode: int = 0, **rest: Any) -> Value:
    found = sliding(x.shape[1:-1], **rest)
    return channels_first(lambda image: windows.max_pool(image, found, bool(ceil_mode)), x, 1)


@converts("com.microsoft::FusedGemm", passes_on=("alpha", "beta", "transA", "transB"))
def _fused_gemm(
    *operands: Any,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **rest: Any,
) -> Value:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activate(gemm(*operands, **rest), activation, parameters)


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


def _with_sum(result: Value, total: Value, node: OnnxNode) -> tuple[Any, ...]:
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
    node: OnnxNode,
) -> tuple[Any, ...]:
    total = total_of(x, bias, skip)
    return _with_sum(reductions.layer_norm(total, -1, scale, shift, epsilon), total, node)


@converts("com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Value,
    skip: Value,
    scale: Value,
    bias: Maybe = None,
    *,
    epsilon: float = 1e-12,
    node: OnnxNode,
) -> tuple[Any, ...]:
    total = total_of(x, bias, skip)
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
    for table, rows in ((words, ids), (places, positions), (kinds, segments)):
        if table and rows:
            check_range(rows, table.shape[0], wraps=False)
    placed = take(places, positions, 0) if positions else cut(places, 0, 0, ids.shape[1])
    total = total_of(take(words, ids, 0), placed, kinds and segments and take(kinds, segments, 0))
    lengths = reduce("sum", mask.to("int32"), [1]) if mask else full(ids.shape[:1], 0, "int32")
    return reductions.layer_norm(total, -1, scale, shift, epsilon), lengths, total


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
    result = channels_first(
        lambda image: reductions.group_norm(image, groups, scale, shift, epsilon), x, channels_last
    )
    return unary("silu", result) if activation else result


@converts(
    "com.microsoft::SkipGroupNorm",
    passes_on=("activation", "epsilon", "groups"),
    only={"channels_last": 1},
)
def _skip_group_norm(
    x: Value, scale: Value, shift: Value, skip: Value, bias: Maybe = None, **rest: Any
) -> tuple[Value, Value]:
    total = total_of(x, unsqueeze(skip, 1, 2) if skip.rank == 2 else skip, bias)
    return _group_norm(total, scale, shift, **rest), total


@converts("com.microsoft::BiasSoftmax")
def _bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """Each row of the bias serves neighbouring rows of `x`, or else every so many."""
    width = dims.product(x.shape[x.axis(axis) :])
    rows = bias.size // width
    own, given = ([rows, -1], [rows, 1]) if is_inner_broadcast else ([-1, rows], [1, rows])
    total = reshape(x, [*own, width]) + reshape(bias, [*given, width])
    return reshape(reductions.softmax(total, -1), x.shape)


@converts("com.microsoft::BiasSplitGelu")
def _bias_split_gelu(x: Value, bias: Value) -> Value:
    values, gates = chunk(x + bias, -1, 2)
    return values * unary("gelu", gates)


convert_all(
    {
        "Gelu": lambda x: unary("gelu", x),
        "BiasGelu": lambda x, bias: unary("gelu", x + bias),
        "FastGelu": lambda x, bias=None: unary("gelu_tanh", total_of(x, bias)),
        "GemmFastGelu": lambda x, w, bias=None: unary("gelu_tanh", total_of(matmul(x, w), bias)),
        "QuickGelu": lambda x, *, alpha=1.702: x * unary("sigmoid", x * alpha),
        "BiasAdd": lambda x, bias, skip: x + bias + skip,
    },
    "com.microsoft",
)
