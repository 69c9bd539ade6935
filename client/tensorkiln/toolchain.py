"""Where this machine's compilers, headers and linkers are. This loads none of them."""

from __future__ import annotations

import os
import platform
import shutil
from pathlib import Path

from tensorkiln.problem import KilnError
from tensorkiln.tvm_import import wheel_files

_NVRTC_FILES = {11: "libnvrtc.so.11.2", 12: "libnvrtc.so.12", 13: "libnvrtc.so.13"}
_CUDA_WHEELS = {
    11: "nvidia-cuda-nvrtc-cu11 nvidia-cuda-runtime-cu11",
    12: "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12",
    13: "'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'",
}


def missing(what: str, fix: str) -> KilnError:
    return KilnError("toolchain_missing", f"{what} is not installed.", fix)


def elf_linker(arch: str) -> list[str]:
    """Zig's lld first: it is the same on every worker, and so are then the library's bytes."""
    for zig in wheel_files("ziglang/zig"):
        return [str(zig), "ld.lld"]
    native = ["ld"] if arch == platform.machine() else []
    for name in ("ld.lld", f"{arch}-linux-gnu-ld", *native):
        if found := shutil.which(name):
            return [found]
    raise missing(f"A linker for {arch}", "On the worker, run `pip install ziglang`.")


def nvrtc_library(major: int) -> Path:
    name = _NVRTC_FILES[major]
    found = wheel_files(f"nvidia/*/lib/{name}")
    found += [root / "lib64" / name for root in _cuda_toolkits()]
    for path in found:
        if path.exists():
            return path
    raise missing(
        f"NVRTC of CUDA {major}, which this target needs,",
        f"On the worker, run `pip install {_CUDA_WHEELS[major]}`.",
    )


def cuda_headers(major: int) -> list[Path]:
    """Include folders, the wheels' before a toolkit's."""
    if major >= 13:
        folders = wheel_files(f"nvidia/cu{major}/include")
    else:
        folders = wheel_files("nvidia/cuda_runtime/include") + wheel_files("nvidia/cuda_*/include")
    folders += [root / "include" for root in _cuda_toolkits()]
    return [
        path
        for folder in dict.fromkeys(folders)
        for path in (folder, folder / "cccl")
        if path.is_dir()
    ]


def _cuda_toolkits() -> list[Path]:
    roots = [Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    return [*roots, Path("/usr/local/cuda")]
