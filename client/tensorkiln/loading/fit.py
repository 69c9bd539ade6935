"""Whether this machine can run a library. Unchecked, a mismatch is an illegal instruction."""

from __future__ import annotations

import platform

from tensorkiln.contract.hardware import Cpu, Gpu, Target
from tensorkiln.contract.manifest import CudaCode, Manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, nvidia, other_gpus, vendor
from tensorkiln.targets.devices import check_device_runtime, is_probed
from tensorkiln.targets.levels import oldest_level
from tensorkiln.targets.probe.cpu import probe_cpu
from tensorkiln.targets.probe.driver import query_gpus
from tensorkiln.targets.probe.gpu import probe_devices
from tensorkiln.targets.tools import host_of
from tensorkiln.targets.tvm_import import import_tvm

_REBUILD = "Compile it again for this machine: `tensorkiln targets --detect` prints its target."


def check_hardware(manifest: Manifest, gpu_index: int) -> None:
    check_cpu(manifest, probe_cpu())
    for file in manifest.libraries:
        vendor.load(file)
    if manifest.cuda:
        check_gpu(manifest.cuda, [Gpu(**gpu) for gpu in query_gpus()], gpu_index)
    elif not manifest.target.is_cpu and is_probed(manifest.target):
        _check_device(manifest.target, gpu_index)


def _check_device(target: Target, index: int) -> None:
    found = [each for each in probe_devices() if each.kind == target.kind]
    if not 0 <= index < len(found):
        detail = f"The library runs on {target.kind} device {index}, but {len(found)} are visible."
        raise KilnError("gpu_mismatch", detail, other_gpus.DRIVERS[target.kind])
    if (arch := found[index].arch) != target.resolved.get("mcpu", ""):
        detail = f"The library holds code for {target.resolved['mcpu']}, but this GPU is {arch}."
        raise KilnError("gpu_mismatch", detail, f"Compile it again with the target {arch}.")


def wrong_hardware(manifest: Manifest, gpu_index: int, message: str) -> KilnError:
    """For a library that has refused this machine with `message`, which may lack advice."""
    if manifest.target.is_cpu:
        return KilnError("cpu_mismatch", message, _REBUILD)
    try:
        check_hardware(manifest, gpu_index)
    except KilnError as error:
        return error
    return KilnError("gpu_mismatch", message, "See what it needs with `tensorkiln inspect`.")


def check_cpu(manifest: Manifest, cpu: Cpu) -> None:
    host = host_of(oldest_level(manifest.target))
    system = "Darwin" if cpus.is_macos(host) else "Linux"
    built_for, here = f"{cpus.architecture(host)} {system}", f"{cpu.arch} {platform.system()}"
    if built_for != here:
        raise KilnError(
            "cpu_mismatch", f"The library is for {built_for}, but this is {here}.", _REBUILD
        )
    # Only Linux lists the CPU's features where they are read from.
    if system == "Linux" and (missing := cpus.missing_features(host, cpu)):
        raise KilnError(
            "cpu_mismatch",
            f"The library is for {host['mcpu']} and uses {', '.join(missing)}, which this CPU "
            f"({cpu.name}) lacks.",
            _REBUILD,
        )


def check_gpu(code: CudaCode, gpus: list[Gpu], index: int) -> None:
    built_for = ", ".join(code.architectures)
    if not 0 <= index < len(gpus):
        seen = f"only {len(gpus)} are visible" if gpus else "none is visible"
        raise KilnError(
            "gpu_mismatch",
            f"The library runs on NVIDIA GPU number {index} ({built_for}), but {seen}.",
            "Check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES. A container needs "
            "`--gpus all`. Or compile for the CPU.",
        )
    gpu = gpus[index]
    card = nvidia.arch_number(gpu.arch)
    if any(nvidia.runs_machine_code(gpu.arch, each) for each in code.architectures):
        oldest_driver = code.driver_cuda
    elif code.ptx and card > nvidia.arch_number(code.ptx):
        oldest_driver = code.compiler_cuda
    else:
        raise KilnError(
            "gpu_mismatch",
            f"The library holds code for {built_for}, but this GPU ({gpu.name}) is {gpu.arch}.",
            f"Compile it again with the target {gpu.arch}, or {built_for.replace(' ', '')},"
            f"{gpu.arch} for one library that serves all.",
        )
    known = nvidia.ARCHITECTURES.get(gpu.arch)
    if known and code.shared_bytes > 1024 * known.shared_kib:
        raise KilnError(
            "gpu_mismatch",
            f"The library, built for {built_for}, uses {code.shared_bytes} bytes of shared memory "
            f"in a block, but this GPU ({gpu.name}) has {known.shared_kib} KB.",
            f"Compile it again with the target {gpu.arch}.",
        )
    if _numbers(gpu.driver_cuda) < _numbers(oldest_driver):
        raise KilnError(
            "gpu_mismatch",
            f"On this GPU the library needs a driver for CUDA {oldest_driver}, but this one is for "
            f"CUDA {gpu.driver_cuda}.",
            "Update NVIDIA's driver.",
        )


def check_runtime(manifest: Manifest) -> None:
    built_with = manifest.toolchain["apache-tvm"]
    try:
        tvm = import_tvm()
    except ImportError as error:
        raise KilnError(
            "runtime_mismatch",
            f"This library runs through TVM, which cannot be imported: {error}.",
            f"Run `pip install apache-tvm=={built_with}`. A new build for Linux needs none.",
        ) from error
    if _numbers(built_with) != _numbers(tvm.__version__):
        raise KilnError(
            "runtime_mismatch",
            f"The library was built with TVM {built_with}, but TVM {tvm.__version__} is installed.",
            f"Run `pip install apache-tvm=={built_with}`, or compile the model again.",
        )
    check_device_runtime(manifest.target, tvm)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
