"""Gives a fused group one parameter for all its symbolic sizes.

FuseOps passes a symbol that occurs in some shape inside a shape parameter, and one that occurs in
none as a scalar. FuseTIR fails on a group that has both, such as `arange(length) + offset`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax


def merge_size_params(module: tvm.IRModule) -> tvm.IRModule:
    functions = {n: f for n, f in module.functions_items() if isinstance(f, relax.Function)}
    mixed = [name for name, function in functions.items() if _is_mixed(function)]
    if not mixed:
        return module
    rewriter = _MergedCalls(module)
    for name in mixed:
        group = functions[name]
        tensors, sizes = _split(group.params)
        params = [*tensors, relax.Var("sizes", relax.ShapeType(sizes))]
        merged = relax.Function(params, group.body, group.ret_ty, group.is_pure, group.attrs)
        # A new name, since the type of the old one cannot be changed.
        rewriter.renamed[name] = rewriter.builder_.add_func(merged, name.name_hint)
    for name, function in functions.items():
        if "Primitive" not in function.attrs:
            rewriter.builder_.update_func(name, rewriter.visit_expr(function))
    return relax.transform.DeadCodeElimination()(rewriter.builder_.get())


def _is_mixed(function: relax.Function) -> bool:
    has_shape = any(isinstance(param.ty, relax.ShapeType) for param in function.params)
    return (
        "Primitive" in function.attrs
        and has_shape
        and any(map(tvm.ir.is_prim_expr, function.params))
    )


def _split(operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    tensors, sizes = [], []
    for operand in operands:
        if tvm.ir.is_prim_expr(operand):
            sizes.append(operand)
        elif isinstance(operand.ty, relax.ShapeType):
            sizes += operand.ty.values
        else:
            tensors.append(operand)
    return tensors, sizes


@relax.expr_functor.mutator
class _MergedCalls(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module)
        self.renamed: dict[tvm.ir.GlobalVar, tvm.ir.GlobalVar] = {}

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        if call.op not in self.renamed:
            return self.visit_expr_post_order(call)
        tensors, sizes = _split([self.visit_expr(argument) for argument in call.args])
        return relax.Call(self.renamed[call.op], [*tensors, relax.ShapeExpr(sizes)])
