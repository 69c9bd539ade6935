"""Makes `Value`s of Relax's tensors and of a model's weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import relax

from tensorkiln.contract.recipe import digest
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current, tensor_type
from tensorkiln_compiler.frontends.graph.constraints import is_known_on_entry, require
from tensorkiln_compiler.frontends.graph.dims import Dim, Size
from tensorkiln_compiler.frontends.graph.value import Value, constant, is_static
from tensorkiln_compiler.ir.host_calls import NUMBER


def wrap(var: relax.Expr, shape: Sequence[Dim] | None = None) -> Value:
    graph = current()
    if shape is None:
        shape = [graph.from_tvm(size) for size in var.ty.shape.values]
    value = Value(tuple(shape), str(var.ty.dtype.dtype), expr=var)
    graph.limiter.check_tensor(graph.node, value.shape, value.dtype)
    for size in value.shape:
        if isinstance(size, Size) and is_known_on_entry(dims.symbols_in(size)):
            require(0, size, f"would give a tensor with a size of {NUMBER}", size)
    if value.is_float:
        graph.traits.float_types.add(value.dtype)
    if 0 in value.shape and is_static(value.shape):
        return constant(np.empty(value.shape, value.dtype))
    return value


def named_tensor(names: Sequence[str], array: np.ndarray, replaceable: bool) -> Value:
    """A constant, or with separate weights a parameter, whose value conversion never sees."""
    graph = current()
    if graph.weights is None:
        return constant(array)
    if not replaceable or not array.size:
        graph.weights.fixed.update(dict.fromkeys(names, digest(array)))
        return constant(array)
    param = relax.Var(
        f"weight_{len(graph.weights.params)}", tensor_type(array.shape, array.dtype.name)
    )
    graph.weights.params[param] = list(names), array
    return wrap(param, array.shape)


def inherit_sources(result: Value, operands: Sequence[Value]) -> Value:
    if "int" in result.dtype:
        result.sources = frozenset().union(*(operand.sources for operand in operands))
    return result
