"""Keeps each kernel within the number of buffers that the device can bind."""

from __future__ import annotations

import tvm
from tvm import relax

from tensorkiln_compiler.ir.relax_code import bindings, op_name, operands, rewrite_functions
from tensorkiln_compiler.passes.limit_groups import MOST_BUFFERS, PIECE_BUFFERS

_DEPTHS = (256, 32, 16, 8, 6, 4, 3, 2, 1)


def split_wide_concats(module: tvm.IRModule, most: int | None) -> tvm.IRModule:
    """Where the device has no limit, the compiler's time sets one."""
    limit, piece = (most - 1, most - 1) if most else (MOST_BUFFERS, PIECE_BUFFERS)
    functions = (each for each in module.functions.values() if isinstance(each, relax.Function))
    values = (binding.value for function in functions for binding in bindings(function.body))
    if not any(op_name(value) == "concat" and len(operands(value)) > limit for value in values):
        return module
    return rewrite_functions(module, _ConcatSplitter(module, limit, piece))


def fuse_within_limit(module: tvm.IRModule, most: int | None) -> tvm.IRModule:
    """FuseOps cannot count a group's buffers, so groups are made smaller until all fit."""
    if most is None:
        return relax.transform.FuseOps()(module)
    for depth in _DEPTHS:
        with tvm.transform.PassContext(config={"relax.FuseOps.max_depth": depth}):
            grouped = relax.transform.FuseOps()(module)
        if max(map(_buffers, grouped.functions.values())) <= most:
            break
    return grouped


def _buffers(function: tvm.ir.BaseFunc) -> int:
    if not isinstance(function, relax.Function) or "Primitive" not in function.attrs:
        return 0
    types = [*(each.ty for each in function.params), function.body.ty]
    return sum(len(each.fields) if isinstance(each, tvm.ir.TupleType) else 1 for each in types)


@relax.expr_functor.mutator
class _ConcatSplitter(relax.PyExprMutator):
    def __init__(self, module: tvm.IRModule, most: int, piece: int) -> None:
        super().__init__(module)
        self._most, self._piece = most, piece

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") != "relax.concat":
            return call
        joined = call.args[0]
        parts = list(joined.fields) if isinstance(joined, relax.Tuple) else []
        if len(parts) <= self._most:
            return call
        # As a tree, so that each element is copied once for each level.
        while len(parts) > self._piece:
            runs = [parts[at : at + self._piece] for at in range(0, len(parts), self._piece)]
            parts = [
                self.builder_.emit(relax.op.concat(run, call.attrs.axis)) if run[1:] else run[0]
                for run in runs
            ]
        return relax.op.concat(parts, call.attrs.axis)
