"""What a ROCm library asks of HIP, as a stand-in sees it. No test runs one on an AMD card."""

from pathlib import Path

import pytest

from tensorkiln.contract.hardware import Hardware
from tensorkiln.contract.manifest import read_manifest
from tensorkiln.loading.c_entry import Status
from tensorkiln.targets import can_run, resolve
from tensorkiln.targets.probe import gpu
from tests.compiler.codegen.models import build, case, hardware, parse
from tests.compiler.entry.programs import call_from_c, compile_program, run_script
from tests.servers import program


@pytest.fixture(autouse=True)
def hip(tmp_path, monkeypatch):
    program("HIP's header", "libamdhip64-dev", "/usr/include/hip/hip_runtime_api.h")
    source, options = Path(__file__).with_name("hip_stand_in.c"), ("-shared", "-fPIC", "-std=gnu2x")
    compile_program(source, tmp_path / "libamdhip64.so.7", *options)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


def test_a_call_copies_launches_and_gives_everything_back(tmp_path):
    model = parse("negated (float[n] x) => (float[n] y) { y = Neg(x) }")
    library = build(tmp_path / "out", model, "gfx90a")
    script = """
    with tensorkiln.load(sys.argv[1], device=1) as model:
        assert model(np.ones(1000, "float32"))[0] == 1
        try:
            model(np.ones(1 << 23, "float32"))
        except tensorkiln.KilnError as error:
            assert error.problem.code == "out_of_memory"
            model(np.ones(3, "float32"))
    """
    launches = [line.split()[1:] for line in run_script(script, library).splitlines()]
    assert launches == [["4", "256"], ["1", "256"]]
    assert "never been run on hardware" in " ".join(read_manifest(library).needs)


def test_code_for_another_card_is_refused_by_name(tmp_path):
    library = build(tmp_path / "out", case("sum").model, "gfx1030")
    status, message = call_from_c(library, case("sum").inputs)
    assert status == Status.WRONG_HARDWARE and "code for gfx1030" in message


def test_cards_are_found_through_the_kernels_driver(tmp_path, monkeypatch):
    for number, version in {0: 0, 2: 90010, 10: 110001}.items():
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/properties").write_text(f"gfx_target_version {version}\n")
    monkeypatch.setattr(gpu, "_AMD_NODES", tmp_path)
    machine = Hardware(cpu=hardware().cpu, devices=gpu.probe_devices())
    assert [each.arch for each in machine.devices_of("rocm")] == ["gfx90a", "gfx1101"]
    assert [can_run(resolve(name, []), machine) for name in ("mi250", "gfx1101")] == [True, False]
