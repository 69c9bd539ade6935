import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.contract.hardware import Cpu, Gpu, Hardware
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import can_build, can_run, catalogue, device_name, resolve
from tensorkiln.targets.draft import tvm_facts


def machine(mcpu="haswell", gpu=None, arch="x86_64", tools=None, driver="13.0"):
    features = tvm_facts()[arch][mcpu].split()
    cpu = Cpu(name=f"A {mcpu}", arch=arch, mcpu=mcpu, features=features, cores=6)
    cards = {"sm_90": "NVIDIA H100 80GB HBM3", "sm_89": "NVIDIA Unheard-of"}
    facts = {"multiprocessors": 100, "memory_bytes": 1, "driver_cuda": driver}
    gpus = [Gpu(name=cards[gpu], arch=gpu, **facts)] if gpu else []
    return Hardware(cpu=cpu, gpus=gpus, tools=tools)


def repairs(target):
    return [repair.code for repair in target.repairs]


def refusal(target, fleet=()):
    with pytest.raises(KilnError) as caught:
        resolve(target, fleet)
    return caught.value.problem


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        ("cuda/sm_89", ["RTX 4090", "rtx4090", "NVIDIA GeForce RTX-4090", "4090", "SM_89", "sm89"]),
        ("cuda/sm_90", ["h100", "nvidia/nvidia-h100", "sm_90a", "H100 PCIe", "compute_90"]),
        ("cuda/sm_61", ["GTX 1080 Ti", "nvidia/geforce-gtx-1060", "nvidia/quadro-p4000"]),
        ("cuda/sm_80+sm_90", ["sm_90,sm_80", "sm_80 sm_90", "cuda -arch=sm_80,sm_90"]),
        ("llvm/x86_64/x86-64-v3", ["x86_64_v3", "AVX2", '{"kind": "llvm", "mcpu": "x86-64-v3"}']),
        ("llvm/aarch64/cortex-a72", ["Raspberry Pi 4", "raspberry-pi/4b-aarch64", "cortex-a72"]),
        ("llvm/aarch64/neoverse-v1", ["AWS Graviton 3", "llvm -mcpu=neoverse-v1"]),
        ("rocm/gfx90a", ["gfx90a", "AMD Instinct MI250", "rocm -mcpu=gfx90a"]),
        ("metal", ["Apple M2", "apple/m2-gpu"]),
    ],
)
def test_names_are_forgiving(key, spellings):
    assert {resolve(spelling, []).key for spelling in spellings} == {key}


def test_a_card_comes_with_its_real_limits_and_a_portable_host():
    target = resolve("h100", [])
    assert target.limits["shared_memory_per_block"] == 227 * 1024
    assert target.limits["multiprocessors"] == 132
    assert target.resolved["max_shared_memory_per_block"] == 48 * 1024
    assert target.resolved["host"]["mcpu"] == "x86-64"
    assert target.repairs == []


@pytest.mark.parametrize(
    ("target", "codes"),
    [
        ({"tag": "nvidia/geforce-rtx-4090", "host": "cuda"}, ["target_host_replaced"]),
        ({"kind": "nvidia/geforce-rtx-4090", "host": {"kind": "cuda"}}, ["target_host_replaced"]),
        ("rtx-4090 --host=cuda", ["target_string_converted", "target_host_replaced"]),
        ("cuda -arch=sm_89", ["target_string_converted", "target_limits_added"]),
        ({"kind": "cuda", "arch": "sm_89"}, ["target_limits_added"]),
        ({"tag": "rtx-4090", "max_shared_memory_per_block": 101376}, ["target_limit_corrected"]),
        ({"tag": "rtx-4090", "libs": ["cudnn"]}, ["target_option_ignored"]),
    ],
)
def test_each_repair_is_told_and_gives_the_same_target(target, codes):
    repaired = resolve(target, [])
    assert repairs(repaired) == codes
    assert repaired.resolved == resolve("sm_89", []).resolved


def test_smaller_limits_are_kept():
    target = resolve("cuda -arch sm_75 -max_num_threads 256", [])
    assert target.resolved["max_threads_per_block"] == target.resolved["max_num_threads"] == 256


def test_native_is_the_commonest_cpu_whatever_the_order():
    fleet = [machine("znver4"), machine(), machine()]
    target = resolve("native", fleet)
    assert target == resolve("native", fleet[::-1])
    assert (target.resolved["mcpu"], target.resolved["num-cores"]) == ("haswell", 6)
    assert "+avx2" in target.resolved["mattr"]
    assert target.limits == {"vector_bits": 256, "vector_registers": 16, "cores": 6}
    assert refusal("native").code == "no_worker_connected"


def test_bare_llvm_gets_a_cpu_and_a_warning():
    for fleet, mcpu in (([machine()], "haswell"), ([], "x86-64-v2")):
        target = resolve("llvm", fleet)
        assert (target.resolved["mcpu"], repairs(target)) == (mcpu, ["target_cpu_assumed"])


