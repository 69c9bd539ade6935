"""Brings the operands of an elementwise operator to one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from tensorkiln_compiler.frontends.graph.calls import conform
from tensorkiln_compiler.frontends.graph.constraints import unify
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.kernels import compute
from tensorkiln_compiler.frontends.graph.value import Invalid, Operand, Value, as_value


def broadcast_shape(shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes], strict=True)
    try:
        return tuple(
            reduce(unify, [size for size in column if size != 1] or [1]) for column in columns
        )
    except Invalid as error:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise Invalid(f"shapes {listed} do not broadcast") from error


def fit(value: Value, shape: Sequence[Dim]) -> Value:
    """Makes the value's sizes those of a shape that it broadcasts to, but for its ones."""
    wanted = shape[len(shape) - value.rank :]
    return conform(
        value, [1 if own == 1 else size for own, size in zip(value.shape, wanted, strict=True)]
    )


def common_operands(*operands: Operand) -> tuple[list[Value], tuple[Dim, ...]]:
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), "int64")
    values = [as_value(operand, dtype) for operand in operands]
    if any(value.dtype != dtype for value in values):
        raise Invalid(f"operands {values} must have one type")
    return values, broadcast_shape([value.shape for value in values])


def pointwise(name: str, formula: Callable[..., tirx.Expr], *values: Value) -> Value:
    """Applies a formula on TVM's scalar expressions to each element."""
    shape = broadcast_shape([value.shape for value in values])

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
