"""What each ONNX operator is to a quantizer, and the edit that makes a model follow a plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from tensorkiln_compiler.frontends.onnx.file import opsets_of, reads
from tensorkiln_compiler.frontends.outline import Kind, Role
from tensorkiln_compiler.frontends.plan import START, Change, Part, Plan, Quantizer, Weights
from tensorkiln_compiler.ir.dtypes import BYTES, FLOAT8

_LISTS: dict[Kind, str] = {
    "conv": "Conv",
    "product": "Attention ConvTranspose Einsum FusedMatMul Gemm MultiHeadAttention",
    "sum": "Add Sum",
    "join": "AveragePool Concat GlobalAveragePool GlobalMaxPool MaxPool Mul ReduceMean",
    "elementwise": "BatchNormalization Cast Clip Div Erf Gelu HardSigmoid HardSwish LeakyRelu "
    "Relu Sigmoid Sub Tanh",
    "view": "Dropout Flatten Identity Reshape Squeeze Transpose Unsqueeze",
}
_KINDS = {operator: kind for kind, names in _LISTS.items() for operator in names.split()}
# The first opset with Round, and in which Clip takes its bounds as inputs.
_ROUNDS = 11
_SLICES_BY_INPUTS = 10


def role_of(node: onnx.NodeProto) -> Role:
    options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    is_plain = not options.get("transA") and options.get("alpha", 1) == 1
    if node.op_type == "MatMul" or (node.op_type == "Gemm" and is_plain):
        return Role("dense", axis=0 if options.get("transB") else 1)
    if node.op_type == "Gather" and not options.get("axis"):
        return Role("table", source=1, weights=0)
    return Role(_KINDS.get(node.op_type, "other"))


def follow_plan(plan: Plan, model: onnx.ModelProto) -> None:
    """In plain arithmetic, which every opset has, and which no runtime fuses into integers."""
    if not plan:
        return
    writer, graph = _Writer(model, "planned"), model.graph
    rounded: dict[Quantizer, str] = {}
    for node in graph.node:
        change = plan.get(next(iter(node.output), "")) or Change("float32")
        for place, how in change.operands.items():
            if isinstance(how, Weights):
                node.input[place] = writer.cast(writer.weights(how), change.dtype)
            else:
                rounded[how] = rounded.get(how) or writer.cast(writer.rounded(how), change.dtype)
                node.input[place] = rounded[how]
        writer.nodes.append(node)
        if change.shift is not None:
            result, node.output[0] = node.output[0], next(writer.names)
            shift = writer.cast(writer.constant(change.shift), change.dtype)
            writer.emit("Add", node.output[0], shift, result=result)
    edited = onnx.GraphProto(node=writer.nodes)
    del graph.node[:]
    graph.node.extend(edited.node)
    _drop_unread_weights(graph)


def return_values(names: Sequence[str], part: Part, model: onnx.ModelProto) -> None:
    """In float32."""
    writer = _Writer(model, "watched")
    results = [writer.part_of(writer.cast(name, "float32"), part) for name in names]
    model.graph.node.extend(writer.nodes)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)


def _drop_unread_weights(graph: onnx.GraphProto) -> None:
    read = {name for node in graph.node for name in reads(node)}
    read |= {value.name for value in (*graph.output, *graph.input)}
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in read:
            del graph.initializer[place]


class _Writer:
    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.names = (f"{prefix}:{number}" for number in itertools.count())
        self._graph, self._opset = model.graph, opsets_of(model).get("", _ROUNDS)
        model.ir_version = max(model.ir_version, 4)
        if "" not in opsets_of(model):
            model.opset_import.append(onnx.helper.make_opsetid("", _ROUNDS))

    def emit(self, operator: str, *inputs: str, result: str = "", **attributes: Any) -> str:
        result = result or next(self.names)
        self.nodes.append(onnx.helper.make_node(operator, inputs, [result], **attributes))
        return result

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        tensor = onnx.numpy_helper.from_array(np.asarray(values, dtype), next(self.names))
        self._graph.initializer.append(tensor)
        return str(tensor.name)

    def cast(self, value: str, dtype: str, result: str = "") -> str:
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.emit("Cast", value, result=result, to=element)

    def part_of(self, value: str, part: Part) -> str:
        if part == "whole":
            return value
        if part == "peak":
            return self.emit("ReduceMax", self.emit("Abs", value), keepdims=0)
        flat = self.emit("Reshape", value, self.constant([-1], np.int64))
        if self._opset < _SLICES_BY_INPUTS:
            return self.emit("Slice", flat, starts=[0], ends=[START])
        return self.emit("Slice", flat, *(self.constant([n], np.int64) for n in (0, START)))

    def weights(self, weights: Weights) -> str:
        """Stored narrow, to stay within protobuf's limit."""
        name = weights.codes.dtype.name
        stored = {FLOAT8: "float16", "bfloat16": "float32"}.get(name, name)
        codes = self.emit("Cast", self.constant(weights.codes, stored), to=TensorProto.FLOAT)
        return self.emit("Mul", codes, self.constant(weights.scales))

    def rounded(self, how: Quantizer) -> str:
        scaled = self.emit("Mul", self.cast(how.value, "float32"), self.constant(how.factor))
        zero = self.constant(how.zero)
        if how.dtype in BYTES:
            whole = self._clip(self.emit("Add", self._round(scaled), zero), *how.limits)
            steps = self.cast(self.cast(whole, how.dtype, how.name), "float32")
        else:
            steps = self._nearest_float(self._clip(scaled, *how.limits), how)
        return self.emit("Mul", self.emit("Sub", steps, zero), self.constant(how.scale))

    def _nearest_float(self, value: str, how: Quantizer) -> str:
        info = ml_dtypes.finfo(how.dtype)
        logarithm = self.emit("Log", self.emit("Abs", value))
        exponent = self.emit("Floor", self.emit("Mul", logarithm, self.constant(1 / math.log(2))))
        # The least step stays a normal number of float32.
        exponent = self._clip(exponent, max(info.minexp, -100), info.maxexp)
        last_place = self.emit("Sub", exponent, self.constant(info.nmant))
        step = self.emit("Pow", self.constant(2), last_place)
        return self.emit("Mul", self._round(self.emit("Div", value, step)), step, result=how.name)

    def _round(self, value: str) -> str:
        if self._opset >= _ROUNDS:
            return self.emit("Round", value)
        return self.emit("Floor", self.emit("Add", value, self.constant(0.5)))

    def _clip(self, value: str, low: float, high: float) -> str:
        if self._opset >= _ROUNDS:
            return self.emit("Clip", value, self.constant(low), self.constant(high))
        return self.emit("Clip", value, min=float(low), max=float(high))
