"""Landlock: which files a process may open, and whom it may signal or trace."""

from __future__ import annotations

import ctypes
import os
import struct
from pathlib import Path

from tensorkiln_worker.sandbox.linux import call

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_ASK_VERSION, _PATH_RULE = 1, 1
_EXECUTE, _WRITE, _READ, _LIST = 1, 2, 4, 8
_TRUNCATE, _CONTROL_DEVICE = 1 << 14, 1 << 15
_OF_FILES = _EXECUTE | _WRITE | _READ | _TRUNCATE | _CONTROL_DEVICE
# How many rights over files each version knows. The 17th is to connect to a named socket.
_RIGHTS = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
_TCP, _ABSTRACT_SOCKETS_AND_SIGNALS = 3, 3


def version() -> int:
    return call("syscall", _CREATE, None, 0, _ASK_VERSION)


def restrict(readable: list[Path], writable: list[Path], *, listable: list[Path]) -> None:
    abi = version()
    known = (1 << max(count for since, count in _RIGHTS.items() if since <= abi)) - 1
    handled = (known, _TCP * (abi >= 4), _ABSTRACT_SOCKETS_AND_SIGNALS * (abi >= 6))
    attributes = (ctypes.c_uint64 * 3)(*handled)
    rules = call("syscall", _CREATE, attributes, ctypes.sizeof(attributes), 0)
    for paths, rights in (
        (listable, _LIST),
        (readable, _EXECUTE | _READ | _LIST),
        (writable, known),
    ):
        for path in filter(Path.exists, paths):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights if path.is_dir() else rights & _OF_FILES, descriptor)
            call("syscall", _ADD_RULE, rules, _PATH_RULE, rule, 0)
            os.close(descriptor)
    call("syscall", _RESTRICT, rules, 0)
    os.close(rules)
