"""AMD GPUs, through LLVM, with the right device libraries and a linker that needs no ROCm."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tvm

from tensorkiln.targets import toolchain
from tensorkiln_compiler.backends.base import DeviceCompiler
from tensorkiln_compiler.backends.linking import run_linker
from tensorkiln_compiler.backends.portable.backend import Portable
from tensorkiln_compiler.backends.portable.math_functions import lower_math
from tensorkiln_compiler.lowering.dialect import Llvm


class _Amd(Llvm):
    has_threads = True

    def lower_math(self, module: tvm.IRModule) -> tvm.IRModule:
        return lower_math(module, "rocm")


class Rocm(Portable):
    driver = "rocm"
    dialect = _Amd()
    device = (
        "An AMD GPU of architecture {mcpu}, and a ROCm that loads code object version 5. "
        "TensorKiln's libraries for it have never been run on hardware"
    )

    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler:
        tvm.register_global_func("tvm_callback_rocm_bitcode_path", _device_libraries, override=True)
        tvm.register_global_func("tvm_callback_rocm_link", _link, override=True)
        return DeviceCompiler(self.dialect)


def _device_libraries() -> list[str]:
    """TVM's own list is for gfx803 whatever the target, and flushes small numbers to zero."""
    target = tvm.target.Target.current()
    mcpu = str(target.attrs["mcpu"])
    folder = toolchain.rocm_device_libraries(mcpu)
    wide = "on" if int(target.attrs["thread_warp_size"]) == 64 else "off"
    names = (
        "ocml",
        "oclc_daz_opt_off",
        "oclc_finite_only_off",
        "oclc_unsafe_math_off",
        "oclc_correctly_rounded_sqrt_on",
        f"oclc_wavefrontsize64_{wide}",
        f"oclc_isa_version_{mcpu.removeprefix('gfx')}",
        "oclc_abi_version_500",
    )
    # Newer ROCm releases have dropped some of these switches.
    paths = [path for name in names if (path := folder / f"{name}.bc").exists()]
    return [str(path) for path in (*paths, Path(__file__).with_name("code_object_v5.ll"))]


def _link(code: bytes) -> bytearray:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "kernel.o").write_bytes(code)
        options = ["--no-undefined", "-shared", "kernel.o", "-o", "kernel.hsaco"]
        run_linker([*toolchain.elf_linker("amdgcn"), *options], folder)
        return bytearray((folder / "kernel.hsaco").read_bytes())
