"""TVM's own passes on a kernel, between ours that protect it from them."""

from __future__ import annotations

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build, split_host_device_mods

from tensorkiln_compiler.lowering.dialect import Dialect, Llvm
from tensorkiln_compiler.lowering.divided_indices import (
    hide_divided_indices,
    hide_risky_indices,
    reveal_indices,
)
from tensorkiln_compiler.lowering.divisions import call_divisions
from tensorkiln_compiler.lowering.non_finite import lower_non_finite, protect_non_finite
from tensorkiln_compiler.lowering.plain_loops import has_plain_loops, plain_pipeline
from tensorkiln_compiler.lowering.remainders import call_remainders

# The host's functions, and each device's.
LoweredUnit = tuple[tvm.IRModule, list[tuple[tvm.IRModule, tvm.target.Target]]]


def lower(unit: tvm.IRModule, target: tvm.target.Target, dialect: Dialect) -> LoweredUnit:
    pipeline, finish_host, finish_device = tirx.get_tir_pipeline("default")
    if has_plain_loops(unit):
        pipeline = plain_pipeline()
    unit = protect_non_finite(hide_risky_indices(tirx.transform.BindTarget(target)(unit)), dialect)
    try:
        lowered = split_host_device_mods(reveal_indices(pipeline(unit)))
    except tvm.error.InternalError:
        lowered = split_host_device_mods(reveal_indices(pipeline(hide_divided_indices(unit))))
    host, devices = lowered
    host = lower_non_finite(
        finish_host()(call_remainders(call_divisions(host))), Llvm.of(target.host)
    )
    return host, [
        (lower_non_finite(finish_device()(dialect.lower_math(code)), dialect), on)
        for on, code in devices.items()
    ]


def compile_here(func: tirx.PrimFunc) -> tvm.runtime.Module:
    """For this process's CPU, as `main`."""
    target = tvm.target.Target("llvm", host="llvm")
    unit = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    with target:
        return codegen_build(lower(unit, target, Llvm.of(target))[0], target.host)
