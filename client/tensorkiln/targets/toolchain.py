"""Where this machine's compilers, headers and linkers are. This loads none of them."""

from __future__ import annotations

import os
import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.wheels import wheel_files

_NVRTC_FILES = {11: "libnvrtc.so.11.2", 12: "libnvrtc.so.12", 13: "libnvrtc.so.13"}
_OLD_CUDA = "pip install nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-nvfatbin-cu12"
# What each tool is, and how to get it. A name that ends in a dash is a prefix.
_ADVICE = {
    "ld-": ("A linker for {}", "`pip install ziglang`"),
    "nvrtc-11": ("NVRTC of CUDA 11", f"`{_OLD_CUDA} nvidia-cuda-nvrtc-cu11` (the old-cuda extra)"),
    "nvrtc-12": ("NVRTC of CUDA 12", f"`{_OLD_CUDA}` (the old-cuda extra)"),
    "nvrtc-13": (
        "NVRTC of CUDA 13",
        "`pip install 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*'`",
    ),
    "nvfatbin-12": ("nvFatbin of CUDA 12", "`pip install nvidia-nvfatbin-cu12`"),
    "nvfatbin-13": ("nvFatbin of CUDA 13", "`pip install 'nvidia-nvfatbin==13.0.*'`"),
    "rocm-": (
        "A ROCm device library that knows {}",
        "`apt install rocm-device-libs`, or for a newer GPU install ROCm's own and set ROCM_PATH",
    ),
}


def advice(tool: str) -> tuple[str, str]:
    """What a tool is, and what to run to install it."""
    family, dash, variant = tool.partition("-")
    what, how = _ADVICE.get(tool) or _ADVICE[family + dash]
    return what.format(variant), how


def missing(tool: str) -> KilnError:
    what, how = advice(tool)
    return KilnError("toolchain_missing", f"{what} is not installed.", f"On a worker, run {how}.")


def installed_tools() -> dict[str, str]:
    """Each tool that is here, by the name that `targets.required_tools` uses, and its path."""
    finders: dict[str, Callable[[], object]] = {
        "ld-x86_64": lambda: elf_linker("x86_64")[0],
        "ld-aarch64": lambda: elf_linker("aarch64")[0],
        "ld-macos": zig,
        **{f"nvrtc-{major}": partial(nvrtc_library, major) for major in _NVRTC_FILES},
        **{f"nvfatbin-{major}": partial(nvfatbin_library, major) for major in (12, 13)},
    }
    tools = {}
    for name, find in finders.items():
        with suppress(KilnError):
            tools[name] = str(find())
    return tools | {f"rocm-{mcpu}": str(folder) for mcpu, folder in _rocm_folders().items()}


def zig() -> Path:
    return _first(wheel_files("ziglang/zig"), "ld-macos")


def elf_linker(arch: str) -> list[str]:
    """Zig's lld first: it is the same on every worker, and so are then the library's bytes."""
    with suppress(KilnError):
        return [str(zig()), "ld.lld"]
    native = ["ld"] if arch == platform.machine() else []
    for name in ("ld.lld", f"{arch}-linux-gnu-ld", *native):
        if found := shutil.which(name):
            return [found]
    raise missing(f"ld-{arch}")


def nvrtc_library(major: int) -> Path:
    return _first(_cuda_libraries(_NVRTC_FILES[major]), f"nvrtc-{major}")


def nvfatbin_library(major: int) -> Path:
    return _first(_cuda_libraries(f"libnvfatbin.so.{major}"), f"nvfatbin-{major}")


def cuda_headers(major: int) -> list[Path]:
    """Include folders, the wheels' before a toolkit's. Only CUDA 13's wheels have crt/mma.h."""
    folders = wheel_files("nvidia/cuda_runtime/include") if major < 13 else []
    folders += wheel_files("nvidia/cu13/include") + [root / "include" for root in _cuda_toolkits()]
    candidates = (path for folder in dict.fromkeys(folders) for path in (folder, folder / "cccl"))
    return [path for path in candidates if path.is_dir()]


def rocm_device_libraries(mcpu: str) -> Path:
    folder = _rocm_folders().get(mcpu)
    if folder is None:
        raise missing(f"rocm-{mcpu}")
    return folder


def _rocm_folders() -> dict[str, Path]:
    roots = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"))]
    roots += [*Path("/usr/lib").glob("*-linux-gnu"), *Path("/usr/lib").glob("llvm-*/lib/clang/*")]
    prefix = "oclc_isa_version_"
    return {
        f"gfx{path.stem.removeprefix(prefix)}": path.parent
        for root in reversed(roots)
        for path in sorted(root.glob(f"amdgcn/bitcode/{prefix}*.bc"))
    }


def _first(paths: list[Path], tool: str) -> Path:
    for path in paths:
        if path.exists():
            return path
    raise missing(tool)


def _cuda_libraries(name: str) -> list[Path]:
    return wheel_files(f"nvidia/*/lib/{name}") + [
        root / "lib64" / name for root in _cuda_toolkits()
    ]


def _cuda_toolkits() -> list[Path]:
    roots = [Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    return [*roots, Path("/usr/local/cuda")]
