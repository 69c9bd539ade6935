"""Quantized operators. Products are exact in 32-bit integers, as the standard defines them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln_compiler.frontends.graph import steps
from tensorkiln_compiler.frontends.graph.elementwise import (
    clip,
    leaky_relu,
    maximum,
    minimum,
    unary,
    where,
)
from tensorkiln_compiler.frontends.graph.indexing import take
from tensorkiln_compiler.frontends.graph.movement import (
    along,
    concat,
    flatten,
    iota,
    reshape,
    swap_axes,
)
from tensorkiln_compiler.frontends.graph.packed import can_pack, packed_product
from tensorkiln_compiler.frontends.graph.reductions import linear, matmul, reduce, softmax
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.layers import SLIDING, average_pool, conv
from tensorkiln_compiler.frontends.onnx.microsoft import channels_first, total_of
from tensorkiln_compiler.frontends.onnx.table import choice, convert_all, converts, dtype_of, one_of
from tensorkiln_compiler.ir.dtypes import DTYPES, FLOAT8
from tensorkiln_compiler.operators.packed import BlockWeights

Maybe = Value | None


def _spread(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each slice, or for each block."""
    if block and parameter.size != 1:
        return take(parameter, iota(x.shape[axis]) // block, axis)
    return along(parameter, x.axis(axis) if parameter.size != 1 else 0, x.rank)


def _zero_for(x: Value, zero: Maybe, axis: int, block: int = 0) -> Value:
    if zero is None:
        return constant(0, "int32")
    zero = zero.to("int32" if "int" in zero.dtype else "float32")
    return zero if zero.rank > 1 and not block else _spread(zero, x, axis, block)


def _centred(x: Value, zero: Maybe, axis: int, wide: str = "int32") -> Value:
    return x.to(wide) - _zero_for(x, zero, axis).to(wide)


@converts("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    factor = _spread(scale.to("float32"), x, axis, block_size)
    result = steps.dequantize(x, factor, _zero_for(x, zero, axis, block_size))
    return result.to(dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("QuantizeLinear", "com.microsoft::QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else "uint8"
    is_whole = "int" in dtype and (dtype in DTYPES or x.is_constant)
    if not is_whole and not (dtype == FLOAT8 and saturate):
        how = "" if saturate or "int" in dtype else " without saturation"
        raise Unsupported(f"quantizes to {dtype}{how}, which is supported only for stored weights")
    divides_in = dtype_of(precision) if precision else scale.dtype
    x, scale = x.to(divides_in), _spread(scale.to(divides_in), x, axis, block_size)
    if divides_in != "float32":
        x, scale = (x / scale).to("float32"), constant(1, "float32")
    return steps.quantize(x, scale, _zero_for(x, zero, axis, block_size), dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    low, high = minimum(reduce("min", x, None), 0), maximum(reduce("max", x, None), 0)
    scale = where(high.equals(low), 1, (high - low) / 255)
    zero = unary("round", clip(-low / scale, 0, 255)).to("int32").to("uint8")
    return quantize(x, scale, zero), scale, zero


@converts("MatMulInteger")
def _matmul_integer(a: Value, b: Value, a_zero: Maybe = None, b_zero: Maybe = None) -> Value:
    return matmul(
        _centred(a, a_zero, -2, wide="int16"), _centred(b, b_zero, -1, wide="int16"), "int32"
    )


@converts("ConvInteger", passes_on=(*SLIDING, "group"))
def _conv_integer(
    x: Value, w: Value, x_zero: Maybe = None, w_zero: Maybe = None, **rest: Any
) -> Value:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **rest)


def _requantize(total: Value, factor: Value, scale: Value, zero: Maybe) -> Value:
    scaled = total.to("float32") * (factor / scale.to("float32"))
    return quantize(scaled, constant(1, "float32"), zero)


@converts("QLinearMatMul")
def _qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    rows = a_scale if a_scale.rank > 1 else _spread(a_scale, a, -2)
    factor = rows.to("float32") * b_scale.to("float32")
    return _requantize(_matmul_integer(a, b, a_zero, b_zero), factor, scale, zero)


@converts("QLinearConv", "com.microsoft::QLinearConv", passes_on=(*SLIDING, "group"))
def _qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Maybe = None,
    *,
    channels_last: int = 0,
    **rest: Any,
) -> Value:
    def convolve(image: Value) -> Value:
        total = _conv_integer(image, w, x_zero, w_zero, **rest).to("float32")
        total = total + along(bias.to("float32"), 1, x.rank) if bias else total
        return _requantize(total, x_scale * along(w_scale, 1, x.rank), scale, zero)

    return channels_first(convolve, x, channels_last)


@converts("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Maybe = None,
    b_zero: Maybe = None,
    bias: Maybe = None,
) -> Value:
    total = _matmul_integer(a, b, a_zero, b_zero).to("float32")
    result = (total * (a_scale.widened() * b_scale.widened())).to(a_scale.dtype)
    return result + bias if bias else result


@converts("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Maybe = None, bias: Maybe = None
) -> Value:
    codes, scale, zero = _dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@converts("com.microsoft::QGemm")
def _qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Maybe = None,
    scale: Maybe = None,
    zero: Maybe = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    total = _matmul_integer(
        swap_axes(a) if transA else a, swap_axes(b) if transB else b, a_zero, b_zero
    )
    total, factor = total + c if c else total, a_scale * b_scale * alpha
    return _requantize(total, factor, scale, zero) if scale else total.to("float32") * factor


def unpack_bits(packed: Value, bits: int) -> np.ndarray:
    fields = packed.array("its weights")[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (fields & (2**bits - 1)).reshape(packed.shape[0], -1)


@converts("com.microsoft::MatMulNBits", only={"weight_prepacked": 0})
def _matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Maybe = None,
    groups: Maybe = None,
    bias: Maybe = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    # accuracy_level permits a runtime less precision than this, and demands nothing.
    bits = one_of("bits", bits, 2, 4, 8)
    codes, factors = unpack_bits(reshape(packed, [N, -1]), bits), scales.array("its scales")
    factors, centres = factors.reshape(N, -1), None
    if zeros:
        rows = reshape(zeros, [N, -1])
        centres = rows.array("its zero points") if rows.is_float else unpack_bits(rows, bits)
        centres = centres[:, : factors.shape[1]]
    is_whole = codes.shape[1] == factors.shape[1] * block_size and block_size * bits % 32 == 0
    if is_whole and not groups and can_pack(a, bits, block_size):
        offsets = None if centres is None else centres.T
        weights = BlockWeights(bits, K, a.dtype, codes.T, factors.T, offsets)
        return total_of(packed_product(a, weights), bias)
    # In NumPy, since conversion would leave a large matrix to be worked out in every call.
    blocks = groups.array("its groups") if groups else np.arange(K) // block_size
    weight = codes[:, :K].astype(np.float32)
    weight -= 2 ** (bits - 1) if centres is None else centres[:, blocks].astype(np.float32)
    weight *= factors.astype(np.float32)[:, blocks]
    return linear(a, constant(weight, a.dtype), bias)


# What each code of four bits stands for, in bitsandbytes' FP4 and NF4.
_FOUR_BIT_FLOATS = {
    0: [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)],
    1: [
        -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ],
}  # fmt: skip


@converts("com.microsoft::MatMulBnb4", only={"training_mode": 0, "transB": 1})
def _matmul_bnb4(
    a: Value, packed: Value, scales: Value, *, K: int, N: int, block_size: int, quant_type: int
) -> Value:
    codes = unpack_bits(reshape(packed, [-1, 1]), 4)[:, ::-1].ravel()[: N * K]
    levels = np.array(choice("quant_type", quant_type, _FOUR_BIT_FLOATS), np.float32)
    factors = scales.array("its scales").astype(np.float32).repeat(block_size)[: N * K]
    return linear(a, constant((levels[codes] * factors).reshape(N, K), a.dtype))


def _around(function: Callable[..., Value], x: Value, *rest: Any) -> Value:
    """Runs a real function on triples of tensor, scale and zero; the result's two come last."""
    operands = [x, *rest, *[None] * ((1 - len(rest)) % 3)]
    triples = [dequantize(*operands[i : i + 3]) for i in range(0, len(operands) - 2, 3)]  # type: ignore[arg-type]
    return quantize(function(*triples), operands[-2], operands[-1] or constant(0, x.dtype))  # type: ignore[arg-type]


@converts(
    "com.microsoft::QLinearAveragePool", passes_on=(*SLIDING, "ceil_mode", "count_include_pad")
)
def _qlinear_average_pool(*operands: Any, channels_last: int = 0, **rest: Any) -> Value:
    return _around(
        lambda x: channels_first(lambda y: average_pool(y, **rest), x, channels_last), *operands
    )


@converts("com.microsoft::QLinearSoftmax")
def _qlinear_softmax(*operands: Any, opset: int, axis: int = -1) -> Value:
    def apply(x: Value) -> Value:
        return (
            softmax(x, axis)
            if opset >= 13
            else reshape(softmax(flatten(x, x.axis(axis)), -1), x.shape)
        )

    return _around(apply, *operands)


convert_all(
    {
        "MatMulInteger16": lambda a, b: matmul(a.to("int32"), b.to("int32")),
        "QLinearAdd": lambda *operands: _around(Value.__add__, *operands),
        "QLinearMul": lambda *operands: _around(Value.__mul__, *operands),
        "QLinearSigmoid": lambda *operands: _around(lambda x: unary("sigmoid", x), *operands),
        "QLinearLeakyRelu": lambda *operands, alpha=0.01: _around(
            lambda x: leaky_relu(x, alpha), *operands
        ),
        "QLinearWhere": lambda test, *operands: _around(lambda a, b: where(test, a, b), *operands),
        "QLinearConcat": lambda scale, zero, *parts, axis: _around(
            lambda *xs: concat(xs, axis), *parts, scale, zero
        ),
        "QLinearGlobalAveragePool": lambda *operands, channels_last=0: _around(
            lambda x: reduce("mean", x, range(2 - channels_last, x.rank - channels_last), True),
            *operands,
        ),
    },
    "com.microsoft",
)
