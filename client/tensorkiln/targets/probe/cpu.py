"""This machine's CPU, in LLVM's terms."""

from __future__ import annotations

import os
import platform
from pathlib import Path

from tensorkiln.contract.hardware import Cpu
from tensorkiln.targets.cpu_features import FEATURES
from tensorkiln.targets.cpus import BASELINES
from tensorkiln.targets.draft import tvm_facts
from tensorkiln.targets.probe.cgroup import core_limit

# Oldest first. The newest whose features are all present is chosen, so a hypervisor that hides a
# feature gives an older name, never an illegal instruction.
_LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
_X86_GENERATIONS = {
    "AuthenticAMD": ("x86-64-v2", "x86-64-v3", "znver1", "znver2", "znver3", "znver4", "znver5"),
    "GenuineIntel": (
        *("nehalem", "sandybridge", "haswell", "skylake", "alderlake", "skylake-avx512"),
        *("cascadelake", "icelake-server", "sapphirerapids"),
    ),
}
# These differ from their predecessors in timing, and in no feature that a library depends on.
_TELLTALE_FLAGS = {"znver2": "clwb", "znver3": "vaes"}
_ARM_PARTS = {
    "0xd03": "cortex-a53",
    "0xd08": "cortex-a72",
    "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1",
    "0xd40": "neoverse-v1",
    "0xd41": "cortex-a78",
    "0xd42": "cortex-a78",
    "0xd49": "neoverse-n2",
    "0xd4f": "neoverse-v2",
}


def probe_cpu() -> Cpu:
    path = Path("/proc/cpuinfo")
    arch = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
    return read_cpuinfo(path.read_text() if path.exists() else "", arch, usable_cores())


def read_cpuinfo(text: str, arch: str, cores: int) -> Cpu:
    fields: dict[str, str] = {}
    for line in text.splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), value.strip())
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    features = {name for name, flag in FEATURES.get(arch, {}).items() if flag in flags}
    if arch == "x86_64":
        candidates = _X86_GENERATIONS.get(fields.get("vendor_id", ""), _LEVELS)
    else:
        part = _ARM_PARTS.get(fields.get("CPU part", ""))
        candidates = (part,) if part else ()
    mcpu = BASELINES.get(arch, "generic")
    for candidate in candidates:
        needs = set(tvm_facts()[arch][candidate].split())
        if needs <= features and _TELLTALE_FLAGS.get(candidate) in flags | {None}:
            mcpu = candidate
    name = fields.get("model name", "unknown")
    name = mcpu if name == "unknown" else name
    return Cpu(name=name, arch=arch, mcpu=mcpu, features=sorted(features), cores=cores)


def physical_cores() -> int | None:
    """How many of the usable CPUs are not hyper-threads of another, where Linux says."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)}
    except (OSError, AttributeError):
        return None
    return min(len(cores), usable_cores())


def usable_cores() -> int:
    """The CPUs that this process may run on, less what its control group's quota denies."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (cores, core_limit())), default=1)
