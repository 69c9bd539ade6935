"""A seccomp filter for what Landlock leaves open: UDP, file modes, and much of the kernel."""

from __future__ import annotations

import ctypes
import errno
import platform
import socket
import struct

from tensorkiln_worker.sandbox.linux import call

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Each call's number on x86-64 and on AArch64.
_SOCKET = (41, 198)
_REFUSED = {
    "io_uring_setup": (425, 425),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "unshare": (272, 97),
    "setns": (308, 268),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
}
_CHMOD = {"chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452)}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000
_SET_SECCOMP, _FILTER = 22, 2


def restrict(*, ignore_chmod: bool) -> None:
    """With `ignore_chmod`, chmod does nothing and says that it worked, since linkers call it."""
    column, architecture = _MACHINES[platform.machine()]
    refuse = (_RETURN, 0, 0, _FAIL | errno.EPERM)
    # Each instruction is (operation, skip if true, skip if false, operand).
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    answers = [(_REFUSED, refuse)] + [(_CHMOD, (_RETURN, 0, 0, _FAIL))] * ignore_chmod
    for calls, answer in answers:
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                program += [(_IF_EQUAL, 0, 1, number), answer]
    program += [(_IF_EQUAL, 0, 3, _SOCKET[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    program += [(_IF_EQUAL, 1, 0, socket.AF_UNIX), refuse, (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    call("prctl", _SET_SECCOMP, _FILTER, header, 0, 0)
