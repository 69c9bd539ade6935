"""Walks an ONNX graph, with its subgraphs and functions, and converts each node."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.conversion import Obstacle, converting, refusal
from tensorkiln_compiler.frontends.graph import dims, idioms
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.kernels import stored
from tensorkiln_compiler.frontends.graph.value import Invalid, Unsupported, Value, constant
from tensorkiln_compiler.frontends.graph.wrapping import named_tensor
from tensorkiln_compiler.frontends.onnx import (  # noqa: F401  (each fills the table)
    arithmetic,
    classical,
    control,
    layers,
    microsoft,
    microsoft_attention,
    quantized,
    quantized_layers,
    randomness,
    retired,
    sequences,
    signals,
    svm,
    tensors,
    trees,
)
from tensorkiln_compiler.frontends.onnx.ends import as_operand, as_outputs
from tensorkiln_compiler.frontends.onnx.file import (
    OnnxFile,
    describe,
    node_name,
    operator_name,
    opsets_of,
    reads,
    subgraphs,
)
from tensorkiln_compiler.frontends.onnx.forks import Abandoned, Values, Walk
from tensorkiln_compiler.frontends.onnx.pins import phase_values
from tensorkiln_compiler.frontends.onnx.planned import role_of
from tensorkiln_compiler.frontends.onnx.replaceable import replaceable_weights
from tensorkiln_compiler.frontends.onnx.squeezing import convert_reader
from tensorkiln_compiler.frontends.onnx.table import CONVERTERS, OnnxNode, Subgraph
from tensorkiln_compiler.frontends.outline import Role
from tensorkiln_compiler.frontends.planned import convert_planned

_WAYS_OUT = {
    "ai.onnx.ml": "Give the model numbers, and integer labels. Turn text into numbers before it.",
    "com.microsoft": "Upload the model as it was before ONNX Runtime optimized it.",
    "com.microsoft.nchwc": "Upload the model as it was before ONNX Runtime optimized it.",
}
_CUT_OUT = (
    "Cut the node out with onnx.utils.extract_model and do its work outside the library, or "
    "define it as a local function of standard operators."
)


@cache
def _schema(operator: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(operator, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


@dataclass
class _Scope:
    opsets: Mapping[str, int]
    values: MutableMapping[str, Any]
    # Inside a function: the caller's attributes, and its name if the function is a standard one.
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    owner: tuple[str, str] | None = None

    def schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        return _schema(node.op_type, _domain(node), self.opsets.get(_domain(node), 1))


def _domain(node: onnx.NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


class OnnxInterpreter:
    def __init__(self, file: OnnxFile) -> None:
        self.file, self.model = file, file.model
        self.functions = {(f.domain, f.name, f.overload): f for f in self.model.functions}
        self.obstacles: list[Obstacle] = []
        self.values: dict[str, Any] = {}
        self._replaceable: set[str] = set()
        self._phases = {name for _, name in phase_values(self.model)}
        self._forks = itertools.count()

    def _local(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def survey(self) -> Iterator[tuple[onnx.NodeProto, Obstacle | None]]:
        """Every node that would run, and what speaks against it that shows without converting."""
        count = itertools.count(1)

        def visit(nodes: Iterable[onnx.NodeProto], scope: _Scope, depth: int) -> Iterator[Any]:
            self.file.limiter.check_nesting(depth)
            for node in _needed(nodes, self.model.graph.output) if depth == 0 else nodes:
                self.file.limiter.check_nodes(next(count))
                if function := self._local(node):
                    inner = replace(scope, opsets={**scope.opsets, **opsets_of(function)})
                    yield from visit(function.node, inner, depth + 1)
                else:
                    yield node, _obstacle(node, scope.schema(node))
                for graph in subgraphs(node):
                    yield from visit(graph.node, scope, depth + 1)

        return visit(self.model.graph.node, _Scope(opsets_of(self.model), {}), 0)

    def run(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        graph = self.model.graph
        self.obstacles = []
        if weights := current().weights:
            weights.stand_ins = self.file.restore_parameters()
            weights.names = [tensor.name for tensor in graph.initializer]
            weights.graph = self.file.graph_digest()
            self._replaceable = replaceable_weights(self.model)
        self._forks = itertools.count()
        current().traits.takes_phase = bool(self._phases)
        pairs = zip(self.file.input_values(), inputs, strict=True)
        self.values = {declared.name: as_operand(declared, value) for declared, value in pairs}
        try:
            results = self._graph(graph, _Scope(opsets_of(self.model), self.values))
        except Abandoned:
            results = []
        if self.obstacles:
            raise refusal(dict.fromkeys(self.obstacles))
        return [
            pair for both in zip(graph.output, results, strict=True) for pair in as_outputs(*both)
        ]

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Any]:
        scope.values.update({tensor.name: tensor for tensor in graph.initializer})
        scope.values.update({tensor.values.name: tensor for tensor in graph.sparse_initializer})
        return self._nodes(_needed(graph.node, graph.output), [o.name for o in graph.output], scope)

    def _nodes(
        self, nodes: Iterable[onnx.NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Any]:
        def convert(node: onnx.NodeProto, values: Values) -> None:
            own = replace(scope, values=values)
            results: Sequence[Any] = [Abandoned] * len(node.output)
            with suppress(Abandoned):
                operands = [self._read(name, own) for name in node.input]
                operator, name = scope.owner or (operator_name(node), node_name(node))
                with converting(operator, name, operands, self.obstacles, Abandoned):
                    convert_node = partial(
                        self._planned if is_main else self._node, node, scope=own
                    )
                    results = convert_reader(node, operands, convert_node)
            for name, result in zip(node.output, results, strict=False):
                # Stored, so that the build which verification reads it from fuses as this one does.
                is_pinned = (
                    name in self._phases and isinstance(result, Value) and result.data is None
                )
                values[name] = stored(result) if is_pinned else result

        is_main = scope.values is self.values
        Walk(list(nodes), outputs, convert, self.obstacles, self._forks, is_main).run(scope.values)
        return [self._read(name, scope) for name in outputs]

    def _read(self, name: str, scope: _Scope) -> Any:
        if not name:
            return None
        if name not in scope.values:
            raise KilnError(
                "invalid_model",
                f"The value {name!r} is used, but no input, weight or earlier node gives it.",
                "Check the file with onnx.checker.check_model, and export it again.",
            )
        value = scope.values[name]
        if value is Abandoned:
            raise Abandoned
        if self.values.get(name) is value and isinstance(value, onnx.TensorProto):
            value = self.values[name] = self._tensor(value, name)
        elif isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            value = scope.values[name] = self._tensor(value)
        return value

    def _tensor(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str = "") -> Value:
        """`name` is given for an initializer of the main graph."""
        array = self.file.array(tensor)
        if array.dtype == object:
            return Value(array.shape, "string")
        if name:
            return named_tensor([name], array, name in self._replaceable)
        return constant(array)

    def _planned(self, node: onnx.NodeProto, operands: list[Any], scope: _Scope) -> Sequence[Any]:
        result, convert = next(iter(node.output), ""), partial(self._node, node, scope=scope)
        role = (lambda: Role("other")) if self._local(node) else partial(role_of, node)
        return convert_planned(result, role, node.input, operands, convert)

    def _node(self, node: onnx.NodeProto, operands: list[Any], scope: _Scope) -> Sequence[Any]:
        attributes = {}
        for attribute in node.attribute:
            given = (
                scope.attributes.get(attribute.ref_attr_name)
                if attribute.ref_attr_name
                else attribute
            )
            if given is not None:
                attributes[attribute.name] = given
        if any(
            isinstance(x, Value) and x.dtype in ("string", "complex64", "complex128")
            for x in operands
        ):
            raise Unsupported("works on strings or complex numbers")
        if function := self._local(node):
            return self._call(function, operands, attributes, scope)
        schema, converter = scope.schema(node), CONVERTERS.get(operator_name(node))
        opset = scope.opsets.get(_domain(node), 1)
        if obstacle := _obstacle(node, schema):
            raise Unsupported(
                obstacle.reason
                if scope.owner is None
                else f"is defined by {node.op_type}, which {obstacle.reason}"
            )
        if converter is None:
            assert schema is not None
            defaults = {
                n: a.default_value for n, a in schema.attributes.items() if a.default_value.type
            }
            attributes = {**defaults, **attributes}
            body = _standard_body(node, schema, opset, operands, attributes)
            owned = replace(scope, owner=scope.owner or (operator_name(node), node_name(node)))
            return self._call(body, operands, attributes, owned)
        keywords = {
            n: self._attribute(a, scope) for n, a in attributes.items() if n in converter.keywords
        }
        if "node" in converter.keywords:
            keywords["node"] = OnnxNode(node_name(node), opset, list(node.output))
        while operands and operands[-1] is None:
            operands = operands[:-1]
        result = converter.function(*operands, **keywords)
        results = result if isinstance(result, tuple) else (result,)
        if any(node.output[len(results) :]):
            raise Unsupported(
                f"has {len(node.output)} outputs, of which {len(results)} are supported"
            )
        return [idioms.recognise(value) if isinstance(value, Value) else value for value in results]

    def _call(
        self,
        function: onnx.FunctionProto,
        operands: list[Any],
        attributes: dict[str, Any],
        scope: _Scope,
    ) -> list[Any]:
        # A subgraph among the attributes sees the caller's values, so they stay in reach.
        values = ChainMap(
            dict(itertools.zip_longest(function.input, operands[: len(function.input)])),
            scope.values,
        )
        attributes = {**{a.name: a for a in function.attribute_proto}, **attributes}
        inner = _Scope({**scope.opsets, **opsets_of(function)}, values, attributes, scope.owner)
        made = {name for node in function.node for name in node.output} | set(function.input)
        outputs = [name if name in made else "" for name in function.output]
        # Its nodes serve every call, so the reference could not give each its rounded weights.
        graph = current()
        bits, graph.weight_bits = graph.weight_bits, 0
        try:
            return self._nodes(function.node, outputs, inner)
        finally:
            graph.weight_bits = bits

    def _attribute(self, attribute: onnx.AttributeProto, scope: _Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return Subgraph(
                value, lambda operands: self._subgraph(value, operands, scope), self.obstacles
            )
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensor(value)
        if isinstance(value, list):
            return [item.decode() if isinstance(item, bytes) else item for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def _subgraph(
        self, graph: onnx.GraphProto, operands: Sequence[Any], scope: _Scope
    ) -> list[Any]:
        if len(graph.input) != len(operands):
            raise Invalid(f"a subgraph takes {len(graph.input)} inputs, not {len(operands)}")
        own = {value.name: operand for value, operand in zip(graph.input, operands, strict=True)}
        results = self._graph(graph, replace(scope, values=ChainMap(own, scope.values)))
        return [
            _as_declared(result, output)
            for result, output in zip(results, graph.output, strict=True)
        ]


def _as_declared(value: Any, declared: onnx.ValueInfoProto) -> Any:
    """Takes the file's word for a size that depends on the step or the data."""
    shape = describe(declared).shape
    if not isinstance(value, Value) or shape is None or len(shape) != value.rank:
        return value
    return conform(value, [
        said if isinstance(said, int) and dims.symbols_in(own) - current().open_symbols else own
        for own, said in zip(value.shape, shape, strict=True)
    ])  # fmt: skip


