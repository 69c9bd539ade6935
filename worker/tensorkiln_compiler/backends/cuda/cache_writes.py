"""Writes a layer's keys and values in one launch, straight from the product that made them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.fusion.heads import by_position
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.rule import Replacement
from tensorkiln_compiler.backends.cuda.source import plain_launch
from tensorkiln_compiler.backends.cuda.source_kernel import Launch
from tensorkiln_compiler.ir import extents
from tensorkiln_compiler.ir.graph import Graph, Node
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import ANCHOR
from tensorkiln_compiler.operators.cache import CachedAttention, CacheWrite

_THREADS = 128


def join_cache_writes(graph: Graph, node: Node) -> Node | None:
    if not isinstance(node.operator, CachedAttention):
        return None
    writes = node.inputs[1:3]
    if any(each.op != "call_tir_inplace" for each in writes) or writes[0] is writes[1]:
        return None
    caches, rows, places = zip(*(each.inputs for each in writes), strict=True)
    if places[0] is not places[1] or caches[0].dtype != caches[1].dtype:
        return None
    sources, firsts = zip(*(by_position(graph, each) for each in rows), strict=True)
    operands = [*caches, *sources, places[0]]
    func = _definition(CacheWrite(firsts), operands)
    name = graph.builder.add_func(func, CacheWrite.name)
    types = [cache.var.ty for cache in caches]
    both = graph.call(lambda given: relax.call_tir_inplace(name, given, [0, 1], types), operands)
    for number, write in enumerate(writes):
        graph.replace(write, graph.call(relax.TupleGetItem, both, number))
    return None


def _definition(operator: CacheWrite, operands: Sequence[Node]) -> tirx.PrimFunc:
    tokens = operands[-1].shape[1]
    count = (
        extents.as_expression(tokens)
        if extents.is_static(tokens)
        else tirx.Var(str(tokens), "int64")
    )

    def declared(node: Node) -> tirx.Var:
        shape = [extents.as_expression(n) if extents.is_static(n) else count for n in node.shape]
        return tirx.decl_buffer(shape, node.dtype, "x", layout=None)

    *buffers, places = map(declared, operands)
    copies = []
    for cache, source, first in zip(buffers[:2], buffers[2:], operator.firsts, strict=True):
        b, h, row, c = axes = [tirx.Var(name, "int64") for name in "bhrc"]
        value = source[b, row, first + h * cache.shape[3] + c]
        body: Any = tirx.BufferStore(cache, value, [b, h, places[b, row], c])
        body = tirx.IfThenElse(places[b, row] >= 0, body, None)
        sizes = [*cache.shape[:2], count, cache.shape[3]]
        for axis, size in zip(axes[::-1], sizes[::-1], strict=True):
            body = tirx.For(axis, extents.as_expression(0), size, tirx.ForKind.SERIAL, body)
        copies.append(body)
    func = tirx.PrimFunc([*buffers, places], tirx.SeqStmt(copies))
    return func.with_attr({ANCHOR: operator.annotation()[ANCHOR], "tirx.is_scheduled": True})


class CudaCacheWrite(Replacement):
    source = "cuda.cache_write"
    operator = CacheWrite

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        operator, buffers = kernel.written_operator, kernel.buffers
        assert isinstance(operator, CacheWrite)
        layouts = [
            [*map(extents.plain, (*cache.shape[1:], source.shape[2])), first]
            for cache, source, first in zip(buffers, buffers[2:], operator.firsts, strict=False)
        ]
        vector = math.gcd(4, *(number for layout in layouts for number in layout[2:]))
        batches, count = map(extents.plain, buffers[4].shape)
        spelled = ", ".join("{" + ", ".join(map(str, layout)) + "}" for layout in layouts)
        header = [
            f"using Element = {STORAGE_TYPES[str(buffers[0].dtype)]};",
            "struct Layout { int heads, room, depth, columns, first; };",
            f"constexpr Layout LAYOUTS[] = {{{spelled}}};",
        ]
        across = max(heads * depth for heads, _, depth, *_ in layouts) // vector
        blocks = 2 * extents.ceil_div(count * (batches * across), _THREADS)
        constants = {"THREADS": _THREADS, "VECTOR": vector, "BATCHES": batches}
        return [plain_launch("write_caches", target, constants, header, [*buffers, count], blocks)]
