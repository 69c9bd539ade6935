"""Puts each kernel's scalar sizes in the order of their names.

TVM takes them from a set, once when it legalizes and again when it fuses. Their order then changes
from run to run, and with it the library's bytes, which kernels count as equal, and their keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import block_builder
from tvm.relax.utils import gen_call_tir_inputs

from tensorkiln_compiler.ir.relax_code import op_name, rewrite_functions


def order_when_legalizing() -> None:
    """LegalizeOps makes its own builder, so there is no subclass to give it."""

    def generate(*arguments: Any, **options: Any) -> tuple[tirx.PrimFunc, list[Any], Any]:
        func, operands, types = gen_call_tir_inputs(*arguments, **options)
        return *_ordered(func, operands), types

    block_builder.gen_call_tir_inputs = generate


def order_size_params(module: tvm.IRModule) -> tvm.IRModule:
    return rewrite_functions(module, _ReorderedCalls(module))


@relax.expr_functor.mutator
class _ReorderedCalls(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self._funcs = dict(module.functions_items())

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if op_name(call) != "call_tir":
            return call
        name, operands, *rest = call.args
        func, operands = _ordered(self._funcs[name], operands.fields)
        if func.same_as(self._funcs[name]):
            return call
        self.builder_.update_func(name, func)
        return relax.Call(call.op, [name, relax.Tuple(operands), *rest], call.attrs, call.ty_args)


def _ordered(func: tirx.PrimFunc, operands: Sequence[Any]) -> tuple[tirx.PrimFunc, list[Any]]:
    params, operands = list(func.params), list(operands)
    places = [place for place, each in enumerate(operands) if tvm.ir.is_prim_expr(each)]
    order = sorted(places, key=lambda place: params[place].name)
    if order == places:
        return func, operands
    moved = dict(zip(places, order, strict=True))
    params, operands = (
        [items[moved.get(place, place)] for place in range(len(items))]
        for items in (params, operands)
    )
    return tirx.PrimFunc(params, func.body, func.ret_type, attrs=func.attrs), operands
