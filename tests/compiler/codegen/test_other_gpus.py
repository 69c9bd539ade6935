"""WebGPU kernels are run; of ROCm and Metal libraries, the headers are read."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln
from tensorkiln.contract.manifest import read_manifest
from tensorkiln.contract.problem import KilnError
from tests.compiler.codegen.binaries import elf, images
from tests.compiler.codegen.models import WEIGHTS, Case, build, case, compile_to, hardware, parse
from tests.servers import program

NARROW_TYPES = """
types (float[5, 7] x, int64[5, 7] ids, uint8[5, 7] bytes, bool[5, 7] mask)
   => (bool[5, 7] both, int64[5, 7] shifted, int8[5, 7] small, float[5, 7] weights)
<float zero = {0.0}, int64 ten = {10}> {
    positive = Greater(x, zero)
    both = And(positive, mask)
    shifted = Sub(ids, ten)
    small = Cast<to = 3>(shifted)
    wide = Cast<to = 1>(bytes)
    scaled = Mul(wide, x)
    masked = Where(mask, scaled, minus_infinity)
    weights = Softmax(masked)
}"""
C_FUNCTIONS = """
functions (float[2, 6] x, float[2, 6] n)
   => (float[2, 6] a, float[2, 6] b, float[2, 6] c, bool[2, 6] d) {
    angle = Asinh(x)
    bent = Sigmoid(angle)
    a = Tan(bent)
    b = Pow(x, n)
    c = Mod<fmod = 1>(n, x)
    root = Sqrt(x)
    d = IsNaN(root)
}"""
STEPS = " ".join(f"x{i + 1} = {('Sin', 'Cos')[i % 2]}(x{i})" for i in range(40))
LONG_CHAIN = f"chain (float[2] x0) => (float[2] x40) {{ {STEPS} }}"
MANY_INPUTS = """
many (float[2, 3] a, float[2, 3] b, float[2, 3] c, float[2, 3] d, float[2, 3] e, float[2, 3] f,
      float[2, 3] g, float[2, 3] h, float[2, 3] i) => (float[2, 3] total, float[2, 27] joined) {
    total = Sum(a, b, c, d, e, f, g, h, i)
    joined = Concat<axis = 1>(a, b, c, d, e, f, g, h, i)
}"""


def awkward_cases():
    random = np.random.default_rng(0)
    mask = random.random((5, 7)) > 0.4
    mask[:, 0] = True
    inputs = [
        random.standard_normal((5, 7), "float32") / 50,
        random.integers(-100, 100, (5, 7)),
        random.integers(0, 256, (5, 7), "uint8"),
        mask,
    ]
    return {
        "types": Case(parse(NARROW_TYPES, minus_infinity=np.float32("-inf")), inputs),
        "functions": Case(
            parse(C_FUNCTIONS),
            [np.linspace(-0.93, 0.97, 12, dtype="f").reshape(2, 6), np.indices((2, 6), "f")[1]],
        ),
        "long_name": Case(parse(LONG_CHAIN), [np.float32([0.1, 0.2])]),
        "many": Case(parse(MANY_INPUTS), list(random.standard_normal((9, 2, 3), "float32"))),
    }


def test_webgpu_kernels_run_and_match(tmp_path):
    program("lavapipe", "mesa-vulkan-drivers", "/usr/share/vulkan/icd.d/lvp_icd*.json")
    cases = {name: case(name) for name in WEIGHTS} | awkward_cases()
    for name, each in cases.items():
        build(tmp_path / name, each.model, "webgpu")
        np.savez(tmp_path / name / "inputs.npz", *each.inputs)
    command = [sys.executable, "-m", "tests.compiler.codegen.emulated_runtime"]
    caches = {"XDG_CACHE_HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    subprocess.run(
        command + [tmp_path / name for name in cases],
        check=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | caches,
    )
    for name, each in cases.items():
        each.check(np.load(tmp_path / name / "outputs.npz").values())
    (listing,) = (tmp_path / "sum/files").glob("kernels.*")
    assert "@compute" in listing.read_text()


@pytest.mark.parametrize("kind", ["webgpu", "metal"])
def test_float64_is_refused_by_name_where_there_is_none(tmp_path, kind):
    model = parse("wide (double[4] x) => (double[4] y) { y = Mul(x, x) }")
    assert f"float64, which {kind} lacks" in compile_to(tmp_path / "out", model, kind).error.detail


def test_load_names_the_runtime_that_is_missing(tmp_path):
    with pytest.raises(KilnError, match="USE_WEBGPU=ON") as caught:
        tensorkiln.load(build(tmp_path / "out", case("sum").model, "webgpu"))
    assert caught.value.problem.code == "runtime_mismatch"


@pytest.mark.parametrize(
    ("mcpu", "machine", "name"),
    [
        *[("gfx90a", 0x3F, name) for name in WEIGHTS],
        ("gfx1030", 0x36, "float"),
        ("gfx1030", 0x36, "double"),
    ],
)
def test_rocm_libraries_hold_code_objects(tmp_path, mcpu, machine, name):
    if f"rocm-{mcpu}" not in hardware().tools:
        program("ROCm's device libraries", "rocm-device-libs")
    model = case(name).model if name in WEIGHTS else parse(C_FUNCTIONS.replace("float", name))
    for image in images(build(tmp_path / "out", model, mcpu)):
        code = elf(image)
        hsa, version_5 = 64, 3
        assert (code["e_machine"], code["e_type"]) == ("EM_AMDGPU", "ET_DYN")
        assert (image[7], image[8], code["e_flags"] & 0xFF) == (hsa, version_5, machine)
        symbols = list(code.get_section_by_name(".dynsym").iter_symbols())[1:]
        assert any(each.name.endswith(".kd") for each in symbols)
        assert all(each["st_shndx"] != "SHN_UNDEF" for each in symbols)


@pytest.mark.parametrize("name", WEIGHTS)
def test_metal_libraries_are_signed_mach_o(tmp_path, name):
    library = build(tmp_path / "out", case(name).model, "apple/m2-gpu")
    data = library.read_bytes()
    magic, cpu, _, file_type, count = struct.unpack_from("<5I", data)
    assert (magic, cpu, file_type) == (0xFEEDFACF, 0x0100000C, 6)  # A 64-bit Arm dylib.
    commands, offset = {}, 32
    for _ in range(count):
        command, size, *fields = struct.unpack_from("<4I", data, offset)
        commands[command], offset = fields, offset + size
    build_version, signature = 0x32, 0x1D
    assert commands[build_version] == [1, 11 << 16]  # macOS 11.
    assert sum(commands[signature]) == len(data)
    assert b"___tvm_ffi__library_bin" in data
    assert b"kernel void" in data
    assert "macOS 11 or newer" in read_manifest(library).needs
    with pytest.raises(KilnError, match="is for aarch64 Darwin"):
        tensorkiln.load(library)
