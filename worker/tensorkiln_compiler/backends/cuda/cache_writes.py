"""Writes a layer's keys and values in one launch, straight from the product that made them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln_compiler.backends.cuda.fusion.heads import by_position
from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.backends.cuda.rule import Replacement
from tensorkiln_compiler.backends.cuda.source import plain_launch, template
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
    rows = CacheRows(buffers[:2], buffers[2:], places, operator.firsts)
    func = tirx.PrimFunc([*buffers, places], tirx.SeqStmt(rows.loops()))
    return func.with_attr({ANCHOR: operator.annotation()[ANCHOR], "tirx.is_scheduled": True})


@dataclass(frozen=True)
class CacheRows:
    """The buffers of a `CacheWrite`."""

    caches: Sequence[tirx.Var]
    sources: Sequence[tirx.Var]
    places: tirx.Var
    firsts: Sequence[int]

    def loops(self) -> list[tirx.Stmt]:
        """Its definition, with one nest for each cache."""
        places, copies = self.places, []
        for cache, source, first in zip(self.caches, self.sources, self.firsts, strict=True):
            b, h, row, c = axes = [tirx.Var(name, "int64") for name in "bhrc"]
            value = source[b, row, first + h * cache.shape[3] + c]
            body: Any = tirx.BufferStore(cache, value, [b, h, places[b, row], c])
            body = tirx.IfThenElse(places[b, row] >= 0, body, None)
            sizes = [*cache.shape[:2], places.shape[1], cache.shape[3]]
            for axis, size in zip(axes[::-1], sizes[::-1], strict=True):
                body = tirx.For(axis, extents.as_expression(0), size, tirx.ForKind.SERIAL, body)
            copies.append(body)
        return copies

    @property
    def _layouts(self) -> list[list[int]]:
        return [
            [*map(extents.plain, (*cache.shape[1:], source.shape[2])), first]
            for cache, source, first in zip(self.caches, self.sources, self.firsts, strict=True)
        ]

    @property
    def header(self) -> list[str]:
        spelled = ", ".join("{" + ", ".join(map(str, layout)) + "}" for layout in self._layouts)
        return [
            "struct Layout { int heads, room, depth, columns, first; };",
            f"constexpr Layout LAYOUTS[] = {{{spelled}}};",
            template("cache_rows.cuh"),
        ]

    def launch(self, target: Target) -> Launch:
        vector = math.gcd(4, *(number for layout in self._layouts for number in layout[2:]))
        batches, count = map(extents.plain, self.places.shape)
        header = [f"using Element = {STORAGE_TYPES[str(self.caches[0].dtype)]};", *self.header]
        across = max(heads * depth for heads, _, depth, *_ in self._layouts) // vector
        blocks = 2 * extents.ceil_div(count * (batches * across), _THREADS)
        constants = {"THREADS": _THREADS, "VECTOR": vector, "BATCHES": batches}
        arguments = [*self.caches, *self.sources, self.places, count]
        return plain_launch("write_caches", target, constants, header, arguments, blocks)


class CudaCacheWrite(Replacement):
    source = "cuda.cache_write"
    operator = CacheWrite

    def launches(self, kernel: FusedKernel, target: Target) -> list[Launch]:
        operator, buffers = kernel.written_operator, kernel.buffers
        assert isinstance(operator, CacheWrite)
        return [CacheRows(buffers[:2], buffers[2:4], buffers[4], operator.firsts).launch(target)]
