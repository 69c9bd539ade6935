import subprocess

import pytest

from tensorkiln_compiler.backends.host_source import RUNTIME
from tests.compiler.entry.programs import compile_program

V2, V1 = "0::/pods/one\n", "5:memory:/other\n3:cpu,cpuacct:/pods/one\n2:cpuset:/other\n"
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n"
    for n in range(16)
}


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    path = tmp_path_factory.mktemp("cores") / "cores"
    return compile_program("cores.c", path, "-D_GNU_SOURCE", f"-I{RUNTIME}")


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "groups", "variables", "usable", "preferred"),
    [
        (V2, {"pods/one/cpu.max": "max 100000"}, {}, 16, 8),
        (V2, {"pods/one/cpu.max": "250000 100000"}, {}, 3, 3),
        (V2, {"pods/one/cpu.max": "900000 100000", "pods/cpu.max": "50000 100000"}, {}, 1, 1),
        (V2, {"cpu.max": "1200000 100000"}, {}, 12, 8),
        (V1, v1("pods/one", "400000") | v1("other", "100000"), {}, 4, 4),
        (V1, v1("pods/one", "-1"), {}, 16, 8),
        ("", {}, {"OMP_NUM_THREADS": "2"}, 16, 2),
        ("", {}, {"OMP_NUM_THREADS": "2", "TVM_NUM_THREADS": "12"}, 16, 12),
        (V2, {"cpu.max": "200000 100000"}, {"OMP_NUM_THREADS": "64"}, 2, 2),
    ],
)
def test_threads_follow_the_quota_and_the_physical_cores(
    cores, tmp_path, membership, groups, variables, usable, preferred
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
    for name, text in (files | SIBLINGS | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    printed = subprocess.check_output([cores, tmp_path], env=variables, text=True)
    assert printed == f"{usable} {preferred}"
