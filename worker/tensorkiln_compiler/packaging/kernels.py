"""Compiles each PrimFunc on its own, in parallel, into a host object and its device modules."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build, split_host_device_mods

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.probe.cpu import usable_cores
from tensorkiln_compiler.backends import host_source, serialization
from tensorkiln_compiler.backends.cuda import source_kernel
from tensorkiln_compiler.backends.cuda.compiler import CudaCompiler
from tensorkiln_compiler.backends.portable import rocm, webgpu
from tensorkiln_compiler.backends.portable.math_functions import lower_math
from tensorkiln_compiler.backends.serialization import DeviceModule
from tensorkiln_compiler.lowering.divisions import call_divisions
from tensorkiln_compiler.lowering.falling_indices import (
    hide_falling_indices,
    reveal_falling_indices,
)
from tensorkiln_compiler.lowering.non_finite import lower_non_finite, protect_non_finite
from tensorkiln_compiler.lowering.plain_loops import has_plain_loops, plain_pipeline
from tensorkiln_compiler.targets import to_tvm

# The host's functions, and each device's.
Lowered = tuple[tvm.IRModule, list[tuple[tvm.IRModule, tvm.target.Target]]]
_FALLBACK = "TVM_COMPILE_FORCE_FALLBACK"
_fallback_lock = threading.Lock()
_fallback_users: list[object] = []


@dataclass
class CompiledKernels:
    objects: list[Path]
    modules: list[DeviceModule]
    cuda: CudaCode | None


def compile_kernels(
    module: tvm.IRModule,
    target: Target,
    folder: Path,
    cache: Path | None,
    *,
    for_newer_cards: bool = True,
) -> CompiledKernels:
    units = _split(module)
    objects = [folder / f"{index}.o" for index in range(len(units))]
    cuda = (
        CudaCompiler(target, cache, for_newer_cards=for_newer_cards)
        if target.kind == "cuda"
        else None
    )
    if target.kind == "rocm":
        rocm.install_callbacks()
    generate = webgpu.generate if target.kind == "webgpu" else _generate
    tvm_target = to_tvm(target)
    # Both scopes belong to a thread, so each worker enters them again.
    context = tvm.transform.PassContext.current()

    def compile_unit(unit: tvm.IRModule, path: Path) -> list[DeviceModule]:
        with _blaming(unit, target.kind), context, tvm_target:
            lower = _lower_with_short_names if target.kind == "opencl" else _lower
            host, devices = lower(unit, tvm_target)
            codegen_build(host, tvm_target.host).write_to_file(str(path))
            modules = [generate(*device) for device in devices]
            return [cuda.compile_generated(each) for each in modules] if cuda else modules

    written = sorted(
        {kernel for func in module.functions.values() for kernel in source_kernel.attached(func)}
    )
    with _source_only(), ThreadPoolExecutor(usable_cores()) as pool:
        from_source = pool.map(cuda.compile_written, written) if cuda else []
        generated = pool.map(compile_unit, units, objects)
        modules = [*from_source, *(each for unit in generated for each in unit)]
    objects += host_source.compile_attached(module, target, folder)
    return CompiledKernels(objects, modules, cuda.describe() if cuda else None)


def compile_here(func: tirx.PrimFunc) -> tvm.runtime.Module:
    """For this process's CPU, as `main`."""
    target = tvm.target.Target("llvm", host="llvm")
    with target:
        host, _ = _lower(tvm.IRModule({"main": func.with_attr("global_symbol", "main")}), target)
        return codegen_build(host, target.host)


def _generate(module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
    return serialization.unpack(codegen_build(module, target))


def _split(module: tvm.IRModule) -> list[tvm.IRModule]:
    functions = sorted(
        (
            (name, func)
            for name, func in module.functions.items()
            if isinstance(func, tirx.PrimFunc)
        ),
        key=lambda entry: entry[0].name_hint,
    )
    # A private function is called by another, so the two cannot be compiled apart.
    if any("global_symbol" not in func.attrs for _, func in functions):
        return [tvm.IRModule(dict(functions))]
    return [tvm.IRModule({name: func}) for name, func in functions]


def _lower(unit: tvm.IRModule, target: tvm.target.Target) -> Lowered:
    pipeline, finish_host, finish_device = tirx.get_tir_pipeline("default")
    if has_plain_loops(unit):
        pipeline = plain_pipeline()
    unit = protect_non_finite(hide_falling_indices(tirx.transform.BindTarget(target)(unit)), target)
    host, devices = split_host_device_mods(reveal_falling_indices(pipeline(unit)))
    host = call_divisions(host)
    if target.kind.name not in ("llvm", "cuda"):
        devices = {on: lower_math(code, target.kind.name) for on, code in devices.items()}
    return lower_non_finite(finish_host()(host), target.host), [
        (lower_non_finite(finish_device()(code), on), on) for on, code in devices.items()
    ]


def _lower_with_short_names(unit: tvm.IRModule, target: tvm.target.Target) -> Lowered:
    """A fused kernel's name lists its operators. PoCL makes a file name of it, and aborts."""
    (variable, func), *others = unit.functions_items()
    name = variable.name_hint
    if others or len(name) <= 100:
        return _lower(unit, target)
    short = f"{name[:80]}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"
    host, devices = _lower(tvm.IRModule({short: func.with_attr("global_symbol", short)}), target)
    # The program still calls the host function by its full name.
    symbol = str(host[short].attrs["global_symbol"]).replace(short, name)
    return tvm.IRModule({name: host[short].with_attr("global_symbol", symbol)}), devices


@contextmanager
def _blaming(unit: tvm.IRModule, kind: str) -> Iterator[None]:
    try:
        yield
    except (KilnError, OSError, MemoryError):
        raise
    except Exception as error:
        names = ", ".join(name.name_hint for name in unit.functions)
        if kind in ("webgpu", "metal") and "float64" in unit.script():
            raise KilnError(
                "codegen_failed",
                f"The kernel {names} computes in float64, which {kind} lacks.",
                "Export the model in float32.",
            ) from error
        raise KilnError(
            "codegen_failed",
            f"No code could be generated for the kernel {names}: {str(error).strip()[:1500]}",
            "If the message names a data type, this target lacks it: change the model's type or "
            "the spec's `precision`. Otherwise please report it, with the job's log.",
        ) from error


@contextmanager
def _source_only() -> Iterator[None]:
    """Have TVM hand over device source, as it does on a machine with no driver.

    With a driver it would compile the source itself, with fast math and for the local card. The
    variable is set no longer than needed, because TVM's own builds cannot run under it.
    """
    user = object()
    with _fallback_lock:
        if not _fallback_users:
            os.environ[_FALLBACK] = "1"
        _fallback_users.append(user)
    try:
        yield
    finally:
        with _fallback_lock:
            _fallback_users.remove(user)
            if not _fallback_users:
                del os.environ[_FALLBACK]
