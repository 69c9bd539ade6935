"""A product of few rows that also writes its keys and values into their caches.

TVM fuses no kernel with one of two readers of its result, which here are the write and the
attention. So the two kernels are joined afterwards.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.cache_writes import CacheRows
from tensorkiln_compiler.backends.cuda.few_rows import FewRows
from tensorkiln_compiler.backends.cuda.source_kernel import Launch, launcher
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import ANCHOR
from tensorkiln_compiler.ir.relax_code import op_name, operands
from tensorkiln_compiler.ir.tir_code import statements, with_root
from tensorkiln_compiler.operators.cache import CacheWrite, ProductAndWrite
from tensorkiln_compiler.passes.fuse_kernels import Origins
from tensorkiln_compiler.schedules.candidate import Settings

Code = dict[relax.Var, Any]
"""The value of each variable, in the order of a dataflow block."""


def join_writes_to_products(
    module: tvm.IRModule, nodes: Origins, target: Target, sizes: Mapping[str, int]
) -> tuple[tvm.IRModule, Origins]:
    main = module["main"]
    blocks = main.body.blocks
    if len(blocks) != 1 or not isinstance(blocks[0], relax.DataflowBlock):
        return module, nodes
    if any(isinstance(binding, relax.MatchCast) for binding in blocks[0].bindings):
        return module, nodes
    code: Code = {binding.var: binding.value for binding in blocks[0].bindings}
    builder, nodes, joined = relax.BlockBuilder(module), dict(nodes), dict[Any, Any]()
    for written in [var for var, value in code.items() if op_name(value) == "call_tir_inplace"]:
        write = FusedKernel(name := code[written].args[0].name_hint, module[name])
        if not isinstance(write.written_operator, CacheWrite):
            continue
        result, other = operands(code[written])[2:4]
        if not result.same_as(other) or op_name(code.get(result)) != "call_tir":
            continue
        product = FusedKernel(name := code[result].args[0].name_hint, module[name], sizes)
        if (names := (product.name, write.name)) not in joined:
            func = _definition(product, write) if FewRows().space(product, target) else None
            joined[names] = None if func is None else builder.add_func(func, "_".join(names))
        if joined[names] is not None and (changed := _call(joined[names], code, result, written)):
            code = changed
            nodes[joined[names].name_hint] = [node for n in names for node in nodes.get(n, ())]
    if all(func is None for func in joined.values()):
        return module, nodes
    block = relax.DataflowBlock([relax.VarBinding(*binding) for binding in code.items()])
    body = relax.SeqExpr([block], main.body.body)
    function = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
    builder.update_func(module.get_global_var("main"), builder.normalize(function))
    return relax.transform.DeadCodeElimination()(builder.get()), nodes


def _definition(product: FusedKernel, write: FusedKernel) -> tirx.PrimFunc:
    assert isinstance(write.written_operator, CacheWrite)
    *inputs, result = product.func.params
    firsts, root = write.written_operator.firsts, product.func.body.block
    places = tirx.decl_buffer(result.shape[:2], "int64", "places", layout=None)
    rows = CacheRows(write.buffers[:2], [result] * 2, places, firsts)
    body = tirx.SeqStmt([*statements(root.body), *rows.loops()])
    body = with_root(product.func, body, root.alloc_buffers).body
    func = tirx.PrimFunc([*inputs, *rows.caches, places, result], body)
    operator = ProductAndWrite(firsts).annotation()[ANCHOR]
    return func.with_attr({ANCHOR: operator, "tirx.is_scheduled": True})


def _call(func: relax.GlobalVar, code: Code, result: relax.Var, written: relax.Var) -> Code | None:
    """With one call in the write's place, unless something needs the product's result earlier."""
    earlier = list(code)[list(code).index(result) : list(code).index(written)]
    if any(result in set(operands(code[var])) for var in earlier):
        return None
    inputs, (*caches, _, _, places) = code[result].args[1].fields, operands(code[written])
    types, first = [each.ty for each in (*caches, result)], len(inputs)
    call = relax.call_tir_inplace(func, [*inputs, *caches, places], [first, first + 1, -1], types)
    results = relax.DataflowVar("results", relax.TupleType(types))
    changed: Code = {}
    for var, value in code.items():
        if var.same_as(written):
            changed |= {results: call, result: relax.TupleGetItem(results, 2)}
        elif op_name(value) == "item" and value.tuple_value.same_as(written):
            changed[var] = relax.TupleGetItem(results, value.index)
        elif not var.same_as(result):
            changed[var] = value
    return changed


class CudaCachedProduct:
    """Any call with more rows takes a tiled product, and then a launch for the write."""

    source = "cuda.few_rows_to_cache"

    def space(self, kernel: FusedKernel, target: Target) -> Sequence[Settings]:
        if not isinstance(kernel.written_operator, ProductAndWrite):
            return []
        return FewRows().space(_apart(kernel)[0], target)

    def apply(self, kernel: FusedKernel, target: Target, settings: Settings) -> tirx.PrimFunc:
        return launcher(kernel.func, self.launches(kernel, target, settings))

    def launches(self, kernel: FusedKernel, target: Target, settings: Settings) -> list[Launch]:
        product, rows = _apart(kernel)
        anchor = find_anchor(product)
        assert anchor is not None
        return FewRows(rows).launches(product, anchor, target, settings)


def _apart(kernel: FusedKernel) -> tuple[FusedKernel, CacheRows]:
    operator, root = kernel.written_operator, kernel.func.body.block
    assert isinstance(operator, ProductAndWrite)
    *inputs, keys, values, places, result = kernel.func.params
    own = tirx.SeqStmt(statements(root.body)[:-2])
    func = tirx.PrimFunc([*inputs, result], with_root(kernel.func, own, root.alloc_buffers).body)
    rows = CacheRows([keys, values], [result] * 2, places, operator.firsts)
    return replace(kernel, func=func), rows
