"""The limits that this process's control group, or one above it, puts on memory and CPU time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def memory_limit(process: Path = _SELF) -> int | None:
    """In bytes."""
    limits = []
    for group in _groups("memory", process):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # "max" is no limit.
                limits.append(int((group / name).read_text()))
    return min(limits, default=None)


def core_limit(process: Path = _SELF) -> int | None:
    """The quota of CPU time, rounded up to whole cores."""
    limits = []
    for group in _groups("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (
                    int(n) for name in names for n in (group / name).read_text().split()
                )
                limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits, default=None)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's own group and of those above it, in cgroup v1 and v2."""
    try:
        memberships, mounts = (
            (process / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        fields = line.split(" ")
        (root, place), kind, options = fields[3:5], fields[-3], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            # A container may see only its own group, at the top of the mount.
            within = paths[kind].is_relative_to(root) and ".." not in paths[kind].parts
            own = paths[kind].relative_to(root) if within else PurePosixPath()
            yield from (Path(place, each) for each in (own, *own.parents))
