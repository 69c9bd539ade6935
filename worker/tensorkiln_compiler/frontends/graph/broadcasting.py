"""Brings the operands of an elementwise operator to one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import GraphBuilder, current
from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import require, require_below, unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.kernels import compute
from tensorkiln_compiler.frontends.graph.value import Invalid, Operand, Value, as_value
from tensorkiln_compiler.ir.host_calls import NUMBER


def broadcast_shape(shapes: Sequence[Sequence[Dim]], stretch: bool = False) -> tuple[Dim, ...]:
    """With `stretch`, a symbol that may be 1 stays apart from the size that it meets."""
    rank, meet = max(map(len, shapes)), _meet if stretch else unify
    columns = zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes], strict=True)
    try:
        return tuple(
            reduce(meet, [size for size in column if size != 1] or [1]) for column in columns
        )
    except Invalid as error:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise Invalid(f"shapes {listed} do not broadcast") from error


def stretched_size(graph: GraphBuilder, size: Dim) -> Dim:
    """The size that a symbol is broadcast to, and any other size itself."""
    while (symbol := dims.atom_of(size)) in graph.stretched:
        size = graph.stretched[symbol]
    return size


def _meet(a: Dim, b: Dim) -> Dim:
    graph = current()
    if a == b:
        return a
    a, b = stretched_size(graph, a), stretched_size(graph, b)
    symbols = [dims.atom_of(a), dims.atom_of(b)]
    minor = next((each for each in reversed(graph.stretchable) if each in symbols), None)
    if a == b or not minor or not graph.is_outermost or not graph.open_symbols >= set(symbols):
        return unify(a, b)
    major = b if minor.size == a else a
    require_below(minor.size, int(dims.bounds(major)[1]) + 1)
    problem = f"cannot broadcast a size of {NUMBER} to {NUMBER}"
    require(1, dims.equal(minor.size, 1) + dims.equal(a, b), problem, minor.size, major)
    graph.stretched[minor] = major
    return major


def fit(value: Value, shape: Sequence[Dim]) -> Value:
    """Makes the value's sizes those of a shape that it broadcasts to, but for its ones."""
    graph = current()
    pairs = list(zip(value.shape, shape[len(shape) - value.rank :], strict=True))
    wide = tuple(own if own == size else stretched_size(graph, own) for own, size in pairs)
    if wide != value.shape:
        if ("stretched", value, wide) not in graph.memo:
            graph.memo["stretched", value, wide] = _stretch(value, wide)
        value = graph.memo["stretched", value, wide]
    return conform(value, [1 if own == 1 else size for own, size in pairs])


def _stretch(value: Value, shape: Sequence[Dim]) -> Value:
    """Stored, so that the kernels that read it are those of a model with one symbol."""

    def element(index: list[Any], x: Any) -> tirx.Expr:
        return x(*[tirx.min(i, size - 1) for i, size in zip(index, x.shape, strict=True)])

    return compute("stretch", shape, element, value, fuse=False)


def common_operands(*operands: Operand) -> tuple[list[Value], tuple[Dim, ...]]:
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), "int64")
    values = [as_value(operand, dtype) for operand in operands]
    if any(value.dtype != dtype for value in values):
        raise Invalid(f"operands {values} must have one type")
    return values, broadcast_shape([value.shape for value in values], stretch=True)


def pointwise(name: str, formula: Callable[..., tirx.Expr], *values: Value) -> Value:
    """Applies a formula on TVM's scalar expressions to each element."""
    shape = broadcast_shape([value.shape for value in values], stretch=True)

    def read(index: list[tirx.Expr], value: Value, tensor: Any) -> tirx.Expr:
        own = zip(value.shape, index[len(index) - value.rank :], strict=True)
        return tensor(*[0 if size == 1 else i for size, i in own])

    def element(index: list[tirx.Expr], *tensors: Any) -> tirx.Expr:
        return formula(*[read(index, *pair) for pair in zip(values, tensors, strict=True)])

    return compute(name, shape, element, *[fit(value, shape) for value in values])


def c_function(name: str, *values: Value) -> Value:
    wide = [value.widened() for value in values]
    symbol = name + ("f" if wide[0].dtype == "float32" else "")
    result = pointwise(name, lambda *xs: tirx.call_pure_extern(wide[0].dtype, symbol, *xs), *wide)
    return result.to(values[0].dtype)
