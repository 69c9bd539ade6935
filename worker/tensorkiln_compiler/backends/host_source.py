"""The C in a library: files of `runtime/`, and source that a host PrimFunc carries with it."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax, tirx

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, toolchain
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler.ir.host_calls import SOURCES

_RUNTIME = Path(__file__).parents[1] / "runtime"
_ATTRIBUTE = "tensorkiln.host_source"
_OPTIONS = ("-c", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector")


def attach(func: tirx.PrimFunc, source: str, library: str) -> tirx.PrimFunc:
    """`source` includes no header. `library` is the file that it opens at run time."""
    return func.with_attr(_ATTRIBUTE, json.dumps([library, source]))


def libraries(module: tvm.IRModule) -> list[str]:
    return [library for library, _ in _attached(module)]


def compile_attached(module: tvm.IRModule, target: Target, folder: Path) -> list[Path]:
    sources = [source for _, source in _attached(module)]
    return [_compile(f"host{index}", text, target, folder) for index, text in enumerate(sources)]


def runtime_sources(module: tvm.IRModule) -> list[str]:
    """The files of `runtime/` that the module's Relax functions call."""
    called: list[relax.ExternFunc] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            tvm_ffi.structural_walk(function.body, (relax.ExternFunc, called.append))
    return sorted({file for each in called for file in SOURCES.get(str(each.global_symbol), ())})


def compile_runtime(files: Sequence[str], target: Target, folder: Path) -> list[Path]:
    shutil.copyfile(_RUNTIME / "ffi.h", folder / "ffi.h")
    return [_compile(Path(f).stem, (_RUNTIME / f).read_text(), target, folder) for f in files]


def _compile(name: str, source: str, target: Target, folder: Path) -> Path:
    (folder / f"{name}.c").write_text(source)
    command = [*_compiler(target), *_OPTIONS, f"{name}.c", "-o", f"{name}.o"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        detail = f"The library's host code does not compile: {done.stderr[:1500]}"
        fix = 'Run `tensorkiln doctor` on the worker. With "libraries", build without them.'
        raise KilnError("codegen_failed", detail, fix)
    return folder / f"{name}.o"


def _attached(module: tvm.IRModule) -> list[tuple[str, str]]:
    texts = {str(f.attrs[_ATTRIBUTE]) for f in module.functions.values() if _ATTRIBUTE in f.attrs}
    return [(library, source) for library, source in map(json.loads, sorted(texts))]


def _compiler(target: Target) -> Sequence[str]:
    try:
        host = host_of(target)
        system = "apple-macos11" if cpus.is_macos(host) else "linux-gnu"
        triple = f"{cpus.architecture(host)}-{system}"
        return [str(toolchain.zig()), "clang", f"--target={triple}"]
    except KilnError:
        if found := shutil.which("cc"):
            return [found]
        raise
