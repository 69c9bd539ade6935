"""New user, mount, process, network and IPC namespaces, with a root folder made for the job."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
from pathlib import Path

from tensorkiln_worker.sandbox.linux import call

_NEW_MOUNT, _NEW_IPC, _NEW_USER, _NEW_PID, _NEW_NET = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
# Root may write these with no capability, and core_pattern would run its choice of program.
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs")


def unshare() -> None:
    user, group = os.getuid(), os.getgid()
    call("unshare", _NEW_USER | _NEW_MOUNT | _NEW_PID | _NEW_NET | _NEW_IPC)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def replace_root(
    root: Path, readable: list[Path], writable: list[Path], links: dict[str, str]
) -> None:
    """Leaves only these paths and links, each in its place, and a new /proc and /dev/shm."""
    _mount(None, Path("/"), None, _RECURSIVE | _PRIVATE)
    _mount("tmpfs", root, "tmpfs", _NO_SUID)
    for name, kind in (("proc", "proc"), ("dev/shm", "tmpfs")):
        (root / name).mkdir(parents=True, exist_ok=True)
        _mount(kind, root / name, kind, _NO_SUID | _NO_DEVICES | _NO_EXEC)
    for path in readable:
        _make_read_only(_bind(path, root), _AT_RECURSIVE)
    for path in writable:
        _bind(path, root)
    for place, target in (links | {"/dev/fd": "/proc/self/fd"}).items():
        link = root / place.lstrip("/")
        if not link.is_symlink():  # It is there already if its folder is granted.
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    for path in (root / "proc" / name for name in _KERNEL_SETTINGS):
        if path.exists():
            _mount(str(path), path, None, _BIND | _RECURSIVE)
            _make_read_only(path, _AT_RECURSIVE)
    os.chdir(root)
    call("syscall", _PIVOT_ROOT[platform.machine()], b".", b".")
    call("umount2", b".", _DETACH)
    os.chdir("/")
    _make_read_only(Path("/"), 0)


def _mount(source: str | None, target: Path, kind: str | None, flags: int) -> None:
    device, name = (os.fsencode(text) if text else None for text in (source, kind))
    call("mount", device, bytes(target), name, flags, None)


def _bind(path: Path, root: Path) -> Path:
    target = root / path.relative_to("/")
    if not target.exists():
        (target if path.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
        if not path.is_dir():
            target.touch()
    _mount(str(path), target, None, _BIND | _RECURSIVE)
    return target


def _make_read_only(path: Path, depth: int) -> None:
    change = (ctypes.c_uint64 * 4)(_READ_ONLY)
    try:
        call("syscall", _MOUNT_SETATTR, _AT_CWD, bytes(path), depth, change, ctypes.sizeof(change))
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        # Before Linux 5.12. A remount must repeat the flags that the mount is locked to.
        locked = os.statvfs(path).f_flag & (_NO_SUID | _NO_DEVICES | _NO_EXEC)
        _mount(None, path, None, _REMOUNT | _BIND | _READ_ONLY | locked)
