"""A digest of what an ONNX model computes, apart from the values of its weights.

A library stores it, and compares a later checkpoint's with it. So it must never change for a file.
"""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx

# For each value that can be seen from a node, the digest of how it is computed.
_Scope = dict[str, str]


def graph_digest(model: onnx.ModelProto, read: Callable[[onnx.TensorProto], np.ndarray]) -> str:
    """Covers operators, opsets, attributes, wiring, constants, subgraphs and functions.

    Of names, only those of the inputs, outputs and weights count. `read` gives a tensor's values.
    """
    graph, hasher = model.graph, _GraphHasher(model.opset_import, read)
    scope = {value.name: _hash("input", value.name) for value in graph.input}
    scope |= {t.name: _hash("weight", t.name, t.data_type, *t.dims) for t in graph.initializer}
    scope |= {each.values.name: hasher.describe(each, {}, 0) for each in graph.sparse_initializer}
    outputs = [value.name for value in graph.output]
    functions = sorted(
        _GraphHasher(each.opset_import, read).function(each) for each in model.functions
    )
    return _hash(outputs, hasher.body(graph.node, outputs, scope, 0), functions)


class _GraphHasher:
    def __init__(
        self,
        opsets: Iterable[onnx.OperatorSetIdProto],
        read: Callable[[onnx.TensorProto], np.ndarray],
    ) -> None:
        # The first versions of the format name no opset, and have the first.
        self._opsets = {"": 1} | {_domain(each.domain): each.version for each in opsets}
        self._read = read

    def function(self, function: onnx.FunctionProto) -> str:
        scope = {name: _hash("argument", 0, place) for place, name in enumerate(function.input)}
        body = self.body(function.node, function.output, scope, 0)
        defaults = self._attributes(function.attribute_proto, {}, 0)
        return _hash(function.domain, function.name, function.overload, defaults, body)

    def body(
        self, nodes: Iterable[onnx.NodeProto], outputs: Sequence[str], scope: _Scope, depth: int
    ) -> str:
        # Numbering equal nodes tells two random draws from one that is used twice.
        seen: Counter[str] = Counter()
        for node in nodes:
            domain, operands = _domain(node.domain), [scope.get(name, name) for name in node.input]
            operator = (domain, self._opsets.get(domain), node.op_type, node.overload)
            attributes = self._attributes(node.attribute, scope, depth)
            digest = _hash(operator, attributes, operands, list(map(bool, node.output)))
            seen[digest] += 1
            for place, name in enumerate(node.output):
                scope[name] = name and _hash(digest, depth, seen[digest], place)
        return _hash([scope.get(name, name) for name in outputs])

    def _attributes(
        self, attributes: Iterable[onnx.AttributeProto], scope: _Scope, depth: int
    ) -> dict[str, Any]:
        return {
            each.name: {"from": each.ref_attr_name}
            if each.ref_attr_name
            else self.describe(onnx.helper.get_attribute_value(each), scope, depth)
            for each in attributes
        }

    def describe(self, value: Any, scope: _Scope, depth: int) -> Any:
        if isinstance(value, list):
            return [self.describe(each, scope, depth) for each in value]
        if isinstance(value, onnx.GraphProto):
            return self._subgraph(value, dict(scope), depth + 1)
        if isinstance(value, onnx.SparseTensorProto):
            return _hash(self._tensor(value.values), self._tensor(value.indices), *value.dims)
        if isinstance(value, onnx.TensorProto):
            return self._tensor(value)
        if isinstance(value, onnx.TypeProto):
            return value.SerializeToString(deterministic=True).hex()
        return value.hex() if isinstance(value, bytes) else value

    def _subgraph(self, graph: onnx.GraphProto, scope: _Scope, depth: int) -> str:
        scope |= {each.name: _hash("argument", depth, at) for at, each in enumerate(graph.input)}
        scope |= {each.name: self._tensor(each) for each in graph.initializer}
        scope |= {each.values.name: self.describe(each, {}, 0) for each in graph.sparse_initializer}
        return self.body(graph.node, [each.name for each in graph.output], scope, depth)

    def _tensor(self, tensor: onnx.TensorProto) -> str:
        if tensor.data_type == onnx.TensorProto.STRING:
            content: object = [each.hex() for each in tensor.string_data]
        else:
            content = hashlib.sha256(self._read(tensor).tobytes()).hexdigest()
        return _hash(tensor.data_type, list(tensor.dims), content)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
