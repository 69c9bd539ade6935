"""Runs the original PyTorch graph, operator by operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tensorkiln_compiler.frontends.plan import START, Part, Plan, Quantizer, Weights
from tensorkiln_compiler.frontends.pytorch.interpreter import to_numpy
from tensorkiln_compiler.frontends.pytorch.planned import steps_of
from tensorkiln_compiler.frontends.pytorch.randomness import is_random, library_draw
from tensorkiln_compiler.frontends.pytorch.rounding import TORCH_HALVES, Rounder
from tensorkiln_compiler.frontends.rounding import Rounding
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.operators.packed import BlockWeights


def stored_tensors(program: ExportedProgram) -> dict[str, torch.Tensor]:
    return {**program.state_dict, **program.constants}


def input_keys(program: ExportedProgram) -> list[str]:
    """For each placeholder, the name of the weight or of the input."""
    specs = program.graph_signature.input_specs
    return [spec.arg.name if spec.kind == InputKind.USER_INPUT else spec.target for spec in specs]


def split_outputs(
    program: ExportedProgram, results: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """What the model returns, and the new values of the tensors that it changes."""
    pairs = list(zip(program.graph_signature.output_specs, results, strict=True))
    returned = [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]
    return returned, {
        spec.target: result for spec, result in pairs if spec.kind != OutputKind.USER_OUTPUT
    }


class _ReferenceRun(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        widen: bool,
        rounding: Rounding | None,
        watched: Sequence[str] = (),
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.widen, self.seen = widen, dict.fromkeys(watched)
        self.rounding, self.rounder = rounding, Rounder(rounding) if rounding else None
        self.pinned: dict[str, torch.Tensor] = {}
        self.matrices: Mapping[str, torch.Tensor] = {}
        self.plan: Plan = {}
        self.part: Part = "whole"

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = super().fetch_args_kwargs_from_env(node)
        if (matrix := self.matrices.get(node.name)) is not None:
            place = 2 if "addmm" in str(node.target) else 1
            matrix = matrix.T if "linear" in str(node.target) else matrix
            args = (*args[:place], matrix.to(args[place].dtype), *args[place + 1 :])
        if change := self.plan.get(node.name):
            args = tuple(
                self._planned(change.operands[place], x) if place in change.operands else x
                for place, x in enumerate(args)
            )
        return args, kwargs

    def _planned(self, how: Quantizer | Weights, operand: torch.Tensor) -> torch.Tensor:
        if isinstance(how, Weights):
            return torch.from_numpy(how.widened()).to(operand.dtype)
        steps = steps_of(operand, how)
        self._note(how.name, steps)
        steps = self.pinned.get(how.name, steps)
        return ((steps.float() - how.zero) * how.scale).to(operand.dtype)

    def _note(self, name: str, value: Any) -> None:
        if name in self.seen and self.part == "peak":
            self.seen[name] = value.abs().max() if value.numel() else 0.0
        elif name in self.seen:
            self.seen[name] = (value.flatten()[:START] if self.part == "start" else value).clone()

    def run_node(self, node: fx.Node) -> Any:
        if self.rounder and node.op == "call_function":
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            result = self.call_function(node.target, self.rounder.operands(node, args), kwargs)
            result = self.rounder.result(node, args, result)
        else:
            result = super().run_node(node)
        if is_random(node):
            result = library_draw(node, self.fetch_args_kwargs_from_env(node)[0], result)
        if (change := self.plan.get(node.name)) and change.shift is not None:
            result = result + torch.from_numpy(change.shift).to(result.dtype)
        self._note(node.name, result)
        return self.pinned.get(node.name, result)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if "_assert_tensor_metadata" in str(target):
            return None
        if isinstance(target, torch._ops.HigherOrderOperator):
            # Called eagerly, PyTorch's control flow would compile its bodies first.
            bodies = [
                _ReferenceRun(a, self.widen, self.rounding).run
                if isinstance(a, fx.GraphModule)
                else a
                for a in args
            ]
            return _CONTROL_FLOW[target.__name__](*bodies)
        if self.widen and target is not torch.ops.aten.view.dtype:
            args, kwargs = fx.node.map_aggregate(
                (args, kwargs),
                lambda a: torch.float32 if isinstance(a, torch.dtype) and a in TORCH_HALVES else a,
            )
        return target(*args, **kwargs)


def _while_loop(test: Any, body: Any, state: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    while all(torch.utils._pytree.tree_leaves(test(*state, *others))):
        state = body(*state, *others)
    return state


def _scan(
    body: Any, state: Sequence[Any], lines: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    outputs = []
    for items in zip(*lines, strict=True):
        results = body(*state, *items, *others)
        state = results[: len(state)]
        outputs.append(results[len(state) :])
    return [*state, *map(torch.stack, zip(*outputs, strict=True))]


def _associative_scan(combine: Any, lines: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    totals: list[Any] = []
    for items in zip(*lines, strict=True):
        totals.append(combine(*totals[-1], *items, *others) if totals else items)
    return list(map(torch.stack, zip(*totals, strict=True)))


_CONTROL_FLOW: dict[str, Any] = {
    "cond": lambda test, yes, no, operands: (yes if test else no)(*operands),
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, lines, others: _scan(body, [], lines, others),
    "wrap_with_set_grad_enabled": lambda _, body, *operands: body(*operands),
    "associative_scan": _associative_scan,
}


@dataclass
class TorchReference:
    program: ExportedProgram
    # The library's inputs, by their keys; which are complex; and which it gives back changed.
    inputs: Sequence[str]
    complex_inputs: set[str]
    changed: Sequence[str]
    dtypes: Sequence[str]
    # In place of half precision, which on a CPU is slow and rounds worse than the library does.
    widen: bool
    # The nodes whose values to give in place of the outputs.
    watched: Sequence[str] = ()
    # Whether those follow the outputs instead, and later nodes read further inputs in their place.
    pinned: bool = False
    # By node, the matrices to multiply by in place of the model's own.
    rounded: Mapping[str, BlockWeights] = field(default_factory=dict)
    plan: Plan = field(default_factory=dict)
    # How much of each watched value is given.
    part: Part = "whole"

    def __post_init__(self) -> None:
        self.name = f"PyTorch {torch.__version__}{' in float32' * self.widen}"

    def for_timing(self) -> TorchReference:
        return self

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if self.widen and tensor.dtype in TORCH_HALVES else tensor

    @cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        return {
            name: self._widened(tensor) for name, tensor in stored_tensors(self.program).items()
        }

    @cached_property
    def _matrices(self) -> dict[str, torch.Tensor]:
        return {node: torch.from_numpy(each.widened()) for node, each in self.rounded.items()}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return self._widened(torch.tensor(array.view(np.int16)).view(torch.bfloat16))
        return self._widened(torch.tensor(array))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.run_rounded(inputs, None)

    def run_rounded(
        self, inputs: Sequence[np.ndarray], rounding: Rounding | None
    ) -> list[np.ndarray]:
        given, tensors = dict(self._weights), map(self._tensor, inputs)
        for key, tensor in zip(self.inputs, tensors, strict=False):
            given[key] = torch.view_as_complex(tensor) if key in self.complex_inputs else tensor
        walker = _ReferenceRun(self.program.graph_module, self.widen, rounding, self.watched)
        walker.pinned = dict(zip(self.watched if self.pinned else (), tensors, strict=True))
        walker.matrices, walker.plan, walker.part = self._matrices, self.plan, self.part
        with torch.no_grad():
            results = walker.run(
                *[given[key] for key in input_keys(self.program)], enable_io_processing=False
            )
        returned, written = split_outputs(self.program, results)
        outputs = [*returned, *[written.get(key, given[key]) for key in self.changed]]
        if self.watched:
            outputs = [*(outputs if self.pinned else ()), *walker.seen.values()]
        arrays = [
            to_numpy(
                torch.as_tensor(output, dtype=torch.float64 if isinstance(output, float) else None)
            )
            for output in outputs
        ]
        with np.errstate(over="ignore"):
            return [
                array.astype(dtype) if self.widen and dtype in HALVES else array
                for array, dtype in zip(arrays, self.dtypes, strict=True)
            ]
