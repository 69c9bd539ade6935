"""What a library needs where it runs, in words."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.contract.manifest import CudaCode
from tensorkiln.targets import cpus
from tensorkiln.targets.levels import oldest_level
from tensorkiln.targets.tools import host_of
from tensorkiln.targets.vendor import LIBRARIES
from tensorkiln_compiler import versions
from tensorkiln_compiler.backends.base import Backend
from tensorkiln_compiler.backends.host_source import GLIBC_FLOOR
from tensorkiln_compiler.packaging.entry import features


def describe(backend: Backend, cuda: CudaCode | None, libraries: Sequence[str] = ()) -> list[str]:
    host = host_of(oldest_level(backend.target))
    version = ".".join(versions.packages()["apache-tvm"].split(".")[:2])
    used = ", ".join(features.required(host))
    return [
        *[f"The runtime of Apache TVM {version}{backend.runtime_need()}"]
        * (not backend.has_c_entry),
        "macOS 11 or newer" if cpus.is_macos(host) else f"Linux with glibc {GLIBC_FLOOR} or newer",
        f"An {cpus.architecture(host)} CPU" + (f" with {used}" if used else ""),
        *backend.device_needs(cuda),
        *[f"{LIBRARIES[file].name} ({file})" for file in libraries],
    ]
