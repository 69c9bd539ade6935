"""Runs an fp32 model's products, and the data between them, in a 16-bit type.

Products take 16-bit operands and accumulate in fp32. Their results stay 16-bit through the
operators listed here, whose range is no wider than their input's. Any other operator (exp, log,
powers, sums, divisions) gets fp32 again, as do the model's outputs.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node, Rule
from tensorkiln_compiler.ir.replaceable import values
from tensorkiln_compiler.passes.fold_scales import widened

_FOLLOWERS = frozenset(
    {
        "add", "subtract", "multiply", "maximum", "minimum", "clip", "sigmoid", "tanh", "nn.relu",
        "nn.leakyrelu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softmax", "mean", "reshape",
        "permute_dims", "strided_slice", "concat", "nn.pad", "broadcast_to",
    }
)  # fmt: skip
_NORMS = ("nn.layer_norm", "nn.rms_norm")


def lower_precision(dtype: str, beside_steps: bool = False) -> Rule:
    """`beside_steps` is for a quantized model, whose ranges have been seen to fit the type."""
    limits = ml_dtypes.finfo(dtype)

    def fits(node: Node) -> bool:
        assert node.array is not None
        peak = float(np.abs(values(node.array)).max(initial=0))
        return peak == 0 or float(limits.tiny) <= peak <= float(limits.max)

    def is_narrow(node: Node) -> bool:
        return node.op == "astype" and node.dtype == "float32" and node.inputs[0].dtype == dtype

    def narrow(graph: Graph, node: Node) -> Node:
        return node.inputs[0] if is_narrow(node) else graph.cast(node, dtype)

    def rounded(graph: Graph, node: Node) -> Node:
        return graph.cast(graph.cast(node, dtype), "float32")

    def rule(graph: Graph, node: Node) -> Node | None:
        if node.dtype != "float32" or any(item.dtype != "float32" for item in node.inputs):
            return None
        # A quantizer's factor is applied in fp32, or it would move values by a part of a step.
        is_factor = node.op == "multiply" and all(user.op == "quantize" for user in node.users)
        if is_factor or graph.is_kept(node):
            return None
        if not all(fits(item) for item in node.inputs if item.array is not None):
            return None
        if node.op == "matmul" and extents.is_one(node.inputs[0].shape[-1]):
            return None  # It sums nothing, and is how rotary embeddings turn positions to angles.
        if node.op == "matmul" or (node.op == "nn.conv2d" and node.attrs.data_layout == "NHWC"):
            left, right = (narrow(graph, item) for item in node.inputs)
            return rounded(graph, widened(graph, node, left, right))
        if node.op in _NORMS and all(user.op != "astype" for user in node.users):
            source = node.inputs[0]
            is_residual = source.op == "add" and source.only_user and not graph.is_kept(source)
            if is_narrow(source) or (beside_steps and is_residual):
                return graph.cast(
                    graph.like(node, [narrow(graph, n) for n in node.inputs]), "float32"
                )
            return rounded(graph, graph.like(node, node.inputs))
        if node.op == "pool" and is_narrow(node.inputs[0]):
            source = narrow(graph, node.inputs[0])
            pooled = graph.apply(node.operator, [source], node.shape, "float32")
            return rounded(graph, pooled) if node.operator.maximum else pooled
        computed = [item for item in node.inputs if item.array is None]
        if node.op in _FOLLOWERS and computed and all(map(is_narrow, computed)):
            return graph.cast(graph.like(node, [narrow(graph, n) for n in node.inputs]), "float32")
        return None

    return rule
