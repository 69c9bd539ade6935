"""Tells the initializers that a checkpoint may replace from those that shape the graph."""

from __future__ import annotations

import math

import onnx

from tensorkiln_compiler.frontends.onnx.file import every_node
from tensorkiln_compiler.frontends.onnx.table import dtype_of
from tensorkiln_compiler.ir.dtypes import FLOATS

# For each operator, the first of its real-valued inputs that decide a size.
_SIZES_FROM = {"Resize": 1, "Upsample": 1, "OneHot": 1, "Range": 0, "NonMaxSuppression": 2}
_QUANTIZED = (
    "Quantize",
    "Dequantize",
    "QLinear",
    "Integer",
    "NBits",
    "Bnb4",
    "QGemm",
    "QAttention",
    "QEmbed",
)
# Elsewhere one number is a constant of a formula, by which activations and norms are recognised.
_TAKE_ONE_NUMBER = frozenset(
    {
        "Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "InstanceNormalization",
        "MatMul", "PRelu",
    }
)  # fmt: skip


def replaceable_weights(model: onnx.ModelProto) -> set[str]:
    nodes = list(every_node(model))
    # Integer kernels are chosen by the weights' values, and scales are folded into them.
    if any(word in node.op_type for node in nodes for word in _QUANTIZED):
        return set()
    makers = {name: node for node in nodes for name in node.output}
    pending = [name for n in nodes if n.op_type in _SIZES_FROM for name in _size_inputs(n)]
    structural: set[str] = set()
    while pending:
        if (name := pending.pop()) and name not in structural:
            structural.add(name)
            if name in makers and makers[name].op_type not in ("Shape", "Size"):
                pending += makers[name].input
    in_layers = {name for node in nodes if node.op_type in _TAKE_ONE_NUMBER for name in node.input}
    return {
        tensor.name
        for tensor in model.graph.initializer
        if dtype_of(tensor.data_type) in FLOATS and tensor.dims
        and math.prod(tensor.dims) > (tensor.name not in in_layers)
    } - structural  # fmt: skip


def _size_inputs(node: onnx.NodeProto) -> list[str]:
    return list(node.input[_SIZES_FROM[node.op_type] :])
