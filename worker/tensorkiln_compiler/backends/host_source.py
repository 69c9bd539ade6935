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
from tensorkiln.contract.manifest_file import HEADER
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, toolchain
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler.ir.host_calls import SOURCES

RUNTIME = Path(__file__).parents[1] / "runtime"
# The oldest that a library runs on. The newest function of libm that LLVM calls came with it.
GLIBC_FLOOR = "2.25"
_HEADER_FAMILIES = {"x86_64": "x86", "aarch64": "aarch64"}
_ATTRIBUTE = "tensorkiln.host_source"
_OPTIONS = ("-c", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector")


def attach(func: tirx.PrimFunc, source: str, library: str) -> tirx.PrimFunc:
    """`source` includes no header. `library` is the file that it opens at run time."""
    return func.with_attr(_ATTRIBUTE, json.dumps([library, source]))


def libraries(module: tvm.IRModule) -> list[str]:
    return [library for library, _ in _attached(module)]


def compile_attached(module: tvm.IRModule, target: Target, folder: Path) -> list[Path]:
    sources = [source for _, source in _attached(module)]
    machine = _machine(target)
    return [compile_c(f"host{index}", text, machine, folder) for index, text in enumerate(sources)]


def runtime_sources(module: tvm.IRModule) -> list[str]:
    """The files of `runtime/` that the module's Relax functions call."""
    called: list[relax.ExternFunc] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            tvm_ffi.structural_walk(function.body, (relax.ExternFunc, called.append))
    return sorted({file for each in called for file in SOURCES.get(str(each.global_symbol), ())})


def compile_runtime(files: Sequence[str], target: Target, folder: Path) -> list[Path]:
    return [compile_c(Path(f).stem, f"#include <{f}>", _machine(target), folder) for f in files]


def compile_c(name: str, source: str, machine: str, folder: Path) -> Path:
    """`machine` is an architecture, for Linux, or a whole triple. The code suits its oldest CPU."""
    (folder / f"{name}.c").write_text(source)
    command = [*c_compiler(machine), *_OPTIONS, f"{name}.c", "-o", f"{name}.o"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        detail = f"The library's host code does not compile: {done.stderr[:1500]}"
        fix = 'Run `tensorkiln doctor` on the worker. With "libraries", build without them.'
        raise KilnError("codegen_failed", detail, fix)
    return folder / f"{name}.o"


def _attached(module: tvm.IRModule) -> list[tuple[str, str]]:
    texts = {str(f.attrs[_ATTRIBUTE]) for f in module.functions.values() if _ATTRIBUTE in f.attrs}
    return [(library, source) for library, source in map(json.loads, sorted(texts))]


def c_compiler(machine: str) -> list[str]:
    own = ["-D_GNU_SOURCE", f"-I{RUNTIME}", f"-I{HEADER.parent}"]
    try:
        zig = toolchain.zig()
    except KilnError:
        if found := shutil.which("cc"):
            return [found, *own]
        raise
    if machine not in _HEADER_FAMILIES:
        return [str(zig), "clang", f"--target={machine}", *own]
    # Zig has glibc's headers for each architecture and version, so no sysroot is needed.
    family, minor = _HEADER_FAMILIES[machine], GLIBC_FLOOR.removeprefix("2.")
    system = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
    folders = ["include", *(f"libc/include/{name}" for name in system)]
    return [
        *(str(zig), "clang", f"--target={machine}-linux-gnu", *own),
        *("-nostdinc", f"-D__GLIBC_MINOR__={minor}"),
        *(f"-isystem{zig.parent / 'lib' / folder}" for folder in folders),
        # Otherwise they are calls of libgcc.
        *["-mno-outline-atomics"] * (machine == "aarch64"),
    ]


def _machine(target: Target) -> str:
    host = host_of(target)
    return cpus.architecture(host) + "-apple-macos11" * cpus.is_macos(host)
