"""Compiles each PrimFunc on its own, in parallel, into a host object and its device modules."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.probe.cpu import usable_cores
from tensorkiln_compiler.backends import host_source
from tensorkiln_compiler.backends.base import Backend
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.backends.serialization import DeviceModule
from tensorkiln_compiler.targets import to_tvm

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
    for_newer_devices: bool = True,
    checks_tables: bool = False,
    picks_tokens: bool = False,
    first_number: int = 0,
) -> CompiledKernels:
    units = _split(module)
    objects = [folder / f"{first_number + index}.o" for index in range(len(units))]
    backend = backend_for(target)
    compiler = backend.compiler(cache, for_newer_devices=for_newer_devices)
    tvm_target = to_tvm(target)
    # Both scopes belong to a thread, so each worker enters them again.
    context = tvm.transform.PassContext.current()

    def compile_unit(unit: tvm.IRModule, path: Path) -> list[DeviceModule]:
        with _blaming(unit, backend), context, tvm_target:
            host, devices = compiler.lower(unit, tvm_target)
            codegen_build(host, tvm_target.host).write_to_file(str(path))
            return [compiler.generate(*device) for device in devices]

    with _source_only(), ThreadPoolExecutor(usable_cores()) as pool:
        from_source = pool.map(operator.call, compiler.written_kernels(module))
        tasks = [compiler.latch] * checks_tables + [compiler.pick] * picks_tokens
        fixed = pool.map(operator.call, tasks)
        generated = pool.map(compile_unit, units, objects)
        modules = [*from_source, *filter(None, fixed), *(x for unit in generated for x in unit)]
    objects += host_source.compile_attached(module, target, folder)
    return CompiledKernels(objects, modules, compiler.describe())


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


@contextmanager
def _blaming(unit: tvm.IRModule, backend: Backend) -> Iterator[None]:
    try:
        yield
    except (KilnError, OSError, MemoryError):
        raise
    except Exception as error:
        names = ", ".join(name.name_hint for name in unit.functions)
        if not backend.has_float64 and "float64" in unit.script():
            raise KilnError(
                "codegen_failed",
                f"The kernel {names} computes in float64, which {backend.target.kind} lacks.",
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
