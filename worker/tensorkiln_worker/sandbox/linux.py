"""The system calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import os
import signal
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_SET_DEATH_SIGNAL, _SET_NAME, _SET_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 1, 15, 36, 38
_CAPABILITY_VERSION = 0x20080522


def call(function: str, *arguments: Any) -> int:
    """Calls libc, and raises OSError on failure."""
    widened = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result = int(getattr(_libc, function)(*widened))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")
    return result


def die_with_parent(parent: int) -> None:
    call("prctl", _SET_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Keeps every descendant in this process's tree, also one that daemonizes."""
    call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)


def name_process(name: str) -> None:
    """For `ps` and `top`."""
    call("prctl", _SET_NAME, name.encode(), 0, 0, 0)


def drop_privileges() -> None:
    """Gives up all capabilities, and the means to regain them by running a program."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
