"""CUDA libraries, built with no GPU: what they hold, and how plain TVM loads and launches it."""

import json

import numpy as np
import pytest

from tensorkiln.contract.manifest import read_manifest
from tensorkiln.targets import nvidia, resolve
from tensorkiln_compiler.backends.cuda import nvrtc
from tensorkiln_compiler.packaging.library import build_kernel
from tests.compiler.codegen import binaries
from tests.compiler.codegen.models import WEIGHTS, build, case, hardware, parse
from tests.compiler.codegen.source_kernels import scale_function

HALF_MATH = """
half (float16[8, 8] x) => (float16[8, 8] y) {
    a = Sinh(x)  b = Exp(a)  c = Tanh(b)  d = Asin(c)  e = Sqrt(d)  y = Erf(e)
}"""


def architectures(library):
    return {
        tuple(map(binaries.cubin_architecture, binaries.cubins(image)))
        for image in binaries.images(library)
    }


@pytest.mark.parametrize(
    ("target", "name"),
    [*[("gtx-1060", name) for name in WEIGHTS], ("RTX 3090", "cnn")],
)
def test_holds_machine_code_for_the_card_and_ptx_for_newer_ones(tmp_path, target, name):
    library = build(tmp_path / "out", case(name).model, target)
    arch = resolve(target, []).resolved["arch"]
    assert architectures(library) == {(arch,)}
    assert all(binaries.ptx_architectures(each) == [arch] for each in binaries.images(library))
    assert b"__global__" not in library.read_bytes()
    manifest = read_manifest(library)
    assert manifest.cuda.ptx == arch
    assert {"sm_61": "525.60.13", "sm_86": "580.65.06"}[arch] in manifest.needs[-1]


@pytest.mark.parametrize("arch", nvidia.ARCHITECTURES)
def test_every_architecture_compiles_half_precision(tmp_path, arch):
    assert architectures(build(tmp_path / "out", parse(HALF_MATH), arch)) == {(arch,)}


def test_bfloat16_compiles_for_a_card_without_it(tmp_path):
    text = "mix (float[4, 8] x, float[8, 8] w) => (float[4, 8] y) { y = MatMul(x, w) }"
    assert architectures(build(tmp_path / "out", parse(text), "t4", precision="bf16")) == {
        ("sm_75",)
    }


def test_one_library_for_several_architectures(tmp_path):
    library = build(tmp_path / "out", case("sum").model, "sm_90, sm_61, sm_120")
    assert architectures(library) == {("sm_61", "sm_90", "sm_120")}
    assert binaries.ptx_architectures(binaries.images(library)[0]) == ["sm_120"]


@pytest.mark.parametrize(
    ("board", "arch", "cuda", "name"),
    [*[("orin", "sm_87", 12, name) for name in WEIGHTS], ("xavier", "sm_72", 11, "cnn")],
)
def test_jetson_gets_arm_host_code_and_its_own_cuda(tmp_path, board, arch, cuda, name):
    library = build(tmp_path / "out", case(name).model, board)
    assert binaries.elf(library.read_bytes())["e_machine"] == "EM_AARCH64"
    for image in binaries.images(library):
        cubin = binaries.elf(image)
        assert binaries.cubin_architecture(cubin) == arch
        assert cubin["e_version"] in range(10 * cuda, 10 * cuda + 10)  # Its toolkit's version.


def test_no_fast_math(tmp_path):
    text = "root (float[64] x, float[64] y) => (float[64] z) { r = Sqrt(x)  z = Div(r, y) }"
    (image,) = binaries.images(build(tmp_path / "out", parse(text), "a100"))
    assert b"div.rn.f32" in image and b"sqrt.rn.f32" in image and b".ftz" not in image


def test_the_cache_spares_the_compiler_and_survives_damage(tmp_path, monkeypatch):
    target, cache, func = resolve("h100", []), tmp_path / "cache", scale_function()
    build_kernel(func, target, tmp_path / "first.so", cache)
    (entry,) = (path for path in cache.rglob("*") if path.is_file())
    with monkeypatch.context() as patch:
        patch.delattr(nvrtc.Nvrtc, "compile")
        build_kernel(func, target, tmp_path / "cached.so", cache)
    entry.write_bytes(entry.read_bytes()[:-100] + bytes(100))
    build_kernel(func, target, tmp_path / "mended.so", cache)
    assert len({path.read_bytes() for path in tmp_path.glob("*.so")}) == 1
    assert not entry.read_bytes().endswith(bytes(100))


def test_a_machine_with_a_driver_builds_the_same_bytes_and_never_starts_cuda(tmp_path, with_driver):
    script = """
import sys
from pathlib import Path
from tensorkiln.contract.hardware import Hardware
from tests.compiler.codegen import models
import tvm
assert tvm.get_global_func("ffi.Module.create.cuda") and "torch" not in sys.modules
models.hardware = lambda: Hardware.model_validate_json(sys.argv[2])
models.build(Path(sys.argv[1]), models.case("cnn").model, "a100")
"""
    _, calls = with_driver(script, tmp_path / "there", hardware().model_dump_json())
    assert calls == []
    here = build(tmp_path / "here", case("cnn").model, "a100")
    assert here.read_bytes() == (tmp_path / "there/model.so").read_bytes()


def test_tvms_entry_loads_and_launches_every_kernel(tmp_path, with_driver):
    library = build(tmp_path / "out", case("cnn").model, "h100")
    script = """
import sys, numpy
from pathlib import Path
from tensorkiln.loading.tvm_model import Opening, TvmModel
from tensorkiln.targets.probe import probe
print(probe().gpus[0].model_dump_json())
model = TvmModel(Path(sys.argv[1]), Opening())
assert model(numpy.zeros((1, 3, 16, 16), "float32")).shape == (1, 10)
"""
    printed, calls = with_driver(script, library)
    gpu = json.loads(printed)
    assert (gpu["name"], gpu["arch"], gpu["driver_cuda"]) == ("NVIDIA H200", "sm_90", "13.0")
    loads = [call for call in calls if call["call"] == "load"]
    assert len(loads) == len(binaries.images(library))
    assert np.isin([call["magic"] for call in loads], [0xBA55ED50, 0x464C457F]).all()
    assert sum(call["call"] == "launch" for call in calls) >= len(loads)
