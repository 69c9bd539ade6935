"""Lets one CUDA graph hold the whole call.

A graph replays fixed addresses, so a kernel that reads one of the caller's tensors stays outside
it and splits it in two. Such kernels are moved to the front or, where they also need a computed
value, given a copy of the input. One that takes the call's random key goes to the front too.
"""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax, te

from tensorkiln_compiler.ir import relax_code
from tensorkiln_compiler.ir.host_calls import key_parameter
from tensorkiln_compiler.ir.relax_code import is_tensor_constant, map_operands, op_name, operands

# With fewer launches than this, a graph saves less than a copy costs.
_LEAST_LAUNCHES = 4


def is_one_long_run(module: tvm.IRModule) -> bool:
    """With no branch, no loop and no size that depends on the data."""
    functions = [f for f in module.functions.values() if isinstance(f, relax.Function)]
    code = list(relax_code.bindings(module["main"].body))
    if len(functions) > 1 or any(isinstance(b, relax.MatchCast) for b in code):
        return False
    if any(isinstance(binding.value, relax.If) for binding in code):
        return False
    return sum(op_name(binding.value) == "call_tir" for binding in code) >= _LEAST_LAUNCHES


def stage_inputs(module: tvm.IRModule, input_count: int) -> tvm.IRModule:
    """The tensors after the inputs are separate weights. They stay where they are, as does a
    cache that is written in place."""
    main = module["main"]
    blocks = main.body.blocks
    if len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return module
    bindings = blocks[0].bindings
    builder = relax.BlockBuilder(module)
    weights = set([x for x in main.params if isinstance(x.ty, relax.TensorType)][input_count:])
    writes = [each.value for each in bindings if op_name(each.value) == "call_tir_inplace"]
    weights |= {operands(call)[int(at)] for call in writes for at in call.attrs.inplace_indices}
    external, key = set(main.params) - weights, key_parameter(main)
    front: list[relax.VarBinding] = []
    rest: list[relax.VarBinding] = []
    copies: dict[Any, relax.Var] = {}

    def staged(value: Any) -> Any:
        if (
            value in external
            and value not in copies
            and isinstance(value.ty.shape, relax.ShapeExpr)
        ):
            copy = builder.normalize(
                builder.call_te(_copy, value, primfunc_name_hint="stage_input")
            )
            copies[value] = relax.DataflowVar("staged", copy.ty)
            front.append(relax.VarBinding(copies[value], copy))
        return copies.get(value, value)

    for binding in bindings:
        op = op_name(binding.value)
        computed = [
            x for x in operands(binding.value) if not is_tensor_constant(x) and x not in weights
        ]
        draws = key is not None and op == "call_tir" and _takes(binding.value, key.ty.values[0])
        if op in ("call_tir", "reshape") and (computed or draws) and external.issuperset(computed):
            front.append(binding)
            if op == "reshape":
                external.add(binding.var)
        elif op == "call_tir" and isinstance(binding.var, relax.DataflowVar):
            value = builder.normalize(map_operands(binding.value, staged))
            rest.append(relax.VarBinding(binding.var, value))
        else:
            rest.append(binding)
    body = relax.SeqExpr([relax.DataflowBlock(front + rest)], main.body.body)
    function = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    builder.update_func(module.get_global_var("main"), builder.normalize(function))
    return builder.get()


def _takes(call: relax.Call, scalar: Any) -> bool:
    return any(map(scalar.same_as, call.args[1].fields))


def _copy(source: te.Tensor) -> te.Tensor:
    return te.compute(source.shape, lambda *index: source(*index), "staged")
