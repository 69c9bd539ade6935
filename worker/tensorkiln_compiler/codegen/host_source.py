"""C functions that a host PrimFunc calls. As with CUDA, the PrimFunc carries the source."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import tirx

from tensorkiln import toolchain
from tensorkiln.hardware import Target
from tensorkiln.problem import KilnError
from tensorkiln.targets import cpus
from tensorkiln.targets.tools import host_of

_ATTRIBUTE = "tensorkiln.host_source"
_OPTIONS = ("-c", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector")


def attach(func: tirx.PrimFunc, source: str, library: str) -> tirx.PrimFunc:
    """`source` includes no header. `library` is the file that it opens at run time."""
    return func.with_attr(_ATTRIBUTE, json.dumps([library, source]))


def libraries(module: tvm.IRModule) -> list[str]:
    return [library for library, _ in _attached(module)]


def compile_attached(module: tvm.IRModule, target: Target, folder: Path) -> list[Path]:
    objects = []
    for index, (_, source) in enumerate(_attached(module)):
        name = f"host{index}"
        (folder / f"{name}.c").write_text(source)
        command = [*_compiler(target), *_OPTIONS, f"{name}.c", "-o", f"{name}.o"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            detail = f"The call of a vendor library does not compile: {done.stderr[:1500]}"
            raise KilnError("codegen_failed", detail, 'Build with "libraries": false.')
        objects.append(folder / f"{name}.o")
    return objects


def _attached(module: tvm.IRModule) -> list[tuple[str, str]]:
    texts = {str(f.attrs[_ATTRIBUTE]) for f in module.functions.values() if _ATTRIBUTE in f.attrs}
    return [(library, source) for library, source in map(json.loads, sorted(texts))]


def _compiler(target: Target) -> Sequence[str]:
    try:
        triple = f"{cpus.architecture(host_of(target))}-linux-gnu"
        return [str(toolchain.zig()), "clang", f"--target={triple}"]
    except KilnError:
        if found := shutil.which("cc"):
            return [found]
        raise
