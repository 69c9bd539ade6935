"""An ONNX file, as the importer sees a model of either format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import onnx

from tensorkiln.contract.manifest import Metadata
from tensorkiln.contract.report import ModelInfo, TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.frontends.conversion import Obstacle
from tensorkiln_compiler.frontends.files import ModelFile
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.inputs import Inputs
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.model import Reference, Runner, Traits
from tensorkiln_compiler.frontends.onnx import pins, reference
from tensorkiln_compiler.frontends.onnx.classical import keep_scores_as_tensors
from tensorkiln_compiler.frontends.onnx.file import (
    OnnxFile,
    containers_of,
    describe,
    node_name,
    operator_name,
)
from tensorkiln_compiler.frontends.onnx.interpreter import OnnxInterpreter
from tensorkiln_compiler.frontends.onnx.planned import follow_plan, return_values
from tensorkiln_compiler.frontends.onnx.randomness import use_library_noise
from tensorkiln_compiler.frontends.plan import Part
from tensorkiln_compiler.frontends.planned import as_pin, pinned_steps
from tensorkiln_compiler.ir.dtypes import DTYPES, FLOAT8


class OnnxSource:
    resizable = True

    def __init__(self, source: ModelFile, name: str, limiter: Limiter) -> None:
        self.file = OnnxFile(source, name, limiter)
        self.interpreter = OnnxInterpreter(self.file)
        self.traced: list[str] = []
        self._float8: set[str] = set()

    def survey(self, info: ModelInfo) -> list[Obstacle]:
        model, found = self.file.model, list(self.interpreter.survey())
        info.producer = f"{model.producer_name} {model.producer_version}".strip() or None
        info.nodes, info.weight_bytes = len(found), self.file.weight_bytes
        info.data_files = sorted(self.file.data_files)
        info.operators = dict(Counter(operator_name(node) for node, _ in found).most_common())
        return [obstacle for _, obstacle in found if obstacle]

    def metadata(self) -> Metadata:
        def text(field: str | bytes) -> str:
            """Protobuf gives bytes where a string is not UTF-8."""
            return field if isinstance(field, str) else field.decode(errors="replace")

        model = self.file.model
        return Metadata(
            producer_name=text(model.producer_name),
            graph_name=text(model.graph.name),
            graph_description=text(model.graph.doc_string),
            domain=text(model.domain),
            description=text(model.doc_string),
            version=model.model_version,
            custom_metadata_map={text(x.key): text(x.value) for x in model.metadata_props},
        )

    def state(self) -> dict[str, str]:
        return {}

    def inputs(self) -> Inputs:
        declared = self.file.input_values()
        inputs = Inputs(list(map(describe, declared)), broadcasts=True)
        inputs.optional = [each.name for each in declared if containers_of(each) == ["optional"]]
        # A decoder's first step has an empty cache.
        inputs.ranges = {name: DimRange(min=0) for name in inputs.symbols() if "past" in name}
        return inputs

    def outputs(self) -> list[TensorInfo]:
        return [describe(value) for value in self.file.model.graph.output]

    def convert(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        outputs = self.interpreter.run(inputs)
        self.interpreter.values.clear()  # They hold the weights, which the module has copied.
        return outputs

    def trace(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        self.interpreter.run(inputs)
        nodes = self.file.model.graph.node
        return self._watch((node, name) for node in nodes for name in node.output)

    def trace_pins(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        outputs = self.interpreter.run(inputs)
        own, planned = self._watch(pins.pinned_values(self.file.model), True), pinned_steps()
        self.traced += planned
        return [*outputs, *own, *planned.values()]

    def _watch(
        self, places: Iterable[tuple[onnx.NodeProto, str]], as_pins: bool = False
    ) -> list[tuple[str, Value]]:
        self._float8 = set()
        found: dict[str, tuple[str, Value]] = {}
        for node, name in places:
            value = self.interpreter.values.get(name)
            if as_pins and isinstance(value, Value) and value.dtype == FLOAT8:
                value = as_pin(value)
                self._float8.add(name)
            if isinstance(value, Value) and value.data is None and value.dtype in DTYPES:
                found.setdefault(name, (node_name(node), value))
        self.traced = list(found)
        return list(found.values())

    def references(
        self, outputs: Sequence[TensorInfo], traits: Traits, traced: bool
    ) -> list[Reference]:
        last = [partial(_return_values, self.traced)] if traced else []
        return self._edited(outputs, traits, last)

    def pinned_references(self, outputs: Sequence[TensorInfo], traits: Traits) -> list[Reference]:
        values = outputs[len(outputs) - len(self.traced) :]
        dtypes = {name: value.dtype for name, value in zip(self.traced, values, strict=True)}
        added = list(map(pins.pinned_name, dtypes))
        return self._edited(outputs, traits, [partial(pins.pin, dtypes, self._float8)], added)

    def watching(self, values: Sequence[str], traits: Traits, part: Part) -> Runner:
        outputs = [TensorInfo(name=name, dtype="float32", shape=None) for name in values]
        return self._edited(outputs, traits, [partial(return_values, values, part)])[0].run

    def _edited(
        self,
        outputs: Sequence[TensorInfo],
        traits: Traits,
        last: Sequence[reference.Edit],
        added_inputs: Sequence[str] = (),
    ) -> list[Reference]:
        edits: list[reference.Edit] = [
            *([use_library_noise] if traits.random else []),
            keep_scores_as_tensors,
            partial(reference.use_rounded_weights, traits.rounded),
            partial(follow_plan, traits.plan),
        ]
        edits += [reference.forget_shapes, *last]
        return list(reference.references(self.file, edits, outputs, added_inputs))


def _return_values(names: list[str], model: onnx.ModelProto) -> None:
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
