"""Emits calls of Relax's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.builder import current, shape_expr
from tensorkiln_compiler.frontends.graph.dims import Dim, Symbol
from tensorkiln_compiler.frontends.graph.kernels import as_expr
from tensorkiln_compiler.frontends.graph.value import Value, is_static
from tensorkiln_compiler.frontends.graph.wrapping import inherit_sources, wrap
from tensorkiln_compiler.ir.operator import Operator


def emit(make: Callable[..., relax.Expr], *arguments: Any, **attributes: Any) -> Value:
    """Calls a Relax operator."""
    graph = current()
    operands: list[Value] = []

    def lower(argument: Any) -> Any:
        if isinstance(argument, Value):
            operands.append(argument)
            return as_expr(argument)
        return [lower(entry) for entry in argument] if isinstance(argument, list) else argument

    call = make(*map(lower, arguments), **attributes)
    if not isinstance(graph.blocks.normalize(call).ty.shape, relax.ShapeExpr):
        # TVM failed to see that two sizes are equal: spell every size the one canonical way.
        def respell(argument: Any) -> Any:
            if isinstance(argument, Value) and not is_static(argument.shape):
                return graph.bind(relax.op.reshape(lower(argument), shape_expr(argument.shape)))
            return list(map(respell, argument)) if isinstance(argument, list) else lower(argument)

        call = make(*map(respell, arguments), **attributes)
    return inherit_sources(wrap(graph.bind(call)), operands)


def apply(operator: Operator, operands: Sequence[Value], shape: Sequence[Dim]) -> Value:
    """Calls one of our own operators."""
    graph = current()
    call = graph.blocks.call_te(
        operator.compute,
        *map(as_expr, operands),
        primfunc_name_hint=operator.name,
        primfunc_attrs={"op_pattern": operator.fusion},
    )
    return wrap(graph.bind(call), shape)


def conform(value: Value, shape: Sequence[Dim]) -> Value:
    """The same tensor under sizes that cannot be proved equal to its own; checked at run time."""
    if value.shape == tuple(shape):
        return value
    graph = current()
    # TVM takes a bare symbol in a match_cast as defined by it, and substitutes without end if the
    # other size contains that symbol. Disguised, it is only compared.
    bare = [
        size != own and isinstance(dims.atom_of(size), Symbol)
        for size, own in zip(shape, value.shape, strict=True)
    ]
    sizes = [
        tirx.Min(size, tirx.IntImm("int64", dims.LARGEST)) if is_bare else size
        for size, is_bare in zip(shape_expr(shape).values, bare, strict=True)
    ]
    checked = graph.match(as_expr(value), relax.TensorType(sizes, value.dtype))
    if any(bare):
        checked = graph.bind(relax.op.reshape(checked, shape_expr(shape)))
    return inherit_sources(wrap(checked, shape), [value])
