"""Lets an output be a view of a kernel's result.

`RewriteDataflowReshape` leaves every reshape at an output as a copy, since a view could be of an
input, a weight or another output. One of a tensor that nothing else uses is none of those.
"""

from __future__ import annotations

from collections import Counter

import tvm
from tvm import relax

from tensorkiln_compiler.ir.relax_code import bindings, op_name, operands


def view_outputs(module: tvm.IRModule) -> tvm.IRModule:
    """Gives each such reshape a variable inside its block, which is what that pass looks for."""
    main = module["main"]
    uses = Counter(value for each in bindings(main.body) for value in operands(each.value))

    def is_reshape(value: relax.Expr) -> bool:
        return op_name(value) == "call_tir" and relax.analysis.has_reshape_pattern(
            module[value.args[0]]
        )

    def rebound(block: relax.DataflowBlock) -> relax.DataflowBlock:
        own, code = set(), []
        for each in block.bindings:
            is_inner = isinstance(each.var, relax.DataflowVar)
            if not is_reshape(each.value):
                if is_inner and op_name(each.value) == "call_tir" and uses[each.var] == 1:
                    own.add(each.var)
            elif not is_inner and own.issuperset(operands(each.value)):
                view = relax.DataflowVar("view", each.var.ty)
                code += [relax.VarBinding(view, each.value), relax.VarBinding(each.var, view)]
                continue
            code.append(each)
        return relax.DataflowBlock(code)

    blocks = [rebound(b) if isinstance(b, relax.DataflowBlock) else b for b in main.body.blocks]
    builder, body = relax.BlockBuilder(module), relax.SeqExpr(blocks, main.body.body)
    function = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    builder.update_func(module.get_global_var("main"), builder.normalize(function))
    return builder.get()
