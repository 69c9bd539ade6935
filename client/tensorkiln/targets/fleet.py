"""What the workers can do with a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, Field

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, names, nvidia
from tensorkiln.targets.resolution import complete
from tensorkiln.targets.tools import check_buildable, host_of


class TargetEntry(BaseModel):
    """One row of the catalogue."""

    name: str
    aliases: list[str] = Field(default_factory=list)
    kind: str
    key: str | None = Field(None, description="Null when the name does not resolve now")
    resolved: dict[str, Any] | None = None
    limits: dict[str, int | float] = Field(default_factory=dict)
    can_build: bool = False
    can_run: bool = Field(False, description="A worker has this hardware, so builds are verified")
    can_tune: bool = False
    note: str = Field("", description="What stands in the way of building")


def can_run(target: Target, hardware: Hardware) -> bool:
    """Whether this is the target's own hardware. A worker uses its first visible GPU.

    A newer card could load the library's PTX, but what it measured would not be the target's.
    """
    host = host_of(target)
    if cpus.is_macos(host) or cpus.architecture(host) != hardware.cpu.arch:
        return False
    if cpus.missing_features(host, hardware.cpu):
        return False
    if target.kind == "llvm":
        return True
    if target.kind != "cuda":
        first = hardware.devices_of(target.kind)[:1]
        return any(each.arch == target.resolved.get("mcpu", "") for each in first)
    if not hardware.gpus:
        return False
    gpu = hardware.gpus[0]
    driver_major = int(gpu.driver_cuda.split(".")[0])
    return gpu.arch in target.architectures and driver_major >= nvidia.cuda_major(
        target.architectures
    )


def device_name(target: Target, hardware: Hardware) -> str:
    """The `device` of the tuning records that this hardware measures for the target."""
    if not can_run(target, hardware):
        return target.name
    return name_of_device(target, hardware, 0) or target.name


def name_of_device(target: Target, hardware: Hardware, number: int) -> str | None:
    """The one that a library runs on, if it is there."""
    if target.is_cpu:
        return hardware.cpu.name
    names = [each.label for each in hardware.devices_of(target.kind)]
    names += [each.name for each in hardware.gpus if target.kind == "cuda"]
    return names[number] if 0 <= number < len(names) else None


def catalogue(fleet: Sequence[Hardware]) -> list[TargetEntry]:
    return [_entry(named, fleet) for named in names.listed()]


def _entry(named: names.Named, fleet: Sequence[Hardware]) -> TargetEntry:
    entry = TargetEntry(name=named.name, aliases=list(named.aliases), kind=named.config["kind"])
    try:
        target = complete(named.name, fleet)
        entry.key, entry.resolved, entry.limits = target.key, target.resolved, target.limits
        check_buildable(target, fleet)
    except KilnError as error:
        entry.note = str(error)
        return entry
    entry.can_build = bool(fleet)
    entry.can_run = entry.can_tune = any(can_run(target, hardware) for hardware in fleet)
    entry.note = "" if fleet else "No worker is connected."
    return entry
