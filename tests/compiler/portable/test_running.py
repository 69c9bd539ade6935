"""OpenCL and Vulkan libraries run from Python and from C, within their devices' limits."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.cli import main
from tensorkiln.contract.manifest_file import HEADER
from tensorkiln_compiler.backends.host_source import RUNTIME
from tests.compiler.codegen.binaries import images
from tests.compiler.codegen.models import WEIGHTS, build, case, compile_to, hardware, parse
from tests.compiler.codegen.test_other_gpus import awkward_cases
from tests.compiler.entry.models import LAYERS, running_total
from tests.compiler.entry.programs import HERE, call_from_c, run_script
from tests.compiler.portable.devices import need
from tests.servers import program

CASES = {name: case(name) for name in WEIGHTS} | awkward_cases()
DOUBLED = "doubled (T[n] x) => (T[n] y) { y = Add(x, x) }"


@pytest.mark.parametrize("name", CASES)
def test_a_library_runs_from_c(tmp_path, monkeypatch, kind, name):
    each = CASES[name]
    library = build(tmp_path / "out", each.model, kind)
    if kind == "vulkan":
        for image in images(library):
            command = [program("spirv-val", "spirv-tools"), "--target-env", "vulkan1.1", "-"]
            subprocess.run(command, input=image, check=True)
        watch_vulkan(monkeypatch, tmp_path / "complaints")
    status, outputs = call_from_c(library, each.inputs)
    assert not status, outputs
    each.check(outputs)
    assert kind == "opencl" or not (tmp_path / "complaints").read_text()


def watch_vulkan(monkeypatch, log):
    """Khronos's layer checks each call, and the order of all reads and writes."""
    program("its layer", "vulkan-validationlayers", "/usr/share/vulkan/explicit_layer.d/*valid*")
    settings = {
        "log_filename": log,
        "debug_action": "VK_DBG_LAYER_ACTION_LOG_MSG",
        "report_flags": "error",
        "enables": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
    }
    file = log.with_name("vk_layer_settings.txt")
    file.write_text("".join(f"khronos_validation.{k} = {v}\n" for k, v in settings.items()))
    monkeypatch.setenv("VK_LAYER_SETTINGS_PATH", str(file))
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")


def test_the_runtime_declares_vulkan_as_its_header_does():
    program("Vulkan's header", "libvulkan-dev", "/usr/include/vulkan/vulkan_core.h")
    options = ["-fsyntax-only", "-D_GNU_SOURCE", f"-I{RUNTIME}", f"-I{HEADER.parent}"]
    subprocess.run(["gcc", *options, HERE / "vulkan_layout.c"], check=True)


def test_a_confined_worker_verifies_and_times_and_the_commands_work(
    service, tmp_path, kind, capsys
):
    result = service.compile(case("cnn").model, kind, output=tmp_path / "model.so")
    device = hardware().devices_of(kind)[0]
    assert result.report.verification.status == "passed"
    assert result.report.latency.device == result.report.verification.device == device.label
    assert all(kernel.time_us for kernel in result.report.kernels)
    assert main(["inspect", str(result.library)]) == 0
    assert main(["run", str(result.library), "--profile"]) == 0
    assert "can run it" in capsys.readouterr().out
    with pytest.raises(KilnError, match=f"{kind} device 9, but") as caught:
        tensorkiln.load(result.library, device=9)
    assert "apt install" in caught.value.problem.fix


def test_state_separate_weights_faults_and_threads(tmp_path, kind):
    library = running_total(tmp_path, target=kind, verify="off")
    shutil.copy(next(library.parent.glob("*/weights.safetensors")), library.parent)

    def serve(row):
        with tensorkiln.load(library) as model:
            for count in range(1, 9):
                model(np.full(count, row))
                with pytest.raises(KilnError, match="index 5000"):
                    model(np.int64([0, 5000]))
            (total,) = model.state.values()
            model.set_weights({"table": np.ones((1024, 4), "float32")})
            model.reset()
            np.testing.assert_array_equal(model(np.int64([7]))[0], [[11, 21, 31, 41]])
            return total - [10, 20, 30, 40]

    with ThreadPoolExecutor(3) as threads:
        totals = list(threads.map(serve, range(3)))
    np.testing.assert_array_equal(totals, 36 * np.arange(12).reshape(3, 4))


