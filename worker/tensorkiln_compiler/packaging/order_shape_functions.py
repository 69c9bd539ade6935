"""Gives the functions that compute sizes on the host one form, and names in the order of use.

TVM orders their independent stores by address, and then merges those that happen to be equal, so
a library's bytes would change from run to run.
"""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from tensorkiln_compiler.ir.relax_code import rewrite_functions


def order_shape_functions(module: tvm.IRModule) -> tvm.IRModule:
    found = {
        name: _ordered(func)
        for name, func in module.functions_items()
        if name.name_hint.startswith("shape_func") and "tirx.is_host_func" in func.attrs
    }
    if not found:
        return module
    others = module.clone()
    for name in found:
        del others[name]
    return rewrite_functions(others, _RenamedCalls(others, found))


def _ordered(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if isinstance(func.body, tirx.SeqStmt):
        stores = sorted(func.body.seq, key=lambda store: store.indices[0].value)
        func = func.with_body(tirx.SeqStmt(stores))
    return func.without_attr("global_symbol")


@relax.expr_functor.mutator
class _RenamedCalls(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, funcs: dict[tvm.ir.GlobalVar, tirx.PrimFunc]) -> None:
        super().__init__(module)
        self._funcs = funcs

    def visit_global_var_(self, name: tvm.ir.GlobalVar) -> tvm.ir.GlobalVar:
        if name not in self._funcs:
            return name
        return self.builder_.add_func(self._funcs[name], "shape_func")
