"""Replays a call's kernels as one CUDA graph, where the model allows it."""

from __future__ import annotations

from collections.abc import Mapping

import tvm
from tvm import relax

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.backends.base import Launcher
from tensorkiln_compiler.backends.cuda.stage_inputs import MIN_LAUNCHES, stage_inputs
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.relax_code import bindings, op_name


def choose_launcher(
    module: tvm.IRModule, dims: Mapping[str, DimRange], weights_move: bool
) -> Launcher:
    """A graph replays fixed addresses, so it needs a bound on every size and weights that stay."""
    if unbounded := [name for name, size in dims.items() if not size.max]:
        note = Diagnostic(
            code="no_cuda_graph",
            severity="info",
            stage="legalize",
            message=f"Kernels are launched one by one, as {', '.join(unbounded)} has no bound.",
            fix='Give each symbol a "max" under "dims", and one CUDA graph runs the call.',
        )
        return Launcher([note])
    return GraphLauncher(dims) if not weights_move and _is_one_long_run(module) else Launcher()


def _is_one_long_run(module: tvm.IRModule) -> bool:
    """With no branch, no loop and no size that depends on the data."""
    functions = [f for f in module.functions.values() if isinstance(f, relax.Function)]
    code = list(bindings(module["main"].body))
    if len(functions) > 1 or any(isinstance(b, relax.MatchCast) for b in code):
        return False
    if any(isinstance(binding.value, relax.If) for binding in code):
        return False
    return sum(op_name(binding.value) == "call_tir" for binding in code) >= MIN_LAUNCHES


class GraphLauncher(Launcher):
    marks_findings = True

    def __init__(self, dims: Mapping[str, DimRange]) -> None:
        super().__init__()
        self._dims = dims

    def before_scheduling(self, module: tvm.IRModule) -> tvm.IRModule:
        return stage_inputs(module)

    def before_planning(self, module: tvm.IRModule) -> tvm.IRModule:
        """Each distinct shape is captured once, in memory planned for the largest."""
        if not self._dims:
            return module
        bounds = {name: extents.as_expression(size.max) for name, size in self._dims.items()}
        module = module.clone()
        module["main"] = module["main"].with_attrs(
            {
                "tir_var_upper_bound": bounds,
                "relax.rewrite_cuda_graph.capture_symbolic_vars": list(self._dims),
            }
        )
        return module

    def after_planning(self, module: tvm.IRModule) -> tvm.IRModule:
        with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
            return relax.transform.RewriteCUDAGraph()(module)

    def replays_graph(self, lowered: tvm.IRModule) -> bool:
        return any("cuda_graph_capture" in name.name_hint for name in lowered.get_global_vars())
