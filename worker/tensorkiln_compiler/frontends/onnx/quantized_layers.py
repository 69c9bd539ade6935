"""The whole layers that ONNX Runtime's quantizers leave in a saved model."""

from __future__ import annotations

from typing import Any

from tensorkiln_compiler.frontends.graph import control
from tensorkiln_compiler.frontends.graph.elementwise import unary, where
from tensorkiln_compiler.frontends.graph.indexing import check_range, take
from tensorkiln_compiler.frontends.graph.movement import (
    chunk,
    flip,
    full,
    iota,
    reshape,
    select,
    stack,
    unsqueeze,
)
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value, constant
from tensorkiln_compiler.frontends.onnx.layers import DIRECTIONS
from tensorkiln_compiler.frontends.onnx.microsoft import embed_layer_norm
from tensorkiln_compiler.frontends.onnx.microsoft_attention import PLAIN_ATTENTION, packed_attention
from tensorkiln_compiler.frontends.onnx.quantized import (
    Maybe,
    dequantize,
    dynamic_quantize_matmul,
    matmul_integer_to_float,
    unpack_bits,
)
from tensorkiln_compiler.frontends.onnx.table import choice, converts, one_of


@converts(
    "com.microsoft::QAttention",
    passes_on=("num_heads", "mask_filter_value", "scale", "unidirectional"),
    only=PLAIN_ATTENTION,
)
def _attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Maybe = None,
    x_zero: Maybe = None,
    weight_zero: Maybe = None,
    past: Maybe = None,
    **rest: Any,
) -> tuple[Value, Value]:
    packed = matmul_integer_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return packed_attention(packed, mask, past, **rest)


@converts("com.microsoft::QEmbedLayerNormalization")
def _embed_layer_norm(
    ids: Value, segments: Maybe, *operands: Any, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    stored, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    tables: list[Any] = [
        table and dequantize(table, scale, zero)
        for table, scale, zero in zip(stored, scales, zeros, strict=True)
    ]
    words, places, kinds, scale, shift = tables
    return embed_layer_norm(
        ids, segments, words, places, kinds, scale, shift, mask, epsilon=epsilon
    )[:2]


@converts("com.microsoft::GatherBlockQuantized")
def _gather_blocks(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Maybe = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    if data.dtype == "uint8":  # Several numbers share a byte, along the last axis.

        def unpacked(packed: Value) -> Value:
            fields = unpack_bits(packed, one_of("bits", bits, 2, 4, 8))
            return reshape(constant(fields), [*packed.shape[:-1], -1])

        middle = full(scales.shape, 2 ** (bits - 1), "uint8")
        data, zeros = unpacked(data), unpacked(zeros) if zeros else middle
    # Rows are picked first, so that the table stays at a byte a number.
    blocks, axis = iota(data.shape[quantize_axis]) // block_size, data.axis(quantize_axis)
    if axis == data.axis(gather_axis):
        raise Unsupported("gathers along the axis that it is quantized along")
    check_range(indices, data.shape[gather_axis])
    later = axis + (indices.rank - 1) * (axis > data.axis(gather_axis))

    def picked(table: Value) -> Value:
        return take(table if table.is_float else table.to(small), indices, gather_axis).to(
            "float32"
        )

    small = "uint8" if data.dtype.startswith("u") else "int8"
    steps = picked(data) - take(picked(zeros), blocks, later) if zeros else picked(data)
    return (steps * take(picked(scales), blocks, later)).to(scales.dtype)


@converts("com.microsoft::DynamicQuantizeLSTM", only={"input_forget": 0})
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Maybe,
    lengths: Maybe,
    hidden: Maybe,
    memory: Maybe,
    peepholes: Maybe,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    hidden_size: int,
    direction: str = "forward",
) -> tuple[Value, ...]:
    """A loop of its own, since the hidden state is quantized anew at every step."""
    if peepholes:
        raise Unsupported("has peepholes")
    steps, batch = x.shape[:2]
    ends = lengths.to("int64") if lengths else full([batch], steps, "int64")
    running = unsqueeze(unsqueeze(iota(steps), 1) < ends, 2)

    def run(way: int, reverse: bool) -> list[Value]:
        def product(a: Value, *weights: Value) -> Value:
            matrix, scale, zero = (select(each, 0, way) for each in weights)
            return dynamic_quantize_matmul(a, matrix, scale, zero)

        def step(h: Value, c: Value, projected: Value, active: Value) -> list[Value]:
            gates = chunk(projected + product(h, r, r_scale, r_zero), 1, 4)
            enter, leave, forget = (unary("sigmoid", gate) for gate in gates[:3])
            new_c = forget * c + enter * unary("tanh", gates[3])
            new_h = leave * unary("tanh", new_c)
            return [where(active, new_h, h), where(active, new_c, c), where(active, new_h, 0)]

        projected = product(x, w, w_scale, w_zero)
        if bias:
            projected = sum(chunk(reshape(select(bias, 0, way), [-1]), 0, 2), projected)
        empty = full([batch, hidden_size], 0, x.dtype)
        state = [select(each, 0, way) if each else empty for each in (hidden, memory)]
        lines = [flip(line, 0) if reverse else line for line in (projected, running)]
        last, (outputs,) = control.scan(state, lines, step)
        return [flip(outputs, 0) if reverse else outputs, *last]

    results = [run(*each) for each in enumerate(choice("direction", direction, DIRECTIONS))]
    outputs, *last = zip(*results, strict=True)
    return stack(outputs, 1), *(stack(state, 0) for state in last)
