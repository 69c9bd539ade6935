"""The versions that builds and tuning records are keyed by. Importing this loads no TVM."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

import tensorkiln

# Raise this when stored settings would no longer rebuild the kernel that was timed.
SCHEDULE_REVISION = 1
_PACKAGES: tuple[str, ...] = (
    "apache-tvm",
    "apache-tvm-ffi",
    "nvidia-cuda-nvrtc",
    "onnx",
    "onnxruntime",
    "torch",
)
_PACKAGES += ("nvidia-cuda-nvrtc-cu11", "nvidia-cuda-nvrtc-cu12", "nvidia-nvfatbin", "ziglang")


@cache
def toolchain() -> dict[str, str]:
    """Everything that a library's bytes depend on, the compiler's own source included."""
    versions = {"tensorkiln": tensorkiln.__version__, "compiler": _source_digest()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def tuning_toolchain() -> str:
    """The `toolchain` of the tuning records that this compiler reads and writes."""
    return f"tvm-{toolchain()['apache-tvm']}/schedules-{SCHEDULE_REVISION}"


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
