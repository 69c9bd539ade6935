"""Makes the buffers that a GPU function passes between its launches part of the memory plan.

They then share memory with the model's other tensors. TVM would take them from a pool at each
call, which not all its GPU runtimes have.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.relax_code import op_name, rewrite_functions
from tensorkiln_compiler.ir.tir_code import statements, with_root

SUFFIX = "_planned"
"""Ends the name of a function that takes its workspace as parameters."""
PASSES_ALL = "tensorkiln.passes_all"
"""A function with this attribute gives all the buffers that it allocates to its launches."""


def lift_workspaces(module: tvm.IRModule) -> tvm.IRModule:
    functions = module.functions.values()
    if not any(isinstance(f, tirx.PrimFunc) and _shared_buffers(f) for f in functions):
        return module
    return relax.transform.DeadCodeElimination()(rewrite_functions(module, _AddOutputs(module)))


@relax.expr_functor.mutator
class _AddOutputs(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self._module = module

    def visit_call_(self, call: relax.Call) -> Any:
        call = self.visit_expr_post_order(call)
        if op_name(call) != "call_tir" or not isinstance(call.ty, relax.TensorType):
            return call
        name, func = call.args[0].name_hint, self._module[call.args[0]]
        buffers = _shared_buffers(func)
        sizes = _symbol_values(func, call)
        needed = {var for b in buffers for size in b.shape for var in extents.symbols(size)}
        if not buffers or not needed <= sizes.keys():
            return call
        root = func.body.block
        kept = [buffer for buffer in root.alloc_buffers if buffer not in set(buffers)]
        body = with_root(func, root.body, kept).body
        wider = tirx.PrimFunc([*func.params, *buffers], body, func.ret_type, func.attrs)
        types = [
            relax.TensorType([extents.substitute(size, sizes) for size in b.shape], str(b.dtype))
            for b in buffers
        ]
        callee = self.builder_.add_func(wider, name + SUFFIX)
        results = self.builder_.emit(relax.call_tir(callee, call.args[1], [call.ty, *types]))
        return relax.TupleGetItem(results, 0)


def _symbol_values(func: tirx.PrimFunc, call: relax.Call) -> dict[tirx.Var, Any]:
    """What the function's symbols stand for at a call."""
    values = {}
    for param, argument in zip(func.params, [*call.args[1].fields, call], strict=False):
        if not tirx.is_buffer_var(param):
            values[param] = argument
        elif isinstance(argument.ty.shape, relax.ShapeExpr):
            pairs = zip(param.shape, argument.ty.shape.values, strict=True)
            values.update((size, value) for size, value in pairs if isinstance(size, tirx.Var))
    return values


def _shared_buffers(func: tirx.PrimFunc) -> list[tirx.Var]:
    if not isinstance(func.body, s_tir.SBlockRealize):
        return []
    root = func.body.block
    if PASSES_ALL in func.attrs:
        return list(root.alloc_buffers)
    touched = [_buffers_in(statement) for statement in statements(root.body)]
    return [
        buffer
        for buffer in root.alloc_buffers
        if buffer.scope() == "global" and sum(buffer in used for used in touched) > 1
    ]


def _buffers_in(statement: Any) -> set[tirx.Var]:
    found: set[tirx.Var] = set()
    callbacks = [
        (tvm.ir.TensorLoad, lambda load: found.add(load.source)),
        (tirx.BufferStore, lambda store: found.add(store.buffer)),
    ]
    tvm_ffi.structural_walk(statement, callbacks)
    return found
