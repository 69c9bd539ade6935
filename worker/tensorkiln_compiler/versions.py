"""The versions that builds and tuning records are keyed by. Importing this loads no TVM."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import tensorkiln
from tensorkiln.targets import vendor
from tensorkiln.targets.toolchain import cuda_headers, installed_tools
from tensorkiln.targets.wheels import wheel_files

# Raise this when stored settings would no longer rebuild the kernel that was timed.
SCHEDULE_REVISION = 1
_PACKAGES = (
    *("apache-tvm", "apache-tvm-ffi", "ziglang"),
    # These read the model, fold its weights, and write the manifest and the weights file.
    *("onnx", "onnxruntime", "torch", "sympy", "numpy", "scipy", "ml-dtypes"),
    *("pydantic", "safetensors"),
    *("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu11", "nvidia-cuda-nvrtc-cu12"),
    *("nvidia-nvfatbin", "nvidia-nvfatbin-cu12"),
    *("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12"),
    *(library.package for library in vendor.LIBRARIES.values()),
)


@cache
def toolchain() -> dict[str, str]:
    """Everything that a library's bytes may depend on, which keys the build cache."""
    # The folders of the oldest CUDA's headers include those of every later one.
    unversioned = {"cuda-headers": cuda_headers(11), "system-tools": _system_tools()}
    return packages() | {name: _digest(paths) for name, paths in unversioned.items() if paths}


@cache
def packages() -> dict[str, str]:
    """What a library says that it was built with, the compiler's own source included.

    A machine's other tools are left out, or one that a build never used would change its bytes.
    """
    # All of the client package: the compiler takes its targets, recipes and manifest from there.
    sources = [Path(__file__).parent, Path(tensorkiln.__file__).parent]
    versions = {"tensorkiln": tensorkiln.__version__, "compiler": _digest(sources)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


@cache
def tuning_toolchain() -> str:
    """The `toolchain` of the tuning records that this compiler reads and writes."""
    return f"tvm-{metadata.version('apache-tvm')}/schedules-{SCHEDULE_REVISION}"


def _system_tools() -> list[Path]:
    """The linkers, compilers and device libraries that no package's version stands for."""
    wheels = [folder for name in ("nvidia", "tvm", "ziglang") for folder in wheel_files(name)]
    tools = dict.fromkeys(map(Path, installed_tools().values()))
    found = [path for path in tools if not any(map(path.is_relative_to, wheels))]
    built = os.environ.get("TVM_LIBRARY_PATH")
    return found + (sorted(Path(built).glob("libtvm*.so")) if built else [])


def _digest(roots: Iterable[Path]) -> str:
    """Of the files' contents and their names below each root, wherever the roots are."""
    digest, seen = hashlib.sha256(), set()
    for root in roots:
        for path in _files(os.fspath(root)):
            if path not in seen:
                seen.add(path)
                # What cannot be read cannot be compiled in either.
                with suppress(OSError), open(path, "rb") as file:
                    content = file.read()
                    name = os.fsencode(path.removeprefix(os.fspath(root)))
                    digest.update(b"%b\0%d\0" % (name, len(content)))
                    digest.update(content)
    return digest.hexdigest()[:16]


def _files(root: str) -> Iterator[str]:
    if os.path.isfile(root):
        yield root
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (os.path.join(folder, name) for name in sorted(names))
