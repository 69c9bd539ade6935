"""The values after which a model amplifies rounding without bound, and the edit that gives the
original the library's values there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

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


def pin(dtypes: Mapping[str, str], model: onnx.ModelProto) -> None:
    """Nodes read each of these values from a new input, and its own is a new output."""
    for node in model.graph.node:
        node.input[:] = [pinned_name(name) if name in dtypes else name for name in node.input]
    for name, dtype in dtypes.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        own = f"{name}:own"  # The value may be an output already.
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(pinned_name(name), element, None)
        )
        model.graph.node.append(onnx.helper.make_node("Identity", [name], [own]))
        model.graph.output.append(onnx.ValueInfoProto(name=own))
