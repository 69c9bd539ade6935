"""The edit that makes an ONNX model round its values to fewer bits."""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tensorkiln_compiler.frontends.onnx.file import opsets_of, subgraphs
from tensorkiln_compiler.frontends.rounding import LARGEST_ROUNDED, Rounding
from tensorkiln_compiler.ir.dtypes import HALVES

_SPLITTER, _FACTOR, _LOW, _HIGH = INPUTS = [
    f"rounding:{name}" for name in ("splitter", "factor", "low", "high")
]
ONNX_HALVES = tuple(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in HALVES)
_REALS = (TensorProto.FLOAT, *ONNX_HALVES)
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN", "DFT", "STFT")
# These make no new numbers.
_MOVES = frozenset(
    {
        "Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "If",
        "Loop", "MaxPool", "Pad", "Relu", "Reshape", "Scan", "Slice", "Split", "Squeeze",
        "Transpose", "Unsqueeze", "Where",
    }
)  # fmt: skip


def input_values(rounding: Rounding) -> list[np.ndarray]:
    """For `INPUTS`, which let one session serve every number of bits and every factor."""
    values = (rounding.splitter, rounding.factor, -LARGEST_ROUNDED, LARGEST_ROUNDED)
    return [np.array(value, np.float32) for value in values]


def round_values(scope: str, model: onnx.ModelProto) -> None:
    """The added nodes are in float32, so the model must be widened afterwards."""
    if model.functions:
        model.CopyFrom(onnx.inliner.inline_local_functions(model))
    _Rounder(scope, opsets_of(model).get("", 0)).edit(model.graph)
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in INPUTS
    )
    if "" not in opsets_of(model):
        model.opset_import.append(onnx.helper.make_opsetid("", 10))


@cache
def _type_variables() -> dict[tuple[str, str], tuple[list[str], list[str]]]:
    """Of each operator's inputs and outputs. ONNX's own inference stops at a runtime's operator."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {
        (s.domain, s.name): ([i.typeStr for i in s.inputs], [o.typeStr for o in s.outputs])
        for s in schemas
    }


class _Rounder:
    def __init__(self, scope: str, opset: int) -> None:
        self.scope, self.opset = scope, opset
        self.types: dict[str, int] = {}
        self.from_products: set[str] = set()
        # Real values that are integers, cast.
        self.counts: set[str] = set()
        self.names = (f"rounding:{number}" for number in itertools.count())

    def edit(self, graph: onnx.GraphProto) -> None:
        self.types |= {value.name: value.type.tensor_type.elem_type for value in graph.input}
        self.types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            for body in subgraphs(node):
                self.edit(body)
            self._follow(node)
            is_product = self._is_product(node)
            for place, name in enumerate(node.input if is_product else ()):
                if self._is_rounded(name, True):
                    node.input[place] = next(self.names)
                    nodes += self._rounding(name, node.input[place], scaled=place > 0)
            if is_product or self.from_products.intersection(node.input):
                self.from_products.update(n for n in node.output if self.types.get(n) in _REALS)
            nodes.append(node)
            for place, name in enumerate(() if node.op_type in _MOVES else node.output):
                if self._is_rounded(name, name in self.from_products):
                    node.output[place] = next(self.names)
                    nodes += self._rounding(node.output[place], name, scaled=False)
        edited = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(edited.node)

    def _is_product(self, node: onnx.NodeProto) -> bool:
        """Not that of positions and frequencies: no build lowers an outer product."""
        if node.op_type == "Cast" and self.types.get(node.input[0]) == TensorProto.INT64:
            self.counts.add(node.output[0])
        elif node.op_type in (*_MOVES, "Cast") and self.counts.intersection(node.input[:1]):
            self.counts.update(node.output)
        if node.op_type == "MatMul" and self.counts.intersection(node.input):
            return False
        return any(word in node.op_type for word in _PRODUCTS)

    def _is_rounded(self, name: str, is_of_product: bool) -> bool:
        if self.scope == "all" or (self.scope == "products" and is_of_product):
            return self.types.get(name) in _REALS
        return self.types.get(name) in ONNX_HALVES

    def _follow(self, node: onnx.NodeProto) -> None:
        """Notes the types of the node's outputs. One that stays unknown is not rounded."""
        key = ("" if node.domain == "ai.onnx" else node.domain, node.op_type)
        inputs, outputs = _type_variables().get(key, ([], []))
        bound = {"tensor(float)": int(TensorProto.FLOAT)}
        for variable, name in zip(inputs, node.input, strict=False):
            if self.types.get(name):
                bound.setdefault(variable, self.types[name])
        variables = itertools.chain(outputs, itertools.cycle(outputs[-1:]))
        found = {name: bound.get(v, 0) for name, v in zip(node.output, variables, strict=False)}
        if node.op_type == "DequantizeLinear":
            found[node.output[0]] = self.types.get(node.input[1], 0)
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i:
                found[node.output[0]] = attribute.i
            elif attribute.name == "value" and attribute.HasField("t"):
                found[node.output[0]] = attribute.t.data_type
            elif attribute.name in ("value_float", "value_floats"):
                found[node.output[0]] = TensorProto.FLOAT
        for body in subgraphs(node):
            pairs = zip(reversed(node.output), reversed(body.output), strict=False)
            found = {name: self.types.get(result.name, 0) for name, result in pairs}
        self.types |= {name: element for name, element in found.items() if name}

    def _rounding(self, source: str, result: str, scaled: bool) -> list[onnx.NodeProto]:
        nodes = []

        def emit(operator: str, *inputs: str, **attributes: float) -> str:
            output = next(self.names)
            nodes.append(onnx.helper.make_node(operator, inputs, [output], **attributes))  # type: ignore[arg-type]
            return output

        if self.opset >= 11:
            value = emit("Clip", source, _LOW, _HIGH)
        else:
            value = emit("Clip", source, min=-LARGEST_ROUNDED, max=LARGEST_ROUNDED)
        value = emit("Mul", value, _FACTOR) if scaled else value
        large = emit("Mul", value, _SPLITTER)
        lost = emit("Sub", value, emit("Sub", large, emit("Sub", large, value)))
        emit("Sub", source, emit("Div", lost, _FACTOR) if scaled else lost)
        nodes[-1].output[0] = result
        return nodes
