"""Gives a file from PyTorch's ONNX exporter its module's parameters back.

The exporter drops a bias that is zero, merges equal weights, and stores a linear layer's weight
transposed, under a name of its own. So after one step of training it writes another graph, and the
module's checkpoint fits neither. Its notes on each node tell which parameters the node had.
"""

from __future__ import annotations

import json
import re

import numpy as np
import onnx

from tensorkiln.contract.recipe import StandIn

# For each operator, the place of each parameter among its inputs.
_PARAMETERS = {
    **{name: {1: "weight", 2: "bias"} for name in ("Conv", "Gemm", "LayerNormalization")},
    "MatMul": {1: "weight"},
    "Add": {1: "bias"},
}
_LAYERS = re.compile(r"target=torch\.ops\.aten\.(linear|conv[123]d|layer_norm)\.")


def restore_parameters(model: onnx.ModelProto) -> dict[str, StandIn]:
    """Edits the model, which computes the same. Gives what stands in for each weight that a
    checkpoint may lack: one of the file as it was exported, or one of the module."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    found: dict[str, StandIn] = {}
    transposed: dict[str, set[str]] = {}
    for node in model.graph.node:
        for place, name in _parameters_of(node).items():
            given = node.input[place] if place < len(node.input) else ""
            if node.op_type == "MatMul":
                transposed.setdefault(given, set()).add(name)
                continue
            if name not in stored and given in stored:
                stored[name] = model.graph.initializer.add()
                stored[name].CopyFrom(stored[given])
                stored[name].name, found[name] = name, StandIn(name=given)
            elif name not in stored and not given and node.input[1] in stored:
                weight = stored[node.input[1]]
                dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
                zeros = onnx.numpy_helper.from_array(np.zeros(weight.dims[0], dtype), name)
                model.graph.initializer.append(zeros)
                stored[name], found[name] = zeros, StandIn()
            if name in found:
                node.input[place : place + 1] = [name]
    for given, (name, *others) in transposed.items():
        if given in stored and not others:
            found[given] = StandIn(name=name, transposed=True)
    return found


def _parameters_of(node: onnx.NodeProto) -> dict[int, str]:
    """By their places, for a node that is one of torch.nn's layers as it was traced."""
    notes = {note.key: note.value for note in node.metadata_props}
    call = notes.get("pkg.torch.onnx.fx_node", "")
    rule = notes.get("pkg.onnxscript.rewriter.rule_name", "RemoveOptionalBias")
    if not _LAYERS.search(call) or not rule.startswith("RemoveOptionalBias"):
        return {}
    try:
        *_, module, _ = json.loads(notes.get("pkg.torch.onnx.name_scopes", "").replace("'", '"'))
    except (ValueError, TypeError):
        return {}
    names = {
        place: f"{module}.{kind}".lstrip(".")
        for place, kind in _PARAMETERS.get(node.op_type, {}).items()
    }
    operands = re.findall(r"%p_(\w+)", call)
    # They must be that module's own, and in the order in which the layer takes them.
    own = [
        re.sub(r"\W", "_", f"{module}.{kind}".lstrip(".")).lower() for kind in ("weight", "bias")
    ]
    is_own = operands in (own[:1], own)
    return {
        p: n for p, n in names.items() if is_own and (n.endswith("weight") or len(operands) == 2)
    }
