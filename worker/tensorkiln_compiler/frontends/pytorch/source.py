"""A .pt2 file, as the importer sees a model of either format."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorkiln.contract.manifest import Metadata
from tensorkiln.contract.report import ModelInfo, TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.frontends.conversion import Obstacle, converting, refusal
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current
from tensorkiln_compiler.frontends.graph.constraints import insist, unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.signal import Complex
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.frontends.graph.wrapping import named_tensor
from tensorkiln_compiler.frontends.inputs import Inputs, bad_shape
from tensorkiln_compiler.frontends.limits import Limiter
from tensorkiln_compiler.frontends.model import Reference, Runner, Traits
from tensorkiln_compiler.frontends.plan import Part
from tensorkiln_compiler.frontends.planned import pinned_steps
from tensorkiln_compiler.frontends.pytorch import lowering
from tensorkiln_compiler.frontends.pytorch.archive import Archive
from tensorkiln_compiler.frontends.pytorch.arithmetic import typed
from tensorkiln_compiler.frontends.pytorch.document import VMAP_CALLS
from tensorkiln_compiler.frontends.pytorch.guards import parse_guard
from tensorkiln_compiler.frontends.pytorch.interpreter import (
    Abandoned,
    TorchInterpreter,
    dtype_name,
    to_numpy,
    to_value,
)
from tensorkiln_compiler.frontends.pytorch.quantized import is_quantizer
from tensorkiln_compiler.frontends.pytorch.reference import (
    TorchReference,
    input_keys,
    split_outputs,
    stored_tensors,
)
from tensorkiln_compiler.ir.dtypes import DTYPES, FLOATS, HALVES


def _placeholders(program: torch.export.ExportedProgram) -> dict[str, torch.fx.Node]:
    nodes = program.graph.find_nodes(op="placeholder", sort=True)
    return dict(zip(input_keys(program), nodes, strict=True))


def _type_of(result: Any) -> str:
    """A Python number leaves a library as a scalar of the type that holds it whole."""
    if isinstance(result, torch.Tensor):
        return dtype_name(result.dtype)
    if isinstance(result, bool | torch.SymBool):
        return "bool"
    return "float64" if isinstance(result, float | torch.SymFloat) else "int64"


class TorchSource:
    resizable = False

    def __init__(self, path: Path, name: str, limiter: Limiter) -> None:
        self.archive = Archive(path, name, limiter)
        self.document = self.archive.document
        self.examples: dict[str, Any] = {}
        self.changed: list[str] = []
        self.results: list[Any] = []
        self.traced: list[str] = []

    def survey(self, info: ModelInfo) -> list[Obstacle]:
        nodes = self.document.nodes
        info.producer = f"pytorch {self.document.content.get('torch_version', '')}".strip()[:80]
        info.nodes = len(nodes)
        info.operators = dict(Counter(t.removeprefix("torch.ops.") for t, _ in nodes).most_common())
        info.weight_bytes = sum(
            getattr(tensor, "nbytes", 0) for tensor in self.archive.tensors.values()
        )
        if obstacles := lowering.foreign_operators(nodes):
            return obstacles + lowering.hopeless_operators(nodes)
        with warnings.catch_warnings(action="ignore"):
            self.original = lowering.make_explicit(self.archive.program())
            self.program, obstacles = lowering.lower(self.original)
        graph = self.original.graph
        fakes = _placeholders(self.original)
        self.results = [
            node.meta.get("val") if isinstance(node, torch.fx.Node) else node
            for node in split_outputs(self.original, graph.output_node().args[0])[0]
        ]
        # A tensor that the model changes in place is both an input and an output.
        self.changed = list(
            split_outputs(self.program, self.program.graph.output_node().args[0])[1]
        )
        self.examples = {
            key: fakes[key].meta["val"] for key in (*self.document.example_places, *self.changed)
        }
        return obstacles

    def _name(self, key: str) -> str:
        return self.document.stored_names.get(key, key)

    def metadata(self) -> Metadata:
        return Metadata(producer_name="pytorch")

    def state(self) -> dict[str, str]:
        return {self._name(key): f"{self._name(key)}.next" for key in self.changed}

    def inputs(self) -> Inputs:
        inputs, names = Inputs([]), {}
        for key, example in self.examples.items():
            shape: list[int | str] = []
            for axis, size in enumerate(example.shape):
                if isinstance(size, int) or size.node.expr.is_number:
                    shape.append(int(size))
                    continue
                # The names of the Dims are not saved, so each is called after its first place.
                if size.node.expr not in names:
                    names[size.node.expr] = f"{self._name(key)}_{axis}"
                    self._describe_size(inputs, names[size.node.expr], size.node)
                shape.append(names[size.node.expr])
            shape += [2] * example.is_complex()
            inputs.tensors.append(
                TensorInfo(name=self._name(key), dtype=dtype_name(example.dtype), shape=shape)
            )
        return inputs

    def _describe_size(self, inputs: Inputs, name: str, size: Any) -> None:
        known = size.shape_env.bound_sympy(size.expr)
        # Export reasons as if every size were at least two, but its graph also holds for one.
        low = int(known.lower) if known.lower > 2 else None
        high = int(known.upper) if known.upper < dims.LARGEST else None
        inputs.ranges[name] = DimRange(
            min=low, max=high, typical=int(size.hint) if size.hint else None
        )
        offset, rest = size.expr.as_coeff_Add()
        if (step := int(rest.as_coeff_Mul()[0])) > 1:
            inputs.strides[name] = (step, int(offset) % step)

    def outputs(self) -> list[TensorInfo]:
        return [
            TensorInfo(
                name=name,
                dtype=_type_of(result),
                shape=[s if isinstance(s, int) else "?" for s in getattr(result, "shape", ())],
            )
            for name, result in zip(self.document.output_names, self.results, strict=False)
        ]

    def _tie_sizes(self, shapes: dict[str, Sequence[Dim]]) -> None:
        """Sizes that were exported as multiples of one `Dim`, as n and 2 * n + 1, follow it."""
        graph = current()
        bases: dict[Any, Dim] = {}
        for key, example in self.examples.items():
            graph.node = self._name(key)
            for size, own in zip(example.shape, shapes[key], strict=False):
                if isinstance(size, int) or size.node.expr.is_number:
                    continue
                offset, rest = size.node.expr.as_coeff_Add()
                step, base = rest.as_coeff_Mul()
                if base in bases:
                    with converting("input", graph.node, shapes[key], []):
                        unify(own, bases[base] * int(step) + int(offset))
                bases.setdefault(base, (own - int(offset)) // int(step))

    def _enforce_guards(self, shapes: dict[str, Sequence[Dim]]) -> None:
        def find(keys: tuple[str, ...]) -> tuple[str, Sequence[Dim]] | None:
            paths = self.document.input_paths
            key = paths.get(keys) or paths.get(("**", *keys[1:]))
            return (key, shapes[key]) if key else None

        for guard in filter(None, (parse_guard(text, find) for text in self.document.guards)):
            if guard.symbols:
                insist(guard)
            elif not guard.holds({}):
                raise bad_shape(guard.complaint({}), "Change `shapes`, or export at that shape.")

    def _run(self, inputs: list[Value]) -> tuple[TorchInterpreter, list[Any]]:
        shapes: dict[str, Sequence[Dim]] = {
            key: value.shape for key, value in zip(self.examples, inputs, strict=True)
        }
        self._tie_sizes(shapes)
        self._enforce_guards(shapes)
        given: dict[str, Any] = {
            key: Complex.from_pairs(value) if example.is_complex() else value
            for (key, example), value in zip(self.examples.items(), inputs, strict=True)
        }
        if weights := current().weights:
            weights.names = list(self.document.stored_names.values())
            given |= self._named_tensors()
        interpreter = TorchInterpreter(self.program.graph)
        stored, results = stored_tensors(self.program), []
        operands = [
            given[key] if key in given else to_value(stored[key])
            for key in input_keys(self.program)
        ]
        with suppress(Abandoned):
            results = interpreter.run(self.program.graph_module, operands)
        if interpreter.obstacles:
            raise refusal(dict.fromkeys(interpreter.obstacles))
        return interpreter, results

    def _named_tensors(self) -> dict[str, Value]:
        """What a `state_dict` holds. A checkpoint may have a tied weight under one name only."""
        state, tied = self.program.state_dict, defaultdict(list)
        for key, tensor in state.items():
            if key not in self.examples and not tensor.is_complex():
                tied[tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype].append(key)
        used = {key for key, node in _placeholders(self.program).items() if node.users}
        found: dict[str, Value] = {}
        for keys in filter(used.intersection, tied.values()):
            array, names = to_numpy(state[keys[0]]), list(map(self._name, keys))
            value = named_tensor(names, array, array.dtype.name in FLOATS)
            found |= dict.fromkeys(keys, value)
        return found

    def convert(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        return self._outputs(self._run(inputs)[1])

    def _outputs(self, given: list[Any]) -> list[tuple[str, Value]]:
        returned, written = split_outputs(self.program, given)
        names = [*self.document.output_names, *self.state().values()]
        returned = [
            result if isinstance(said, torch.Tensor) else typed(result, _type_of(said))
            for result, said in zip(returned, self.results, strict=True)
        ]
        results = [*returned, *[written[key] for key in self.changed]]
        return [
            (
                name,
                result.pairs() if isinstance(result, Complex) else result,
            )
            for name, result in zip(names, results, strict=True)
        ]

    def trace(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        return self._watch(self._run(inputs)[0].values)

    def trace_pins(self, inputs: list[Value]) -> list[tuple[str, Value]]:
        interpreter, results = self._run(inputs)
        values = {n: v for n, v in interpreter.values.items() if is_quantizer(str(n.target))}
        own, planned = self._watch(values), pinned_steps()
        self.traced += planned
        return [*self._outputs(results), *own, *planned.values()]

    def _watch(self, values: dict[torch.fx.Node, Any]) -> list[tuple[str, Value]]:
        found = [
            (node.name, value)
            for node, value in values.items()
            if node.graph is self.program.graph and node.op == "call_function"
            and isinstance(node.meta.get("val"), torch.Tensor)
            and isinstance(value, Value) and value.data is None and value.dtype in DTYPES
        ]  # fmt: skip
        self.traced = [name for name, _ in found]
        return found

    def watching(self, values: Sequence[str], traits: Traits, part: Part) -> Runner:
        outputs = [TensorInfo(name=name, dtype="float32", shape=None) for name in values]
        first = self.references(outputs, traits, traced=True)[0]
        assert isinstance(first, TorchReference)
        return replace(first, watched=values, part=part).run

    def pinned_references(self, outputs: Sequence[TensorInfo], traits: Traits) -> list[Reference]:
        return self.references(outputs, traits, traced=True, pinned=True)

    def references(
        self, outputs: Sequence[TensorInfo], traits: Traits, traced: bool, pinned: bool = False
    ) -> list[Reference]:
        stored = stored_tensors(self.original)
        for key in self.examples:
            place = self.document.example_places.get(key, len(self.archive.examples))
            example = stored.get(key, next(iter(self.archive.examples[place:]), None))
            if isinstance(example, torch.Tensor):
                traits.examples[self._name(key)] = to_numpy(example)
        # Noise, plans and rounded weights go by the names of the converted nodes. An error inside
        # vmap would leave PyTorch in that state for the next run.
        by_names = traits.random or traits.rounded or traits.plan
        has_vmap = any(target in VMAP_CALLS for target, _ in self.document.nodes)
        return [
            TorchReference(
                self.program if traced or by_names or has_vmap else self.original,
                list(self.examples),
                {key for key, example in self.examples.items() if example.is_complex()},
                self.changed,
                [output.dtype for output in outputs],
                widen,
                self.traced if traced else (),
                pinned,
                traits.rounded,
                traits.plan,
            )
            for widen in ((True, False) if traits.float_types.intersection(HALVES) else (False,))
        ]
