"""Wraps the kernels of `main` in the host's calls: sizes and key before, findings after.

Memory is planned, and tables are read, on the word of the symbols' ranges. TVM checks only that
shapes agree with each other, so a longer input would run over the end of a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.ir import extents, host_calls
from tensorkiln_compiler.ir.host_calls import (
    FINDINGS,
    NUMBER,
    REQUIREMENTS,
    SizeTest,
    key_parameter,
)


def guard_main(module: tvm.IRModule, dims: Mapping[str, DimRange]) -> tvm.IRModule:
    main = module["main"]
    tests, key = list(_size_tests(main, dims)), key_parameter(main)
    findings = [list(map(str, each)) for each in main.attrs.get(FINDINGS, ())]
    if not (tests or findings or key is not None):
        return module
    code = [binding for block in main.body.blocks for binding in block.bindings]
    outputs, returns = main.body.body, main.ret_ty
    fields = list(_definition(code, outputs).fields) if findings else []
    kept = len(fields) - len(findings)
    tables = [_definition(code, field, relax.Var) for field in fields[kept:]]

    builder = relax.BlockBuilder()
    params = [each for each in main.params if not each.same_as(key)]
    builder.begin_scope(params)
    builder._begin_binding_block()
    if key is not None:
        drawn = builder.emit(host_calls.call("tensorkiln_next_key"))
        shape = builder.emit(host_calls.call("ffi.Shape", drawn))
        builder.emit_normalized(relax.MatchCast(key, shape, key.ty))
    if tests:
        builder.emit(host_calls.check_sizes(tests))
    for binding in code:
        builder.emit_normalized(binding)
    for table, messages in zip(tables, findings, strict=True):
        builder.emit(host_calls.check_table(builder.emit(host_calls.read_table(table)), messages))
    if findings:
        outputs = fields[0] if kept == 1 else builder.emit(relax.Tuple(fields[:kept]))
        returns = returns.fields[0] if kept == 1 else relax.TupleType(returns.fields[:kept])
    body = builder.normalize(relax.SeqExpr([builder._end_block()], outputs))
    builder.end_scope()
    guarded = relax.Function(params, body, returns, main.is_pure, main.attrs)
    module = module.clone()
    module["main"] = guarded.without_attr(REQUIREMENTS).without_attr(FINDINGS)
    return module


def _size_tests(main: relax.Function, dims: Mapping[str, DimRange]) -> Iterator[SizeTest]:
    shapes = [each.ty.shape.values for each in main.params if isinstance(each.ty, relax.TensorType)]
    symbols = {size.name: size for shape in shapes for size in shape if isinstance(size, tirx.Var)}
    for name, limits in dims.items():
        size, low = symbols[name], limits.min or 0
        holds = size >= low if limits.max is None else tirx.all(size >= low, size <= limits.max)
        allowed = f"{low} to {limits.max or 'any'}"
        yield holds, f"The size {name!r} is {NUMBER}, outside {allowed}.", [size]

    def own(expression: Any) -> Any:
        return extents.substitute(
            expression, {var: symbols[var.name] for var in extents.symbols(expression)}
        )

    for holds, message, numbers in main.attrs.get(REQUIREMENTS, ()):
        yield own(holds), str(message), list(map(own, numbers))


def _definition(code: Sequence[relax.Binding], value: Any, kind: Any = relax.Tuple) -> Any:
    """Follows a variable back for as long as it is bound to another, or to one of this kind."""
    bound = {binding.var: binding.value for binding in code}
    while isinstance(value, relax.Var) and isinstance(bound.get(value), relax.Var | kind):
        value = bound[value]
    return value
