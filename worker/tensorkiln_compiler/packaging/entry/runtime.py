"""Compiles the C that is the same in every library, once in a process for each architecture."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tensorkiln.targets import toolchain
from tensorkiln_compiler.backends.host_source import RUNTIME, compile_c
from tensorkiln_compiler.backends.linking import run_linker

# The files of each part, below `runtime/`.
MODEL, TRIAL = ("support/*.c", "entry/*.c", "faults.c"), ("support/*.c", "trial.c")
# The parts of glibc. Since its version 2.34 the last two are empty.
_SYSTEM_LIBRARIES = ("libm.so.6", "libc.so.6", "libpthread.so.0", "libdl.so.2")


def write_runtime(part: Sequence[str], arch: str, folder: Path) -> list[Path]:
    """What to link with: the part's object, and an empty library for each name that it needs."""
    files = {"runtime.o": compiled(part, arch), **_stand_ins(arch)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


def sources(part: Sequence[str]) -> list[Path]:
    return [path for pattern in part for path in sorted(RUNTIME.glob(pattern))]


@cache
def compiled(part: Sequence[str], arch: str) -> bytes:
    """As one unit, so that calls between its files are inlined."""
    unit = "".join(f'#include "{path.relative_to(RUNTIME)}"\n' for path in sources(part))
    with tempfile.TemporaryDirectory() as folder:
        return compile_c("runtime", unit, arch, Path(folder)).read_bytes()


@cache
def _stand_ins(arch: str) -> dict[str, bytes]:
    """They hold no symbol, so a library asks for no version of one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        empty = compile_c("empty", "", arch, folder)
        for name in _SYSTEM_LIBRARIES:
            options = ["-shared", "-soname", name, "-o", name, empty.name]
            run_linker([*toolchain.elf_linker(arch), *options], folder)
        return {name: (folder / name).read_bytes() for name in _SYSTEM_LIBRARIES}


def prepare(arch: str) -> None:
    """So that processes which are forked from this one need not."""
    compiled(MODEL, arch)
    compiled(TRIAL, arch)
    _stand_ins(arch)
