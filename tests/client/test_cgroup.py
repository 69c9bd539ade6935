"""Limits as the kernel shows them under systemd, and in containers of both cgroup versions."""

import pytest

from tensorkiln.targets.probe.cgroup import core_limit, memory_limit

V2 = "30 24 0:26 / {0} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "35 28 0:31 {1} {0}/memory rw shared:15 - cgroup cgroup rw,memory\n"
    "36 28 0:32 {1} {0}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "37 28 0:33 / {0}/unified rw - cgroup2 cgroup2 rw"
)
V1_GROUPS = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/\n0::/"
MACHINES = {
    "a systemd unit, in a slice": (
        *("0::/system.slice/kiln.service", V2, "/"),
        {
            "system.slice/memory.max": 2000,
            "system.slice/cpu.max": "max 100000",
            "system.slice/kiln.service/memory.max": 3000,
            "system.slice/kiln.service/cpu.max": "250000 100000",
            "system.slice/other.service/memory.max": 1,
        },
    ),
    "a v2 container": ("0::/", V2, "/", {"memory.max": 2000, "cpu.max": "300000 100000"}),
    "a v1 host": (
        *(V1_GROUPS, V1, "/"),
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/docker/abc/memory.limit_in_bytes": 2000,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/docker/abc/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/docker/abc/cpu.cfs_period_us": 50000,
        },
    ),
    "a v1 container": (
        *(V1_GROUPS, V1, "/docker/abc"),
        {
            "memory/memory.limit_in_bytes": 2000,
            "cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


def limits(folder, groups, mounts, root, files):
    files = files | {"cgroup": groups, "mountinfo": mounts.format(folder, root)}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    return memory_limit(folder), core_limit(folder)


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_the_tightest_limit_on_the_way_up_counts(tmp_path, machine):
    assert limits(tmp_path, *machine) == (2000, 3)


def test_no_limit_and_no_cgroups(tmp_path):
    assert (memory_limit(tmp_path), core_limit(tmp_path)) == (None, None)
    unlimited = {"memory.max": "max", "cpu.max": "max 100000"}
    assert limits(tmp_path, "0::/", V2, "/", unlimited) == (None, None)
