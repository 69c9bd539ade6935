"""A seccomp filter for what Landlock leaves open: sockets, file modes, and much of the kernel."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import socket
import struct
from collections.abc import Sequence

from tensorkiln_worker.sandbox.linux import call

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# Each call's number on x86-64 and on AArch64.
_SOCKET, _SOCKETPAIR, _CONNECT = (41, 198), (53, 199), (42, 203)
_OPEN, _OPENAT, _OPENAT2 = (2, None), (257, 56), (437, 437)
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
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
}
# What other processes of the user share, and an IPC namespace would hide.
_SHARED = {
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semop": (65, 193),
    "semctl": (66, 191),
    "semtimedop": (220, 192),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
}
_TRUNCATE = (76, 45)
_CHMOD = {"chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452)}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X32_CALLS = 0x40000000
_SET_SECCOMP, _FILTER = 22, 2
_SOCKET_KIND = 0xF
# The operation, how many to skip if true and if false, and the operand.
Instruction = tuple[int, int, int, int]
Numbers = tuple[int | None, int | None]


def restrict(*, in_namespaces: bool) -> None:
    """Without namespaces the machine's own files are in view, and more must be refused."""
    rules = [answer(numbers, errno.EPERM) for numbers in _REFUSED.values()]
    rules.append(_allow_only(_SOCKET, 0, 0xFFFFFFFF, [socket.AF_UNIX]))
    if not in_namespaces:
        rules += [answer(numbers, errno.EPERM) for numbers in _SHARED.values()]
        # Linkers call chmod, so it does nothing and says that it worked.
        rules += [answer(numbers, 0) for numbers in _CHMOD.values()]
        rules += _against_named_sockets() + _against_truncation()
    install(rules)


def _against_named_sockets() -> list[list[Instruction]]:
    """Landlock knows them from ABI 9. A datagram can be sent to one without connecting."""
    kinds = [socket.SOCK_STREAM, socket.SOCK_SEQPACKET]
    makers = [_allow_only(maker, 1, _SOCKET_KIND, kinds) for maker in (_SOCKET, _SOCKETPAIR)]
    return [*makers, answer(_CONNECT, errno.ENOENT)]


def _against_truncation() -> list[list[Instruction]]:
    """Landlock knows it from ABI 3. Before, O_TRUNC empties even a file that is opened to read."""
    mask = os.O_TRUNC | os.O_ACCMODE
    harmless = [*range(os.O_ACCMODE + 1), os.O_TRUNC | os.O_WRONLY, os.O_TRUNC | os.O_RDWR]
    return [
        answer(_TRUNCATE, errno.EPERM),
        _allow_only(_OPEN, 1, mask, harmless),
        _allow_only(_OPENAT, 2, mask, harmless),
        answer(_OPENAT2, errno.ENOSYS),  # Its flags are in memory, which a filter cannot read.
    ]


def answer(numbers: Numbers, error: int) -> list[Instruction]:
    """The call does nothing, and gives this error."""
    return _for_call(numbers, [_give(error)])


def _allow_only(
    numbers: Numbers, argument: int, mask: int, values: Sequence[int]
) -> list[Instruction]:
    """The call is refused unless these bits of its argument have one of the values."""
    body = [(_LOAD, 0, 0, _FIRST_ARGUMENT + 8 * argument), (_AND, 0, 0, mask)]
    body += [(_IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
    return _for_call(numbers, [*body, _give(errno.EPERM)])


def _for_call(numbers: Numbers, body: list[Instruction]) -> list[Instruction]:
    number = numbers[_MACHINES[platform.machine()][0]]
    if number is None:
        return []
    return [(_LOAD, 0, 0, _NUMBER), (_IF_EQUAL, 0, len(body), number), *body]


def _give(error: int) -> Instruction:
    return _RETURN, 0, 0, _FAIL | error


def install(rules: list[list[Instruction]]) -> None:
    architecture, refuse = _MACHINES[platform.machine()][1], _give(errno.EPERM)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse]
    program += [step for rule in rules for step in rule] + [(_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    call("prctl", _SET_SECCOMP, _FILTER, header, 0, 0)
