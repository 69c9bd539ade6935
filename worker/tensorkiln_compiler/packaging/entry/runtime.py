"""Compiles the C that is the same in every library, once in a process for each kind of machine."""

from __future__ import annotations

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorkiln.targets import toolchain
from tensorkiln_compiler.backends.host_source import RUNTIME, compile_c
from tensorkiln_compiler.backends.linking import run_linker

# The parts of glibc. Since its version 2.34 the last two are empty.
_SYSTEM_LIBRARIES = ("libm.so.6", "libc.so.6", "libpthread.so.0", "libdl.so.2")


class Part(NamedTuple):
    """Files below `runtime/`: those for any device, and those that a GPU adds."""

    files: tuple[str, ...]
    gpu_files: tuple[str, ...]

    def unit(self, driver: str | None) -> str:
        """As one unit, so that calls between its files are inlined."""
        patterns = (*self.files, *self.gpu_files, f"{driver}/*.c") if driver else self.files
        paths = [path for pattern in patterns for path in sorted(RUNTIME.glob(pattern))]
        includes = "".join(f'#include "{path.relative_to(RUNTIME)}"\n' for path in paths)
        return f"#define ON_GPU {int(bool(driver))}\n{includes}"


MODEL = Part(("support/*.c", "faults.c", "entry/*.c"), ("entry/gpu/*.c", "device/*.c"))
TRIAL = Part(("support/*.c", "faults.c", "trial.c"), ("device/*.c",))


def write_runtime(part: Part, driver: str | None, arch: str, folder: Path) -> list[Path]:
    """What to link with: the part's object, and an empty library for each name that it needs."""
    files = {"runtime.o": compiled(part, driver, arch), **_stand_ins(arch)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


@cache
def compiled(part: Part, driver: str | None, arch: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return compile_c("runtime", part.unit(driver), arch, Path(folder)).read_bytes()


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


def prepare(arch: str, driver: str | None = None) -> None:
    """So that processes which are forked from this one need not."""
    compiled(MODEL, driver, arch)
    compiled(TRIAL, driver, arch)
    _stand_ins(arch)