def test_features_that_are_switched_change_the_key_and_the_limits():
    target = resolve("llvm -mcpu=skylake-avx512 -mattr=-avx512f", [])
    assert target.limits["vector_bits"] == 256
    assert target.key != resolve("skylake-avx512", []).key
    assert can_run(target, machine("skylake"))


def test_cuda_is_a_workers_card_or_asks_for_one():
    target = resolve("cuda", [machine(), machine(gpu="sm_90")])
    assert (target.key, target.limits["multiprocessors"]) == ("cuda/sm_90", 100)
    assert target.limits["fp16_flops"] == 989e12
    assert "fp16_flops" not in resolve("cuda", [machine(gpu="sm_89")]).limits
    assert refusal("cuda", [machine()]).code == "target_needs_architecture"


@pytest.mark.parametrize(
    ("target", "code", "words"),
    [
        ("rtx 4009", "unknown_target", "rtx-4090"),
        ("sm_91", "unknown_target", "sm_90"),
        ("llvm -mcpu=zenver3", "unknown_target", "znver3"),
        ("llvm -mcpu=i386", "unknown_target", "i386"),
        ("cuda -arhc=sm_80", "invalid_target", "arch"),
        ({"kind": "llvm", "num-cores": 0}, "invalid_target", "at least 1"),
        ({"arch": "sm_80"}, "invalid_target", "kind"),
        ("", "invalid_target", "kind"),
        ("sm_72,sm_87", "invalid_target", "second library"),
        ("rocm", "target_needs_architecture", "gfx1030"),
        ("nvidia/tesla-k80", "target_unsupported", "sm_37"),
        ("arm/rasp4b", "target_unsupported", "64-bit"),
        ("qcom/hexagon-v75", "target_unsupported", "hexagon"),
    ],
)
def test_refusals_say_what_to_do(target, code, words):
    problem = refusal(target)
    assert problem.code == code
    assert words in f"{problem.detail} {problem.fix}"


def test_a_target_that_no_worker_can_build_is_refused_at_once():
    plain = machine(tools=["ld-x86_64", "nvrtc-13"])
    assert "nvidia-cuda-nvrtc-cu12" in refusal("gtx-1080", [plain]).fix
    amd = refusal("mi250", [plain])
    assert amd.code == "toolchain_missing" and "apt install rocm-device-libs" in amd.fix
    assert can_build(resolve("vulkan", [plain]), plain)
    older = machine(tools=["ld-x86_64", "nvrtc-12"])
    target = resolve("gtx-1080", [plain, older])
    assert (can_build(target, plain), can_build(target, older)) == (False, True)


def test_only_the_targets_own_hardware_runs_it():
    hopper = machine(gpu="sm_90")
    runs = ["x86-64-v3", "h200", "sm_80,sm_90"]
    others = ["x86-64-v4", "aarch64", "rtx-4090", "opencl", "metal", "sm_90 -host=graviton3"]
    assert [name for name in runs + others if can_run(resolve(name, []), hopper)] == runs
    assert not can_run(resolve("h100", []), machine(gpu="sm_90", driver="12.4"))
    names = [device_name(resolve(name, []), hopper) for name in ("h200", "haswell", "a100")]
    assert names == ["NVIDIA H100 80GB HBM3", "A haswell", "a100"]


def test_the_catalogue_says_what_this_fleet_can_do():
    entries = {each.name: each for each in catalogue([machine(tools=["ld-x86_64", "nvrtc-13"])])}
    abilities = {name: (each.can_build, each.can_tune) for name, each in entries.items()}
    assert abilities["native"] == (True, True)
    assert abilities["h100"] == (True, False)
    assert abilities["cuda"] == abilities["mi250"] == (False, False)
    assert "rocm-device-libs" in entries["mi250"].note
    for entry in entries.values():
        for alias in entry.aliases if entry.key else ():
            assert resolve(alias, [machine()]).key == entry.key


OPTIONS = sorted({name for names in tvm_facts()["options"].values() for name in names})
WORDS = st.sampled_from(["cuda", "llvm", "rocm", "webgpu", "h100", "sm_80", "native", "gfx90a"])
VALUES = st.recursive(
    WORDS | st.text(max_size=6) | st.integers(-2, 2000) | st.booleans() | st.none() | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(
            lambda kind, rest: rest | {"kind": kind},
            WORDS,
            st.dictionaries(st.sampled_from(["host", "arch", "mcpu", "mattr", *OPTIONS]), inner),
        )
    ),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(VALUES | st.lists(WORDS | st.text("-= ,'+{amcpu1", max_size=8)).map(" ".join))
def test_anything_resolves_for_good_or_is_refused(anything):
    fleet = [machine(gpu="sm_90")]
    try:
        target = resolve(anything, fleet)
    except KilnError as error:
        assert error.problem.fix
    else:
        again = resolve(json.loads(json.dumps(target.resolved)), fleet)
        assert (again.resolved, again.repairs) == (target.resolved, [])
