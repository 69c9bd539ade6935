"""Confines a compile child to its job's files and the toolchain's, with no network.

There are two layers, each enough alone for files and network. Namespaces give the child a root
folder that holds nothing else. Landlock with seccomp needs no user namespaces, which Docker and
Ubuntu 24.04 withhold.
"""

from __future__ import annotations

import glob
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, Field

from tensorkiln_worker.sandbox import landlock, linux, namespaces, seccomp
from tensorkiln_worker.sandbox.grants import Grants
from tensorkiln_worker.sandbox.needs import UNNEEDED, import_folders, needed_paths

Level = Literal["full", "namespaces", "landlock", "none"]
LEVELS: tuple[Level, ...] = get_args(Level)

_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg")
# Of AMD, Intel, Mali and Adreno. Their drivers need no more of /proc than any process does.
_OTHER_GPU_DEVICES = ("/dev/dri/renderD*", "/dev/kfd", "/dev/mali*", "/dev/kgsl-3d*")


class Confinement(BaseModel):
    level: Level
    root: Path = Field(description="An empty folder")
    readable: list[Path]
    writable: list[Path]
    private: list[Path] = Field(description="Kept out of any readable folder that holds them")

    def enter(self) -> None:
        """The first step. The process's next child is the first of a new process tree."""
        if self.level in ("full", "namespaces"):
            namespaces.unshare()

    def furnish(self) -> None:
        """The second step, in that child."""
        if self.level in ("full", "namespaces"):
            read, write = self._grants
            namespaces.replace_root(self.root, read.paths, write.paths, read.links | write.links)

    def restrict(self) -> None:
        """The last step, in the process that will read the model."""
        if self.level == "none":
            return
        linux.drop_privileges()
        if self.level == "namespaces":
            return
        readable, writable = (grants.paths for grants in self._grants)
        # CUDA names its threads through /proc, and does not start if it cannot.
        (writable if _gpu_devices() else readable).append(Path("/proc"))
        if self.level == "full":  # The root folder and /dev/shm are the job's own.
            landlock.restrict(readable, [*writable, Path("/dev/shm")], listable=[Path("/")])
        else:
            self._import_through_links()
            landlock.restrict(readable, writable, listable=[self.root])
        seccomp.restrict(in_namespaces=self.level == "full")

    @cached_property
    def _grants(self) -> tuple[Grants, Grants]:
        """To read, and to write."""
        devices = map(Path, [*_DEVICES, *_gpu_devices(), *_gpu_devices(_OTHER_GPU_DEVICES)])
        readable = Grants([*needed_paths(), *self.readable], [*UNNEEDED, *self.private])
        return readable, Grants([*devices, *self.writable])

    def _import_through_links(self) -> None:
        """Python lists each folder on its path, and Landlock would open all below it to listing.

        So a folder that is granted only in part gives way to one of links to those parts.
        """
        granted, stand_ins = self._grants[0], {}
        for number, folder in enumerate(import_folders()):
            if not granted.covers(folder) and os.access(folder, os.R_OK):
                stand_ins[folder] = stand_in = self.root / str(number)
                stand_in.mkdir()
                for entry in filter(granted.covers, folder.iterdir()):
                    (stand_in / entry.name).symlink_to(entry)
        sys.path[:] = [str(stand_ins.get(Path(entry), entry)) for entry in sys.path]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))


def opens_kernel_settings(level: Level) -> bool:
    """Root may write those with no capability, and with a GPU Landlock must leave /proc open."""
    is_writable = os.access("/proc/sys/kernel/core_pattern", os.W_OK)
    return level == "landlock" and bool(_gpu_devices()) and is_writable


def _gpu_devices(patterns: tuple[str, ...] = _GPU_DEVICES) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(pattern)]
