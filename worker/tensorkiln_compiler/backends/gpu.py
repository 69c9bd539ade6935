"""What the back ends of all GPUs share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

from tvm import tirx

from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.backends.base import Backend, DeviceCompiler
from tensorkiln_compiler.backends.lift_workspaces import lift_workspaces
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.lowering.dialect import Dialect
from tensorkiln_compiler.passes.fuse_attention import fuse_attention
from tensorkiln_compiler.passes.rows import (
    FLATTEN_VIEWS,
    TIDY,
    precision_rows,
    product_rows,
    quantizer_rows,
)
from tensorkiln_compiler.passes.select_operators import SelectOperators
from tensorkiln_compiler.passes.simplify_views import simplify_views
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.gpu import DLight, GenericBinding, SingleThread, check_bindings
from tensorkiln_compiler.schedules.traces import TraceReplay


class Gpu(Backend):
    """One for which TVM generates every kernel."""

    after_scheduling = (lift_workspaces,)
    search_rules = "cuda"
    trial_seconds = 0.008
    dialect: ClassVar[Dialect]
    # The device that a library needs, with the target's options in braces.
    device: ClassVar[str]
    # The kind of target that DLight is told of, if not the real one.
    dlight_kind: ClassVar[str | None] = None

    def passes(self, precision: Precision) -> Iterator[Sequence[Rule]]:
        yield from product_rows()
        yield from precision_rows(precision)
        # With no kernel of ours, attention is faster as separate products than as a generic one.
        yield fuse_attention(lambda *_: False), *TIDY
        yield from self.layout_rows()
        yield FLATTEN_VIEWS
        yield SelectOperators(transposed=False, tf32=False), simplify_views
        yield from quantizer_rows()

    def layout_rows(self) -> Iterator[Sequence[Rule]]:
        yield from ()

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [*self.general_rules(), GenericBinding(), SingleThread()]

    def general_rules(self) -> list[Candidate]:
        # Not GEMV: where it reorders two output axes, threads read each other's local sums as 0.
        rules = ("Matmul", "Reduction", "GeneralReduction")
        return [TraceReplay(), *[DLight(rule, self.dlight_kind) for rule in rules]]

    def check(self, func: tirx.PrimFunc) -> None:
        check_bindings(func, self.target)

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        return DeviceCompiler(self.dialect)

    def runtime_need(self) -> str:
        return f", built with USE_{self.target.kind.upper()}=ON"

    def device_needs(self, cuda: object) -> list[str]:
        return [self.device.format_map(self.target.resolved)]
