"""Writes kernels of our own, and calls them.

`as_expr` is here because a tensor that is empty, or that holds symbolic sizes, comes from a kernel.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, s_tir, te, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current, shape_expr, tensor_type
from tensorkiln_compiler.frontends.graph.dims import Dim, Size, Symbol
from tensorkiln_compiler.frontends.graph.value import (
    Unsupported,
    Value,
    constant,
    is_static,
    may_fold,
)
from tensorkiln_compiler.frontends.graph.wrapping import inherit_sources, wrap
from tensorkiln_compiler.ir.arrays import as_tensor
from tensorkiln_compiler.ir.dtypes import TYPES
from tensorkiln_compiler.ir.operator import OPAQUE, STORED
from tensorkiln_compiler.lowering.lower import compile_here

_LONGEST_FORMULA = 24


def finished_kernel(params: Sequence[Any], body: tirx.Stmt) -> tirx.PrimFunc:
    """A function that is to be neither scheduled nor fused."""
    # Passes on PrimFuncs expect a root block.
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    attributes = {
        "tirx.is_scheduled": True,
        "tirx.noalias": True,
        "op_pattern": OPAQUE,
        "s_tir": True,
    }
    return tirx.PrimFunc(params, root).with_attrs(attributes)


class KernelWriter:
    """The parameters of a PrimFunc that is being written, and the call of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._symbols: dict[Symbol, tirx.Var] = {}

    def size(self, size: Dim) -> tirx.Expr:
        """A size, in the function's own variables."""
        for symbol in sorted(dims.symbols_in(size), key=lambda symbol: symbol.order):
            if symbol not in self._symbols:
                self._symbols[symbol] = tirx.Var(
                    re.sub(r"\W|^(?=\d)", "_", symbol.name, flags=re.A), "int64"
                )
        return dims.to_tvm(size, self._symbols)

    def shape(self, shape: Sequence[Dim]) -> list[tirx.Expr]:
        return [self.size(size) for size in shape]

    def scalars(self, tensors: Sequence[Value]) -> list[tirx.Var]:
        """The symbols that no tensor's shape gives away, and so are passed by value."""
        given = {dims.atom_of(size) for tensor in tensors for size in tensor.shape}
        return [var for symbol, var in self._symbols.items() if symbol not in given]

    def passed(self, tensors: Sequence[Value]) -> list[tirx.Var]:
        """What the caller gives for `scalars`."""
        own = self.scalars(tensors)
        return [s.var for s, var in self._symbols.items() if any(map(var.same_as, own))]

    def folds(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Whether the kernel is run now, on the CPU, for a constant result."""
        known = not self._symbols and all(value.is_constant for value in inputs)
        return known and may_fold([sum(output.size for output in outputs)], *inputs)

    def call(
        self, func: tirx.PrimFunc, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> list[Value]:
        graph = current()
        func = func.without_attr("global_symbol")
        if self.folds(inputs, outputs):
            return _evaluate(func, inputs, outputs)
        types = [tensor_type(output.shape, output.dtype) for output in outputs]
        arguments = [*map(as_expr, inputs), *self.passed([*inputs, *outputs])]
        result = graph.bind(
            relax.call_tir(graph.blocks.add_func(func, self.name), arguments, types)
        )
        fields = [result]
        if len(outputs) > 1:
            fields = [graph.bind(relax.TupleGetItem(result, i)) for i in range(len(outputs))]
        return [wrap(var, out.shape) for var, out in zip(fields, outputs, strict=True)]


def _evaluate(
    func: tirx.PrimFunc, inputs: Sequence[Value], outputs: Sequence[Value]
) -> list[Value]:
    run = compile_here(func)["main"]
    results = [tvm.runtime.empty(output.shape, output.dtype) for output in outputs]
    run(*[tvm.runtime.tensor(np.asarray(value.data, order="C")) for value in inputs], *results)
    return [constant(result.numpy()) for result in results]


def compute(
    name: str, shape: Sequence[Dim], formula: Callable[..., Any], *operands: Any, fuse: bool = True
) -> Value:
    """A tensor whose element at `index` is `formula(index, *operands)`.

    The formula sees each `Value` among the operands as a tensor expression, and each size, also
    in a list, as a TVM expression.
    """
    kernel = KernelWriter(name)
    inputs: list[Value] = []
    placeholders: list[te.Tensor] = []

    def lower(operand: Any) -> Any:
        if isinstance(operand, Value):
            inputs.append(operand)
            placeholders.append(te.placeholder(kernel.shape(operand.shape), operand.dtype, "x"))
            return placeholders[-1]
        if isinstance(operand, list | tuple):
            return [lower(entry) for entry in operand]
        return kernel.size(operand) if type(operand) in (int, Size) else operand

    arguments = lower(operands)
    result = te.compute(kernel.shape(shape), lambda *index: formula(list(index), *arguments), name)
    output = Value(tuple(shape), str(getattr(result.dtype, "dtype", result.dtype)))
    if 0 in shape and is_static(shape):
        return constant(np.empty(shape, output.dtype))
    func = te.create_prim_func([*placeholders, *kernel.scalars([*inputs, output]), result], "int64")
    func = func if fuse else func.with_attrs({"op_pattern": OPAQUE, STORED: True})
    return inherit_sources(kernel.call(func, inputs, [output])[0], inputs)


def stored(value: Value) -> Value:
    """The same tensor, from a kernel that nothing is fused with."""
    return compute("store", value.shape, lambda i, x: x(*i), value, fuse=False)


def settled(value: Value) -> Value:
    """The same tensor, stored if its formula is long.

    Fusion would write an index's formula out at each use, and again in every division that undoes
    a reshape, until code generation takes minutes.
    """
    pending, terms = [value], 0
    while pending and terms <= _LONGEST_FORMULA:
        term = pending.pop()
        pending += [operand for operand in term.origin if isinstance(operand, Value)]
        divides = term.origin[:1] == ("reshape",) and not is_static(term.shape)
        terms += 4 * term.rank if divides else 1
    if terms <= _LONGEST_FORMULA:
        return value
    memo = current().memo
    if ("settled", value) not in memo:
        memo["settled", value] = stored(value)
    return memo["settled", value]


def flat_index(index: Sequence[Any], shape: Sequence[Any]) -> tirx.Expr:
    position = tirx.IntImm("int64", 0)
    for entry, size in zip(index, shape, strict=True):
        position = position * size + entry
    return position


def as_expr(value: Value) -> relax.Expr:
    graph = current()
    if value.expr is not None:
        return value.expr
    assert value.data is not None
    if value.dtype not in TYPES:
        raise Unsupported(f"computes in {value.dtype}, which is supported only for weights")
    if value.size == 0:
        return _empty(value)
    if not value.is_constant:
        if value not in graph.memo:
            graph.memo[value] = as_expr(_materialize(value))
        return graph.memo[value]
    if value not in graph.constants:
        graph.limiter.check_tensor(graph.node, value.shape, value.dtype)
        tensor = as_tensor(np.asarray(value.data))
        graph.constants[value] = relax.const(tensor, value.dtype)
    return graph.constants[value]


def _empty(value: Value) -> relax.Var:
    """From a kernel that does nothing: TVM cannot load a library with an empty constant."""
    graph = current()
    buffer = tirx.decl_buffer(shape_expr(value.shape).values, value.dtype, "x", layout=None)
    func = graph.blocks.add_func(finished_kernel([buffer], tirx.Evaluate(0)), "empty")
    return graph.bind(relax.call_tir(func, [], tensor_type(value.shape, value.dtype)))


def _materialize(value: Value) -> Value:
    assert value.data is not None
    scales = [dims.denominator(entry) for entry in value.data.flat]
    whole = [entry * scale for entry, scale in zip(value.data.flat, scales, strict=True)]

    def entry_at(index: list[tirx.Expr], entries: list[tirx.Expr]) -> tirx.Expr:
        position = flat_index(index, value.shape)
        result = None
        for place, (entry, scale) in enumerate(zip(entries, scales, strict=True)):
            number = entry.astype(value.dtype)
            number = number if scale == 1 else number / tirx.const(scale, value.dtype)
            result = number if result is None else tirx.Select(position == place, number, result)
        return result

    return compute(
        "sizes", value.shape, entry_at, [e if isinstance(e, Size) else int(e) for e in whole]
    )
