"""Puts the chosen schedules into the module and builds it, dropping any that will not compile."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import Origin
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.report import Signature
from tensorkiln.targets.levels import older_levels
from tensorkiln_compiler.backends.lift_workspaces import SUFFIX
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.packaging.library import build_kernel, build_library
from tensorkiln_compiler.packaging.lower_to_vm import Lowered, lower_to_vm
from tensorkiln_compiler.schedules.choice import Choice


@dataclass(frozen=True)
class Assembly:
    """A fused module, and where its library goes."""

    module: tvm.IRModule
    signature: Signature
    target: Target
    path: Path
    cache: Path | None
    examples: Mapping[str, np.ndarray] | None = None
    recipe: Recipe | None = None
    origin: Origin | None = None

    def build(self, choices: Sequence[Choice]) -> tuple[Lowered, list[str]]:
        """The module as it was built, and what the library needs at run time."""
        # Records are the newest level's. An older one takes the rules' picks.
        levels = [
            (level, [Choice(each.kernel, backend_for(level)) for each in choices])
            for level in older_levels(self.target)
        ]
        older = [picks for _, picks in levels]
        try:
            return self._build(choices, older)
        except (KilnError, RuntimeError, ValueError):
            # A schedule can look sound and still fail in code generation, so each kernel is now
            # built alone, down its list of candidates.
            groups = [(self.target, choices), *levels]
            pairs = [(choice, target) for target, picks in groups for choice in picks]
            with ThreadPoolExecutor() as threads:
                demoted = list(threads.map(lambda pair: self._demote_until_built(*pair), pairs))
            if not any(demoted):
                raise
        return self._build(choices, older)

    def _build(
        self, choices: Sequence[Choice], older: Sequence[Sequence[Choice]]
    ) -> tuple[Lowered, list[str]]:
        module = self.module.clone()
        for choice in choices:
            module[choice.kernel.name] = choice.func
        for module_pass in backend_for(self.target).after_scheduling:
            module = module_pass(module)
        names = {name.name_hint for name in module.get_global_vars()}
        nodes = {c.kernel.name + end: list(c.kernel.nodes) for c in choices for end in ("", SUFFIX)}
        kernels = {name: nodes[name] for name in sorted(names & nodes.keys())}
        lowered = lower_to_vm(module, self.signature.dims)
        return lowered, build_library(
            lowered.module,
            self.target,
            self.path,
            self.cache,
            signature=self.signature,
            examples=self.examples,
            recipe=self.recipe,
            origin=self.origin and self.origin.model_copy(update={"kernels": kernels}),
            older=[{each.kernel.name: each.func for each in picks} for picks in older],
        )

    def _demote_until_built(self, choice: Choice, target: Target) -> bool:
        first = choice.option
        while True:
            try:
                with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                    build_kernel(choice.func, target, Path(scratch, "kernel.so"), self.cache)
            except (KilnError, RuntimeError, ValueError) as error:
                if isinstance(error, KilnError) and error.problem.code != "codegen_failed":
                    raise
                choice.demote(error)
            else:
                return choice.option != first
