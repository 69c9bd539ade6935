"""Confines a compile child to its job's files and the toolchain's, with no network.

There are two layers, each enough alone for files and network. Namespaces give the child a root
folder that holds nothing else. Landlock with seccomp needs no user namespaces, which Docker and
Ubuntu 24.04 withhold.
"""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel

from tensorkiln_worker.sandbox import landlock, linux, namespaces, seccomp

Level = Literal["full", "namespaces", "landlock", "none"]
LEVELS: tuple[Level, ...] = get_args(Level)

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys")
_CONFIGURATION = (
    *("ld.so.cache", "ld.so.conf", "ld.so.conf.d", "alternatives"),
    *("passwd", "group", "nsswitch.conf", "localtime", "os-release"),
)
_TOOL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg")


class Confinement(BaseModel):
    level: Level
    root: Path
    readable: list[Path]
    writable: list[Path]

    def enter(self) -> None:
        """The first step. The process's next child is the first of a new process tree."""
        if self.level in ("full", "namespaces"):
            namespaces.unshare()

    def furnish(self) -> None:
        """The second step, in that child."""
        if self.level in ("full", "namespaces"):
            namespaces.replace_root(self.root, *self._paths())

    def restrict(self) -> None:
        """The last step, in the process that will read the model."""
        if self.level == "none":
            return
        linux.drop_privileges()
        if self.level in ("full", "landlock"):
            readable, writable = self._paths()
            # CUDA names its threads through /proc, and does not start if it cannot.
            (writable if _gpu_devices() else readable).append(Path("/proc"))
            landlock.restrict(readable, [*writable, Path("/dev/shm")])
            seccomp.restrict(ignore_chmod=self.level == "landlock")

    def _paths(self) -> tuple[list[Path], list[Path]]:
        devices = [*_DEVICES, *_gpu_devices()]
        return _existing([*_toolchain(), *self.readable]), _existing([*devices, *self.writable])


def _gpu_devices() -> list[str]:
    return [path for pattern in _GPU_DEVICES for path in glob.glob(pattern)]


def _toolchain() -> list[str]:
    tools = [path for name in _TOOL_VARIABLES for path in os.environ.get(name, "").split(":")]
    python = [sys.prefix, sys.base_prefix, *sys.path]
    # Such an entry in a search path would expose far more than tools.
    too_wide = {Path("/"), Path("/tmp"), Path(os.path.expanduser("~"))}
    searched = [path for path in tools + python if path[:1] == "/" and Path(path) not in too_wide]
    return [*_SYSTEM, *(f"/etc/{name}" for name in _CONFIGURATION), *searched]


def _existing(paths: Iterable[str | Path]) -> list[Path]:
    """Each under its own name and under its real one."""
    names = {name(path) for path in paths for name in (os.path.abspath, os.path.realpath)}
    return sorted(Path(name) for name in names if os.path.exists(name))
