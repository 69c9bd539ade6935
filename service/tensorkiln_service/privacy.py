"""Keeps what the service stores from the machine's other users, whatever the umask is."""

from __future__ import annotations

from pathlib import Path

_OTHERS = 0o077


def private_folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    shut_others_out(path)
    return path


def private_file(path: Path) -> Path:
    # Closing a descriptor of a file would drop the locks that SQLite holds on it in this process.
    if not path.exists():
        path.touch(0o600)
    shut_others_out(path)
    return path


def shut_others_out(path: Path) -> None:
    if (mode := path.stat().st_mode) & _OTHERS:
        path.chmod(mode & ~_OTHERS)
