import os
import subprocess
import sys

import pytest

from tensorkiln.targets import can_build, can_run, resolve
from tensorkiln.targets.cpu_features import FEATURES
from tensorkiln.targets.draft import tvm_facts
from tensorkiln.targets.probe import probe
from tensorkiln.targets.probe.cpu import physical_cores, read_cpuinfo


def flags(arch, mcpu):
    return " ".join(FEATURES[arch][name] for name in tvm_facts()[arch][mcpu].split())


@pytest.mark.parametrize(
    ("vendor", "shown", "mcpu"),
    [
        ("GenuineIntel", flags("x86_64", "sapphirerapids"), "sapphirerapids"),
        ("GenuineIntel", flags("x86_64", "cascadelake").replace("avx512f", ""), "skylake"),
        ("AuthenticAMD", flags("x86_64", "znver2") + " clwb", "znver2"),
        ("AuthenticAMD", flags("x86_64", "znver3") + " clwb vaes", "znver3"),
        ("HygonGenuine", flags("x86_64", "x86-64-v3"), "x86-64-v3"),
        ("GenuineIntel", "sse2", "x86-64"),
    ],
)
def test_the_cpu_is_the_newest_whose_features_are_all_there(vendor, shown, mcpu):
    text = f"vendor_id\t: {vendor}\nmodel name\t: Some CPU\nflags\t\t: fpu {shown}\n"
    assert read_cpuinfo(text, "x86_64", 4).mcpu == mcpu


def test_arm_cpus_are_known_by_their_part():
    text = f"Features\t: fp {flags('aarch64', 'neoverse-n1')}\nCPU part\t: 0xd0c\n"
    assert read_cpuinfo(text, "aarch64", 4).name == "neoverse-n1"
    assert read_cpuinfo(text.replace("asimddp", ""), "aarch64", 4).mcpu == "generic"


def test_this_machine_builds_and_runs_its_own_target():
    hardware = probe()
    target = resolve("native", [hardware])
    assert can_build(target, hardware) and can_run(target, hardware)


@pytest.mark.parametrize("given", [{}, {"TVM_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "1"}])
def test_tvm_gets_a_thread_for_each_core_unless_told_otherwise(given):
    script = "from tensorkiln.targets.tvm_import import import_tvm\n"
    script += "print(import_tvm().runtime.num_threads())"
    others = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=others | given)
    assert int(printed) == (1 if given else physical_cores())
