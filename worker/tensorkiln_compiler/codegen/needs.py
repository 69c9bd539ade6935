"""What a library needs where it runs, in words."""

from __future__ import annotations

from tensorkiln.hardware import Target
from tensorkiln.manifest import CudaCode
from tensorkiln.targets import cpus
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler import versions

_OLDEST_DRIVERS = {"11.0": "450.80.02", "12.0": "525.60.13", "13.0": "580.65.06"}


def describe(target: Target, cuda: CudaCode | None) -> list[str]:
    host = host_of(target)
    version = ".".join(versions.toolchain()["apache-tvm"].split(".")[:2])
    features = ", ".join(sorted(cpus.required_features(host)))
    needs = [
        f"The runtime of Apache TVM {version}",
        f"An {cpus.architecture(host)} CPU" + (f" with {features}" if features else ""),
    ]
    if cuda:
        needs.append(f"An NVIDIA GPU of architecture {' or '.join(cuda.architectures)}")
        needs.append(
            f"An NVIDIA driver for CUDA {cuda.driver_cuda} or newer "
            f"(on a PC, {_OLDEST_DRIVERS[cuda.driver_cuda]})"
        )
    return needs