def _needed(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[onnx.ValueInfoProto]
) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads."""
    listed = list(nodes)
    makers = {name: place for place, node in enumerate(listed) for name in node.output if name}

    order, seen = [], set()
    pending = [(makers[o.name], False) for o in outputs if o.name in makers][::-1]
    while pending:
        place, ready = pending.pop()
        if ready:
            order.append(place)
        elif place not in seen:
            seen.add(place)
            pending += [
                (place, True),
                *[(makers[n], False) for n in reads(listed[place]) if n in makers][::-1],
            ]
    # The file's own order is kept where it is valid: exporters choose it to free memory early.
    in_order = all(makers.get(name, -1) < place for place in order for name in reads(listed[place]))
    return [listed[place] for place in (sorted(order) if in_order else order)]


def _obstacle(node: onnx.NodeProto, schema: onnx.defs.OpSchema | None) -> Obstacle | None:
    operator, fix = operator_name(node), _WAYS_OUT.get(node.domain, _CUT_OUT)
    converter = CONVERTERS.get(operator)
    if converter is None:
        return (
            None
            if has_body(schema)
            else Obstacle(operator, node_name(node), "is not supported", fix)
        )
    for attribute in node.attribute:
        known = schema.attributes.get(attribute.name) if schema else None
        is_default = known is not None and known.default_value == attribute
        if attribute.name in converter.only:
            given = onnx.helper.get_attribute_value(attribute)
            is_default = given == converter.only[attribute.name]
        if attribute.name not in converter.keywords and not is_default:
            reason = f"has the attribute {attribute.name!r}, which is not supported"
            return Obstacle(operator, node_name(node), reason, fix)
    return None


def _standard_body(
    node: onnx.NodeProto, schema: Any, opset: int, operands: list[Any], attributes: dict[str, Any]
) -> onnx.FunctionProto:
    """The definition that the standard gives for an operator, in simpler ones."""

    def version(known: list[int]) -> int:
        return max((v for v in known if v <= opset), default=min(known))

    if not schema.has_context_dependent_function:
        return onnx.FunctionProto.FromString(
            schema.get_function_with_opset_version(version(schema.function_opset_versions))
        )
    call = onnx.NodeProto(op_type=node.op_type, domain=node.domain, output=node.output)
    call.input.extend(
        name if x is not None else "" for name, x in zip(node.input, operands, strict=True)
    )
    for name, attribute in attributes.items():
        call.attribute.add().CopyFrom(attribute)
        call.attribute[-1].name = name
    types = [_type_of(operand).SerializeToString() for operand in operands]
    body = schema.get_context_dependent_function_with_opset_version(
        version(schema.context_dependent_function_opset_versions), call.SerializeToString(), types
    )
    if not body:
        raise Unsupported("has no standard definition for these inputs and attributes")
    return onnx.FunctionProto.FromString(body)


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(
        element, [s if isinstance(s, int) else str(s) for s in value.shape]
    )
