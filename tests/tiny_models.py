"""Small ONNX models for the tests of the service and the worker."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass
class Linear:
    model: bytes
    weight: np.ndarray
    bias: np.ndarray


def linear(seed=0, rows=1, inputs=8, outputs=16):
    """Each seed gives other weights, and so another digest, around the same kernel."""
    random = np.random.default_rng(seed)
    weight = random.standard_normal((inputs, outputs), dtype=np.float32)
    bias = random.standard_normal(outputs, dtype=np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "weight", "bias"], ["y"], name="linear")],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, inputs])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [rows, outputs])],
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return Linear(model.SerializeToString(), weight, bias)


def save_apart(model, path, location=None):
    """With its weights in a file of their own, as PyTorch exports by default."""
    location = location or f"{path.name}.data"
    (path.parent / location).unlink(missing_ok=True)
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(onnx.load_from_string(model), path, **options)


def unsupported(node="mystery"):
    """A model whose one operator no compiler knows."""
    model = onnx.load_from_string(linear().model)
    only = model.graph.node[0]
    only.op_type, only.domain, only.name = "Mystery", "example", node
    model.opset_import.append(helper.make_opsetid("example", 1))
    return model.SerializeToString()
