"""The values after which a model amplifies rounding without bound, and the edit that gives the
original the library's values there."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx

# These may keep their steps to themselves, so what they read stands for them.
_DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")

# A running sum stays a phase through these.
_KEEP_PHASE = ("Add", "Sub", "Mul", "Div", "Cast", "Transpose", "Reshape", "Resize", "Unsqueeze")


def pinned_values(model: onnx.ModelProto) -> list[tuple[onnx.NodeProto, str]]:
    """Each value with the node that it is pinned for."""
    return [*_quantized_values(model), *phase_values(model)]


def phase_values(model: onnx.ModelProto) -> list[tuple[onnx.NodeProto, str]]:
    """Those of a vocoder. It takes the angle of complex numbers, which jumps by a whole turn where
    rounding changes a sign. And it takes the sine of a sum so large that few digits are left."""
    makers = {name: node for node in model.graph.node for name in node.output}
    ratios = (makers.get(node.input[0]) for node in model.graph.node if node.op_type == "Atan")
    parts = [(n, name) for n in ratios if n and n.op_type == "Div" for name in n.input]
    phases: set[str] = set()
    sines = []
    for node in model.graph.node if parts else ():
        is_fed = not phases.isdisjoint(node.input)
        if node.op_type == "CumSum" or (is_fed and node.op_type in _KEEP_PHASE):
            phases.update(node.output)
        elif is_fed and node.op_type in ("Sin", "Cos"):
            sines.append((node, node.input[0]))
    return [(node, name) for node, name in (*sines, *parts) if name in makers]


def _quantized_values(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, str]]:
    """Each quantizer of the main graph, with the value that settles how it rounds."""
    made = {name for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        if node.op_type in _DYNAMIC and node.input[0] in made:
            yield node, node.input[0]
        elif node.op_type in ("QuantizeLinear", "QGemm") or node.op_type.startswith("QLinear"):
            yield node, node.output[0]


def pinned_name(name: str) -> str:
    return f"{name}:pinned"


def pin(dtypes: Mapping[str, str], float8: Collection[str], model: onnx.ModelProto) -> None:
    """Nodes read each of these values from a new input, and its own is a new output.

    Those that the model holds in `float8` come and go as float32.
    """
    graph, make_node = model.graph, onnx.helper.make_node
    for node in graph.node:
        node.input[:] = [_read_name(n, float8) if n in dtypes else n for n in node.input]
    for name, dtype in dtypes.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        own = f"{name}:own"  # The value may be an output already.
        graph.input.append(onnx.helper.make_tensor_value_info(pinned_name(name), element, None))
        graph.output.append(onnx.ValueInfoProto(name=own))
        if name in float8:
            narrow, read = onnx.TensorProto.FLOAT8E4M3FN, _read_name(name, float8)
            graph.node.insert(0, make_node("Cast", [pinned_name(name)], [read], to=narrow))
            graph.node.append(make_node("Cast", [name], [own], to=element))
        else:
            graph.node.append(make_node("Identity", [name], [own]))


def _read_name(name: str, float8: Collection[str]) -> str:
    return pinned_name(name) + ":narrow" * (name in float8)
