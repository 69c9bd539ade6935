"""Plans memory, and lowers Relax to what the virtual machine runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import tvm
from tvm import relax

from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.relax_code import bindings, op_name
from tensorkiln_compiler.packaging.guard_main import guard_main
from tensorkiln_compiler.packaging.order_shape_functions import order_shape_functions


@dataclass(frozen=True)
class Lowered:
    module: tvm.IRModule
    workspace_bytes: int | None
    """None where some size is known only at run time."""


def lower_to_vm(module: tvm.IRModule, dims: Mapping[str, DimRange]) -> Lowered:
    transform = relax.transform
    planned = tvm.transform.Sequential(
        [
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
        ]
    )(module)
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
    )(guard_main(planned, dims))
    return Lowered(lowered, _planned_bytes(planned))


def _planned_bytes(module: tvm.IRModule) -> int | None:
    values = [binding.value for binding in bindings(module["main"].body)]
    sizes = [v.args[0].values[0] for v in values if op_name(v) == "memory.alloc_storage"]
    return sum(map(extents.plain, sizes)) if extents.is_static(*sizes) else None
