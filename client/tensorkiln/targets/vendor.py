"""NVIDIA's libraries, which a build with `libraries: true` may call."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import NamedTuple

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.wheels import wheel_files


class VendorLibrary(NamedTuple):
    name: str
    package: str


# By file name.
LIBRARIES = {
    "libcublasLt.so.13": VendorLibrary("cuBLASLt 13", "nvidia-cublas"),
    "libcudnn.so.9": VendorLibrary("cuDNN 9 for CUDA 13", "nvidia-cudnn-cu13"),
}


def load(file: str) -> None:
    """Brings one into this process, where a compiled model then finds it."""
    for path in [file, *map(str, wheel_files(f"nvidia/*/lib/{file}"))]:
        with suppress(OSError):
            ctypes.CDLL(path)
            return
    name, package = LIBRARIES[file]
    raise KilnError(
        "vendor_library_missing",
        f"The library calls {name} ({file}), which is not installed.",
        f'Run `pip install {package}`, or compile the model with "libraries": false.',
    )
