"""Gives TVM's AMD code generator the right device libraries, and a linker that needs no ROCm."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tvm

from tensorkiln.targets import toolchain
from tensorkiln_compiler.packaging.linker import run_linker


def install_callbacks() -> None:
    tvm.register_global_func("tvm_callback_rocm_bitcode_path", _device_libraries, override=True)
    tvm.register_global_func("tvm_callback_rocm_link", _link, override=True)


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
