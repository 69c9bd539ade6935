"""Which compilers and linkers a target is built with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, nvidia, toolchain


def host_of(target: Target) -> dict[str, Any]:
    """The `llvm` target of the code that runs on the CPU."""
    return dict(target.resolved.get("host", target.resolved))


def required_tools(target: Target) -> list[str]:
    host = host_of(target)
    tools = ["ld-macos" if cpus.is_macos(host) else f"ld-{cpus.architecture(host)}"]
    if target.kind == "cuda":
        major = nvidia.cuda_major(target.architectures)
        tools += [f"nvrtc-{major}"] + [f"nvfatbin-{major}"] * (len(target.architectures) > 1)
    elif target.kind == "rocm":
        tools.append(f"rocm-{target.resolved['mcpu']}")
    return tools


def can_build(target: Target, hardware: Hardware) -> bool:
    return not _lacking(target, hardware)


def check_buildable(target: Target, fleet: Sequence[Hardware]) -> None:
    """Refuse at submission what would fail after minutes of compiling."""
    lacking = min((_lacking(target, hardware) for hardware in fleet), key=len, default=[])
    if lacking:
        what, how = toolchain.advice(lacking[0])
        raise KilnError(
            "toolchain_missing",
            f"{what} is needed for {target.name}, and no worker has it.",
            f"On a worker, run {how}.",
        )


def _lacking(target: Target, hardware: Hardware) -> list[str]:
    if hardware.tools is None:
        return []
    return [tool for tool in required_tools(target) if tool not in hardware.tools]
