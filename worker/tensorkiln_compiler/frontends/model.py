"""What a front end hands to the rest of the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import tvm
from tvm import relax

from tensorkiln.contract.manifest import Metadata
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.recipe import StandIn
from tensorkiln.contract.report import Signature
from tensorkiln_compiler.frontends.outline import Outline
from tensorkiln_compiler.frontends.plan import Part, Plan
from tensorkiln_compiler.frontends.rounding import Rounding
from tensorkiln_compiler.operators.packed import BlockWeights

Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Reference(Protocol):
    """The original model in its own runtime."""

    name: str

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...

    def run_rounded(self, inputs: Sequence[np.ndarray], rounding: Rounding) -> list[np.ndarray]:
        """The outputs when the model's values are rounded as a build may round them."""

    def for_timing(self) -> Reference:
        """The runtime as its users set it up, with nothing turned off for exactness."""


@dataclass
class Traits:
    """What conversion saw of a model that decides how it is verified."""

    # For an input that indexes a table, the table's length.
    index_limits: dict[str, int] = field(default_factory=dict)
    # For a symbol that takes only every nth size, n and the remainder.
    strides: dict[str, tuple[int, int]] = field(default_factory=dict)
    # For a symbol that follows from the others, its size given theirs.
    derived: dict[str, Callable[[Mapping[str, int]], int]] = field(default_factory=dict)
    # Whether the library takes these sizes of its symbols, given that each is within its range.
    accepts: Callable[[Mapping[str, int]], bool] = lambda sizes: True
    # Values that the file itself suggests for an input.
    examples: dict[str, np.ndarray] = field(default_factory=dict)
    # For an integer input, the numbers that a branch compares it with.
    compared: dict[str, set[int]] = field(default_factory=dict)
    # The derived symbols that may also be 1, and are then broadcast.
    stretched: list[str] = field(default_factory=list)
    float_types: set[str] = field(default_factory=set)
    quantized: bool = False
    takes_phase: bool = False
    random: bool = False
    # The original takes only the rows of its cache that hold something, and returns more.
    cache_grows: bool = False
    # The inputs of the cache that the library holds in float16, and the original in float32.
    cache_rounded: list[str] = field(default_factory=list)
    # For each node whose matrix `weight_precision` has rounded, what it multiplies by instead.
    rounded: dict[str, BlockWeights] = field(default_factory=dict)
    # For each pattern of `keep_precision`, the nodes that it matches.
    kept: dict[str, set[str]] = field(default_factory=dict)
    # How the model is quantized, in conversion and in its references alike.
    plan: Plan = field(default_factory=dict)

    def complete(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes, with each derived symbol set to what the others make it."""
        return {**sizes, **{name: derive(sizes) for name, derive in self.derived.items()}}


@dataclass
class SeparateWeights:
    """The model's named tensors, in a build with `weights: separate`."""

    # The last parameters of `main`, each with its names (several if it is tied) and its value.
    params: dict[relax.Var, tuple[list[str], np.ndarray]] = field(default_factory=dict)
    # Digests of those that became constants.
    fixed: dict[str, str] = field(default_factory=dict)
    # Every name, also of those that the graph does not read.
    names: list[str] = field(default_factory=list)
    # For an ONNX file, the digest of its graph.
    graph: str = ""
    stand_ins: dict[str, StandIn] = field(default_factory=dict)


@dataclass
class TracedModel:
    """The model with the values of its nodes as outputs, in the order of the graph."""

    module: tvm.IRModule
    nodes: list[str]
    references: list[Reference]


@dataclass
class ImportedModel:
    """A model as Relax.

    `main` takes the signature's tensors and returns a tensor or a flat tuple. Weights are
    constants unless `weights` has them. Each call's span has the model's node as its source name.
    A symbolic dimension's variable is named as in the signature, whose `dims` has every symbol
    of the inputs with `typical` set. A loop is a further Relax function that calls itself.
    """

    module: tvm.IRModule
    signature: Signature
    reference: Reference
    # The same model, converted again to follow a plan; the flag says whether for a CPU.
    planned: Callable[[Plan, bool], ImportedModel]
    # The original when it follows a plan.
    following: Callable[[Plan], Runner]
    # The same, giving a part of each of the named values instead, in float32.
    watching: Callable[[Sequence[str], Plan, Part], Runner]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    traits: Traits = field(default_factory=Traits)
    # Asked in turn when `reference` cannot run the model or disagrees with the library.
    second_opinions: list[Reference] = field(default_factory=list)
    # Set when `module` holds kernels that are already bound to GPU threads, or may be let go.
    convert_for_cpu: Callable[[], tvm.IRModule] | None = None
    # Converts again for finding a fault; the argument says whether for a CPU.
    trace: Callable[[bool], TracedModel] | None = None
    # The same for the values that verification pins: see `ModelSource.pinned_references`.
    trace_pins: Callable[[bool], TracedModel] | None = None
    # With `weight_precision`, the references have the library's weights, and this the model's own.
    unrounded: Reference | None = None
    # With a plan, the references follow it, and this is the float model.
    original: Reference | None = None
    # Until the layers' precisions are chosen, if they are; then the nodes that are not lowered.
    outline: Outline | None = None
    kept: frozenset[str] = frozenset()
    weights: SeparateWeights | None = None
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def float_reference(self) -> Reference:
        """The model as it came."""
        return self.original or self.unrounded or self.reference

    def module_for_cpu(self) -> tvm.IRModule:
        """The same graph, fit to be built for a CPU whatever the request's target is."""
        return self.convert_for_cpu() if self.convert_for_cpu else self.module