def test_memory_is_flat_over_many_sizes(tmp_path, kind):
    weights = {name: np.eye(256, dtype="float32") for name in "ab"}
    script = """
    model, x = tensorkiln.load(sys.argv[1]), np.ones((100, 256), "float32")
    for count in (100, 100, 100, 1, 50):
        model(x[:count])
    before = memory()
    for count in [*range(1, 101)] * 2:
        assert (model(x[:count]) == 1).all()
    assert memory() - before < 4 << 20, memory() - before
    """
    run_script(script, build(tmp_path / "out", parse(LAYERS, **weights), kind))


def test_a_grid_and_a_tensor_beyond_vulkans_least_limits(tmp_path):
    model = parse(DOUBLED.replace("T", "float"))
    target = {"kind": need("vulkan"), "max_num_threads": 32}
    library = tensorkiln.load(build(tmp_path / "out", model, target))
    x = np.arange(70_000 * 32 + 5, dtype="float32")
    np.testing.assert_array_equal(library(x), 2 * x)
    if hardware().devices_of("vulkan")[0].software:
        with pytest.raises(KilnError, match="this GPU allows 134217728"):
            library(np.zeros(2**25 + 1, "float32"))
        np.testing.assert_array_equal(library(x[:3]), [0, 2, 4])


@pytest.mark.parametrize(
    ("limit", "value"), [("max_shared_memory_per_block", 1 << 30), ("max_num_threads", 1 << 20)]
)
def test_a_target_beyond_the_device_is_named_and_not_verified_there(tmp_path, limit, value):
    target = {"kind": need("vulkan"), limit: value}
    report = compile_to(tmp_path / "out", case("sum").model, target, verify="auto")
    assert report.verification.status == "graph_only"
    assert any(
        each.code == "beyond_device" and limit in each.message for each in report.diagnostics
    )
    with pytest.raises(KilnError, match=limit):
        tensorkiln.load(tmp_path / "out/model.so")


def test_float16_runs_or_is_refused_by_name(tmp_path, kind):
    library = build(tmp_path / "out", parse(DOUBLED.replace("T", "float16")), kind)
    x = np.float16([0.1, -3, 40000, 6e-8, np.nan])
    try:
        model = tensorkiln.load(library)
    except KilnError as error:
        assert kind == "opencl" and "float16 (cl_khr_fp16)" in str(error)
    else:
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(model(x), x + x)


def test_a_compiled_program_is_cached_and_a_damaged_one_is_replaced(tmp_path, monkeypatch):
    library, each = build(tmp_path / "out", case("sum").model, need("opencl")), case("sum")
    monkeypatch.setenv("TENSORKILN_OPENCL_CACHE", str(cache := tmp_path / "new/cache"))

    def entry_after_a_call():
        each.check(call_from_c(library, each.inputs)[1])
        (entry,) = cache.iterdir()
        return entry, entry.stat().st_ino

    entry, first = entry_after_a_call()
    assert entry_after_a_call()[1] == first
    os.link(entry, tmp_path / "keeps its number in use")
    entry.write_bytes(entry.read_bytes()[:-100] + bytes(100 * [7]))
    assert entry_after_a_call()[1] != first


def test_a_machine_with_no_driver_is_told_what_to_install(tmp_path, monkeypatch, kind):
    library = build(tmp_path / "out", case("sum").model, kind)
    for name in ("OCL_ICD_VENDORS", "VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(name, str(tmp_path))
    status, message = call_from_c(library, case("sum").inputs)
    assert status == 5 and "device number 0, but 0 are visible" in message
