"""Reads and rewrites Relax code as TVM holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import relax


def is_tensor_constant(expression: Any) -> bool:
    return isinstance(expression, tvm.ir.GenericConst) and isinstance(
        expression.ty, relax.TensorType
    )


def map_operands(expression: Any, change: Callable[[Any], Any]) -> Any:
    """The expression with `change` applied to each value that it takes, in a fixed order."""

    def visit(operand: Any) -> Any:
        if isinstance(operand, relax.Tuple):
            return relax.Tuple([visit(item) for item in operand.fields])
        is_value = isinstance(operand, relax.Var) and not tvm.ir.is_prim_expr(operand)
        return change(operand) if is_value or is_tensor_constant(operand) else operand

    if isinstance(expression, relax.Call):
        arguments = [visit(argument) for argument in expression.args]
        return relax.Call(expression.op, arguments, expression.attrs, expression.ty_args)
    if isinstance(expression, relax.TupleGetItem):
        return relax.TupleGetItem(visit(expression.tuple_value), expression.index)
    return visit(expression)


def operands(expression: Any) -> list[Any]:
    found: list[Any] = []

    def note(operand: Any) -> Any:
        found.append(operand)
        return operand

    map_operands(expression, note)
    return found


def rewrite_functions(module: tvm.IRModule, mutator: relax.PyExprMutator) -> tvm.IRModule:
    """Runs a mutator that was made for `module` over each of its Relax functions."""
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            mutator.builder_.update_func(name, mutator.visit_expr(function))
    return mutator.builder_.get()


def op_name(expression: Any) -> str:
    if isinstance(expression, relax.Call) and isinstance(expression.op, tvm.ir.Op):
        return str(expression.op.name).removeprefix("relax.")
    return "item" if isinstance(expression, relax.TupleGetItem) else "other"


def returned_types(function: relax.Function) -> list[Any]:
    whole = function.ret_ty
    return list(whole.fields) if isinstance(whole, relax.TupleType) else [whole]


def bindings(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    """Every binding of a function's body, those inside branches too."""
    for block in body.blocks:
        for binding in block.bindings:
            if isinstance(binding.value, relax.If):
                yield from bindings(binding.value.true_branch)
                yield from bindings(binding.value.false_branch)
            yield binding
