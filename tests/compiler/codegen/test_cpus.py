"""Libraries for other CPUs, run under qemu with TVM's runtime for that CPU."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from tensorkiln.targets.wheels import wheel_files
from tests.compiler.codegen.binaries import elf
from tests.compiler.codegen.models import WEIGHTS, build, case, parse
from tests.servers import program

PACKAGES = ("apache-tvm", "apache-tvm-ffi")


def runtime_for(arch):
    """The folder that TVM's wheels for this CPU are unpacked in."""
    if arch == platform.machine():
        return wheel_files("tvm_ffi")[0].parent
    pins = [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    folder = home / "tensorkiln-ci" / "-".join([arch, *pins])
    if not folder.exists():
        platforms = [f"--platform=manylinux_2_{minor}_{arch}" for minor in (24, 26, 27, 28)]
        options = ["--quiet", "--no-deps", "--no-compile", *platforms, f"--target={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *pins], check=True)
    return folder


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runners")

    def runner(arch):
        path, site = folder / arch, runtime_for(arch)
        if not path.exists():
            compiler = program(f"{arch}-linux-gnu-gcc", f"gcc-{arch.replace('_', '-')}-linux-gnu")
            libraries = [site / "tvm/lib/libtvm_runtime.so", site / "tvm_ffi/lib/libtvm_ffi.so"]
            search = ":".join(str(each.parent) for each in libraries)
            options = [f"-I{site}/tvm_ffi/include", f"-Wl,--no-as-needed,-rpath,{search}"]
            source = Path(__file__).with_name("runner.c")
            subprocess.run([compiler, source, *options, *libraries, "-o", path], check=True)
        return path

    def run(library, arch, cpu, inputs):
        command = [program(f"qemu-{arch}", "qemu-user"), "-cpu", cpu]
        command += [] if arch == platform.machine() else ["-L", f"/usr/{arch}-linux-gnu"]
        command += [runner(arch), library]
        for index, array in enumerate(inputs):
            array.tofile(path := library.with_name(f"{index}.bin"))
            code = {"i": 0, "f": 2}[array.dtype.kind]
            command += [path, *map(str, (code, 8 * array.itemsize, array.ndim, *array.shape))]
        return subprocess.run(command, capture_output=True, cwd=library.parent)

    return run


@pytest.mark.parametrize(
    ("target", "arch", "cpu", "name"),
    [
        *[("x86-64-v2", "x86_64", "Nehalem", name) for name in WEIGHTS],
        *[("raspberry-pi-4", "aarch64", "cortex-a72", name) for name in WEIGHTS],
        ("x86-64", "x86_64", "qemu64", "cnn"),
        ("x86-64-v3", "x86_64", "Haswell", "cnn"),
        ("graviton2", "aarch64", "neoverse-n1", "cnn"),
        ("graviton3", "aarch64", "max,sve256=on", "cnn"),
    ],
)
def test_runs_on_the_oldest_cpu_that_the_target_names(tmp_path, emulate, target, arch, cpu, name):
    library = build(tmp_path / "out", case(name).model, target)
    done = emulate(library, arch, cpu, case(name).inputs)
    assert done.returncode == 0, done.stderr.decode()
    outputs, offset = [], 0
    for like in case(name).expected():
        outputs.append(
            np.frombuffer(done.stdout, like.dtype, like.size, offset).reshape(like.shape)
        )
        offset += like.nbytes
    case(name).check(outputs)


@pytest.mark.parametrize(
    ("target", "arch", "cpu"),
    [("x86-64", "x86_64", "qemu64"), ("raspberry-pi-4", "aarch64", "cortex-a72")],
)
def test_nan_passes_through_each_extreme(tmp_path, emulate, target, arch, cpu):
    model = parse("""extremes (float[1, 8, 4, 4] x) => (float[1, 8, 2, 1] y) {
        r = Relu(x)  half = Cast<to = 10>(r)  low = Min(half, six)  wide = Cast<to = 1>(low)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(wide)  y = ReduceMin(p, last) }""",
        six=np.float16(6), last=np.int64([-1]))  # fmt: skip
    x = np.arange(-16, 112, dtype="float32").reshape(1, 8, 4, 4) / 8
    x.flat[::19] = np.nan
    done = emulate(build(tmp_path / "out", model, target), arch, cpu, [x])
    want = x.clip(0, 6).reshape(16, 2, 2, 2).max((1, 3)).min(1)
    np.testing.assert_array_equal(np.frombuffer(done.stdout, "float32"), want)


@pytest.mark.parametrize(("target", "cpu"), [("x86-64-v3", "Nehalem"), ("x86-64-v4", "Haswell")])
def test_a_newer_target_does_use_newer_instructions(tmp_path, emulate, target, cpu):
    library = build(tmp_path / "out", case("cnn").model, target)
    illegal_instruction = -4
    assert emulate(library, "x86_64", cpu, case("cnn").inputs).returncode == illegal_instruction


def test_a_library_is_built_with_no_system_tools_and_asks_for_no_glibc_version(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")  # No system compiler or linker.
    file = elf(build(tmp_path / "out", case("cnn").model, "native").read_bytes())
    assert file.get_section_by_name(".gnu.version_r") is None
    (stack,) = file.iter_segments("PT_GNU_STACK")
    assert not stack["p_flags"] & 1
