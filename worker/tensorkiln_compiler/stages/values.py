"""What each stage hands to the next. A value holds nothing that later stages do not need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import tvm

from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.records import TuningRecord
from tensorkiln_compiler.frontends.model import ImportedModel, SeparateWeights
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.passes.program import Program
from tensorkiln_compiler.schedules.choice import Choice, Option


class StageValue:
    def listing(self) -> tvm.IRModule | None:
        """For `dump_ir`."""
        return None

    def chosen(self) -> Sequence[Choice]:
        """The kernels' schedules, once there are any."""
        return ()


@dataclass(frozen=True)
class Imported(StageValue):
    model: ImportedModel
    module: tvm.IRModule
    weights: SeparateWeights | None = None

    def listing(self) -> tvm.IRModule:
        return self.module


@dataclass(frozen=True)
class Rewritten(StageValue):
    model: ImportedModel
    program: Program
    weights: SeparateWeights | None

    def listing(self) -> tvm.IRModule:
        return self.program.to_module()


@dataclass(frozen=True)
class Fused(StageValue):
    model: ImportedModel
    module: tvm.IRModule
    kernels: list[FusedKernel]
    is_one_graph: bool
    recipe: Recipe

    def listing(self) -> tvm.IRModule:
        return self.module


@dataclass(frozen=True)
class Scheduled(StageValue):
    fused: Fused
    choices: list[Choice]
    # By key, the options that stored records gave.
    stored: dict[str, Option]
    # Those of the request, and then those that tuning made.
    records: list[TuningRecord]

    def listing(self) -> tvm.IRModule:
        module = self.fused.module.clone()
        for choice in self.choices:
            module[choice.kernel.name] = choice.func
        return module

    def chosen(self) -> Sequence[Choice]:
        return self.choices


@dataclass(frozen=True)
class Built(StageValue):
    """The library is at the context's path."""

    model: ImportedModel
    choices: list[Choice]
    records: list[TuningRecord]

    @property
    def kernels(self) -> list[FusedKernel]:
        return [choice.kernel for choice in self.choices]

    def chosen(self) -> Sequence[Choice]:
        return self.choices
