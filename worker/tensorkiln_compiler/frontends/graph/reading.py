"""Reads sizes out of a tensor, such as the shape that a Reshape is given."""

from __future__ import annotations

import operator

from tvm import relax

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current, shape_expr
from tensorkiln_compiler.frontends.graph.calls import emit
from tensorkiln_compiler.frontends.graph.constraints import insist
from tensorkiln_compiler.frontends.graph.dims import Dim, Size
from tensorkiln_compiler.frontends.graph.kernels import as_expr
from tensorkiln_compiler.frontends.graph.requirements import about, relation
from tensorkiln_compiler.frontends.graph.value import Unsupported, Value
from tensorkiln_compiler.ir import host_calls
from tensorkiln_compiler.ir.host_calls import NUMBER


def read_sizes(value: Value, high: int = dims.LARGEST) -> list[Dim]:
    """The entries of a short tensor of non-negative integers, as sizes.

    Those that only the data decides become new symbols, which a GPU has to be waited for to read.
    """
    if value.data is not None:
        return [entry // 1 if isinstance(entry, Size) else int(entry) for entry in value.data.flat]
    graph = current()
    if not isinstance(value.size, int):
        raise Unsupported("takes a list of sizes whose length is known only at run time")
    if ("sizes", value) not in graph.memo:
        flat = emit(relax.op.reshape, value.to("int64"), shape_expr([value.size]))
        graph.checks.settle()
        symbols = [graph.symbol("n", 0, high).size for _ in range(value.size)]
        # Called as impure, so that it ends the dataflow block: within one, FuseOps moves a kernel
        # that needs a symbol ahead of the binding that defines it.
        shape = relax.ShapeType(ndim=value.size)
        read = host_calls.call("vm.builtin.tensor_to_shape", as_expr(flat), returns=shape)
        graph.blocks.match_cast(graph.bind(read), relax.ShapeType(shape_expr(symbols).values))
        known = value.entries or [None] * value.size
        for size in (s for s, entry in zip(symbols, known, strict=True) if entry is None):
            message = about(graph.node, f"is given a size of {NUMBER}")
            insist(relation(0, operator.le, size, message, [size]))
        graph.memo["sizes", value] = [
            symbol if entry is None else entry for symbol, entry in zip(symbols, known, strict=True)
        ]
    return list(graph.memo["sizes", value])


def read_signed(value: Value) -> list[Dim]:
    """For entries of either sign. TVM takes any symbol to be non-negative, so each is two."""
    if value.data is not None:
        return read_sizes(value)
    above, below = (read_sizes(side * (side > 0).to(side.dtype)) for side in (value, -value))
    known = value.entries or [None] * len(above)
    return [
        a - b if entry is None else entry for a, b, entry in zip(above, below, known, strict=True)
    ]
