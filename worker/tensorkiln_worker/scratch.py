"""A worker's folders. What a killed worker leaves, the next one on the machine removes."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from tensorkiln.contract.problem import KilnError
from tensorkiln_worker.orders import Order
from tensorkiln_worker.sandbox import Confinement, Level
from tensorkiln_worker.settings import Settings

_HEALTH_MARK = "healthy"
_TRIM_SECONDS = 3600


def has_healthy_worker(settings: Settings) -> bool:
    """Whether a worker that uses this scratch folder is ready, and lately reached its service."""
    marks = settings.scratch_dir.glob(f"worker-*/{_HEALTH_MARK}")
    return any(mark.stat().st_mtime > time.time() - 60 for mark in marks)


def remove_tree(folder: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # A child made it unreadable, or too deep for Python.
        subprocess.run(["chmod", "-Rf", "u+rwX", folder], check=False)
        subprocess.run(["rm", "-rf", folder], check=False)


class Scratch:
    def __init__(self, settings: Settings) -> None:
        self._settings, base = settings, settings.scratch_dir
        base.mkdir(parents=True, exist_ok=True, mode=0o700)
        if base.stat().st_uid not in (os.getuid(), 0):
            fix = "Set TENSORKILN_SCRATCH_DIR to a folder of your own."
            raise KilnError("invalid_setting", f"{base} belongs to another user.", fix)
        turn = _lock(base, wait=True)
        for folder in base.glob("worker-*"):
            with suppress(OSError):
                os.close(_lock(folder, wait=False))
                remove_tree(folder)
        self.folder = Path(tempfile.mkdtemp(prefix="worker-", dir=base))
        self._held = _lock(self.folder, wait=True)
        os.close(turn)
        self._trim_at: dict[str, float] = {}

    def mark_healthy(self) -> None:
        with suppress(OSError):
            (self.folder / _HEALTH_MARK).touch()

    def device_lock(self, is_cpu: bool) -> Path:
        """One file for each device, shared by the workers of this machine."""
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        name = "cpu" if is_cpu else f"gpu-{re.sub(r'[^0-9A-Za-z-]', '', card)}"
        path = self._settings.scratch_dir / f"{name}.lock"
        path.touch()
        return path

    def cpu_lock(self) -> Path:
        """Shared by the workers of this machine, whose jobs must not compile during CPU tuning."""
        path = self._settings.scratch_dir / "compiling.lock"
        path.touch()
        return path

    @contextmanager
    def cache(self, project: str) -> Iterator[Path]:
        """Each project has its own, because a child can write to it and later builds trust it."""
        folder = self._settings.cache_dir / "projects" / Path(project).name
        folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with folder.with_suffix(".lock").open("w") as in_use:
            if time.monotonic() > self._trim_at.get(project, 0):
                with suppress(BlockingIOError):
                    fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._trim_at[project] = time.monotonic() + _TRIM_SECONDS
                    if _size(folder) > self._settings.max_cache_bytes:
                        remove_tree(folder)
            fcntl.flock(in_use, fcntl.LOCK_SH)
            folder.mkdir(exist_ok=True)
            yield folder


class JobFolder:
    """The child reads `given`, and writes `output` and `temporary`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        remove_tree(path)
        self.given, self.output, self.temporary, self._root = folders = [
            path / name for name in ("given", "output", "tmp", "root")
        ]
        for folder in folders:
            folder.mkdir(parents=True)

    def order(
        self,
        task: Literal["compile", "check", "check_with_gpu"],
        subject: Path,
        level: Level,
        *,
        home: Path,
        readable: list[Path],
        private: list[Path],
    ) -> Order:
        confinement = Confinement(
            level=level,
            root=self._root,
            readable=[self.given, *readable],
            writable=[self.output, self.temporary, home],
            private=private,
        )
        return Order(
            task=task,
            subject=subject,
            output=self.output,
            temporary=self.temporary,
            home=home,
            confinement=confinement,
        )

    def close(self) -> None:
        remove_tree(self.path)


def _lock(folder: Path, *, wait: bool) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _size(folder: Path) -> int:
    size = 0
    with suppress(RecursionError):
        for parent, _, names in os.walk(folder):
            with suppress(OSError):
                size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size
