"""Plans memory, marks CUDA graphs, and lowers Relax to what the virtual machine runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import tvm
from tvm import relax

from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.backends.cuda.stage_inputs import MIN_LAUNCHES
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.relax_code import bindings, op_name
from tensorkiln_compiler.packaging.guard_main import guard_main
from tensorkiln_compiler.packaging.order_shape_functions import order_shape_functions


@dataclass(frozen=True)
class Lowered:
    module: tvm.IRModule
    workspace_bytes: int | None
    """None where some size is known only at run time."""
    cuda_graph: bool


def allows_cuda_graph(module: tvm.IRModule, dims: Mapping[str, DimRange]) -> bool:
    """A graph needs fixed addresses, hence a bound on every size, and no branch or loop."""
    functions = [f for f in module.functions.values() if isinstance(f, relax.Function)]
    code = list(bindings(module["main"].body))
    if len(functions) > 1 or any(isinstance(b, relax.MatchCast) for b in code):
        return False
    if any(isinstance(binding.value, relax.If) for binding in code):
        return False
    launches = sum(op_name(binding.value) == "call_tir" for binding in code)
    return launches >= MIN_LAUNCHES and all(size.max is not None for size in dims.values())


def lower_to_vm(module: tvm.IRModule, dims: Mapping[str, DimRange], cuda_graph: bool) -> Lowered:
    transform = relax.transform
    if cuda_graph and dims:
        module = module.clone()
        bounds = {name: extents.as_expression(size.max) for name, size in dims.items()}
        # Each distinct shape is captured once, in memory planned for the largest.
        module["main"] = module["main"].with_attrs(
            {
                "tir_var_upper_bound": bounds,
                "relax.rewrite_cuda_graph.capture_symbolic_vars": list(dims),
            }
        )
    planned = tvm.transform.Sequential(
        [
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
        ]
    )(module)
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": cuda_graph}):
        captured = transform.RewriteCUDAGraph()(planned) if cuda_graph else planned
    lowered = tvm.transform.Sequential(
        [
            transform.LowerAllocTensor(),
            transform.KillAfterLastUse(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            tvm.transform.module_pass(lambda module, _: order_shape_functions(module), opt_level=0),
            transform.AttachGlobalSymbol(),
        ]
    )(guard_main(captured, dims, marks=cuda_graph))
    has_graph = any("cuda_graph_capture" in name.name_hint for name in lowered.get_global_vars())
    return Lowered(lowered, _planned_bytes(planned), has_graph)


def _planned_bytes(module: tvm.IRModule) -> int | None:
    values = [binding.value for binding in bindings(module["main"].body)]
    sizes = [v.args[0].values[0] for v in values if op_name(v) == "memory.alloc_storage"]
    return sum(map(extents.plain, sizes)) if extents.is_static(*sizes) else None
