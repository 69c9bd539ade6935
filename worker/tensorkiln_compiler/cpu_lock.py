"""Keeps one machine's jobs from compiling while another times kernels on its CPU.

Any number of jobs hold the lock together to compile, and one holds it alone to measure. Compiling
comes first: it waits for one measurement at most, while a measurement waits for a pause.
"""

from __future__ import annotations

import fcntl
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

# A job that hangs in a measurement must not stop the others.
_COMPILER_PATIENCE_SECONDS = 20
_POLL_SECONDS = 0.01


def compiling(lock: Path | None) -> AbstractContextManager[bool]:
    return _hold(lock, fcntl.LOCK_SH, _COMPILER_PATIENCE_SECONDS)


def alone(lock: Path | None, patience: float) -> AbstractContextManager[bool]:
    """Gives False if some job was still compiling after `patience` seconds."""
    return _hold(lock, fcntl.LOCK_EX, patience)


@contextmanager
def _hold(lock: Path | None, mode: int, patience: float) -> Iterator[bool]:
    if lock is None:
        yield True
        return
    deadline = time.monotonic() + patience
    with lock.open("rb") as file:
        while not (held := _take(file.fileno(), mode)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        try:
            yield held
        finally:
            # Closing is not enough: a process forked meanwhile shares the lock.
            fcntl.flock(file, fcntl.LOCK_UN)


def _take(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
