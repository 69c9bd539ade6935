"""Keeps FuseOps from joining a value with its users."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import tvm
from tvm import relax

from tensorkiln_compiler.ir.relax_code import map_operands, op_name, rewrite_functions

# It does nothing, and FuseOps cannot see through it.
_BARRIER = "builtin.stop_lift_params"


def with_barriers(
    module: tvm.IRModule,
    cuts: Collection[relax.Var],
    patterns: Mapping[relax.Call, int] | None = None,
) -> tvm.IRModule:
    """The calls in `patterns` get a copy of their kernel, with that pattern for FuseOps."""
    return rewrite_functions(module, _Cutter(module, cuts, patterns or {}))


def without_barriers(module: tvm.IRModule) -> tvm.IRModule:
    return relax.transform.CanonicalizeBindings()(rewrite_functions(module, _Joiner(module)))


@relax.expr_functor.mutator
class _Cutter(relax.PyExprMutator):
    def __init__(
        self, module: tvm.IRModule, cuts: Collection[relax.Var], patterns: Mapping[relax.Call, int]
    ) -> None:
        super().__init__(module)
        self._module, self._cuts, self._patterns = module, cuts, patterns

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if call in self._patterns:
            name, *rest = call.args
            func = self._module[name].with_attr("op_pattern", self._patterns[call])
            copy = self.builder_.add_func(func, name.name_hint)
            call = relax.Call(call.op, [copy, *rest], call.attrs, call.ty_args)
        return self.visit_expr_post_order(map_operands(call, self._past_barrier))

    def _past_barrier(self, value: Any) -> Any:
        if value not in self._cuts:
            return value
        barrier = relax.op.builtin.stop_lift_params(self.visit_expr(value))
        return self.builder_.emit(barrier, "barrier")


@relax.expr_functor.mutator
class _Joiner(relax.PyExprMutator):
    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        return call.args[0] if op_name(call) == _BARRIER else call
