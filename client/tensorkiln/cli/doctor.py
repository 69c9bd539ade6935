"""Checks that this machine can build, and for which targets."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

import httpx

from tensorkiln.contract.hardware import Hardware
from tensorkiln.contract.problem import KilnError
from tensorkiln.sdk.embedded import embedded_service
from tensorkiln.targets import can_run, other_gpus, resolve, toolchain
from tensorkiln.targets.probe import probe
from tensorkiln.targets.tools import required_tools

_PINNED = ("apache-tvm", "apache-tvm-ffi")
_WORKER_SECONDS = 300
# One target for each set of tools.
_FAMILIES = {
    "x86-64, OpenCL, Vulkan and WebGPU": "x86-64",
    "AArch64": "aarch64",
    "Metal": "metal",
    "CUDA from sm_75": "sm_80,sm_90",
    "CUDA before sm_75, and Orin": "sm_61,sm_70",
    "Xavier": "xavier",
    "ROCm": "gfx90a",
}
_IMPORT_TVM = """
from tensorkiln.targets.tvm_import import import_tvm
tvm = import_tvm()
print(tvm.target.codegen.llvm_version_major())
"""


class Finding(NamedTuple):
    subject: str
    found: str
    fix: str = ""  # Empty when all is well.
    required: bool = True


def examine(targets: Sequence[str]) -> list[Finding]:
    hardware = probe()
    cpu = hardware.cpu
    findings = [Finding("CPU", f"{cpu.name} ({cpu.mcpu}), {cpu.cores} cores")]
    findings += [_package(name) for name in (*_PINNED, "onnx", "onnxruntime")]
    findings.append(_package("torch")._replace(required=False))
    findings += _runtime(hardware)
    findings += [_buildable(name, name, hardware) for name in ("native", *targets)]
    findings.append(_worker())
    for family, name in _FAMILIES.items():
        findings.append(_buildable(family, name, hardware)._replace(required=False))
    return findings


def _package(name: str) -> Finding:
    wanted = _pins().get(name)
    fix = f"Run `pip install {name}{f'=={wanted}' if wanted else ''}`."
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Finding(name, "not installed" + "; .pt2 models need it" * (name == "torch"), fix)
    return Finding(name, version, fix if wanted and version != wanted else "")


def _pins() -> dict[str, str]:
    try:
        requirements = metadata.requires("tensorkiln") or []
    except metadata.PackageNotFoundError:
        return {}
    parts = (requirement.partition("==") for requirement in requirements)
    return {name: version for name, _, version in parts if name in _PINNED}


def _runtime(hardware: Hardware) -> list[Finding]:
    """In a child, because a broken TVM is as likely to crash as to raise."""
    done = subprocess.run([sys.executable, "-c", _IMPORT_TVM], capture_output=True, text=True)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        return [Finding("TVM", f"does not load: {reason}", "Install it again, in a new venv.")]
    llvm = done.stdout.split()[-1]
    findings = [Finding("TVM", f"loads, with LLVM {llvm}")]
    for kind, fix in other_gpus.DRIVERS.items():
        names = ", ".join(each.label for each in hardware.devices_of(kind))
        seen = Finding(f"{kind} device", names or "none is visible", "" if names else fix)
        findings.append(seen._replace(required=False))
    if not hardware.gpus:
        fix = (
            "CUDA libraries are built, but not run or tuned. If there is a card, see `nvidia-smi`."
        )
        return [*findings, Finding("GPU", "none is visible", fix, required=False)]
    gpu = hardware.gpus[0]
    fix = "Libraries for it need NVIDIA's driver 580 or newer, or a target with sm_70 in its list."
    found = f"{gpu.name} ({gpu.arch}), driver for CUDA {gpu.driver_cuda}"
    return [
        *findings,
        Finding(
            "GPU",
            found,
            "" if can_run(resolve("cuda", [hardware.without_tools()]), hardware) else fix,
        ),
    ]


def _worker() -> Finding:
    """A worker builds a model before it takes jobs, in the strongest confinement that allows it."""
    level = None
    with tempfile.TemporaryDirectory() as folder, suppress(KilnError, httpx.TransportError):
        own = dict.fromkeys(("database_url", "broker_url", "blob_url", "tuning_url"), "")
        with embedded_service(data_dir=folder, **own) as client:
            # A plain request, as the client would wait for a service that has given up.
            until = time.monotonic() + _WORKER_SECONDS
            while not client.http.get("/readyz").is_success and time.monotonic() < until:
                time.sleep(0.1)
            level = next((worker.sandbox for worker in client.workers()), None)
    if level is None:
        return Finding("Test job", "a worker cannot build it", "The worker's message is above.")
    fix = "Only your own models can be built here. docs/security.md has what confinement needs."
    found = f"built and verified, with confinement {level!r}"
    return Finding("Test job", found, fix if level == "none" else "", required=False)


def _buildable(subject: str, name: str, hardware: Hardware) -> Finding:
    try:
        tools = required_tools(resolve(name, [hardware.without_tools()]))
    except KilnError as error:
        return Finding(subject, error.problem.detail, error.problem.fix)
    for tool in tools:
        if tool not in (hardware.tools or ()):
            what, how = toolchain.advice(tool)
            return Finding(subject, f"{what} is not installed", f"Run {how}.")
    return Finding(subject, ", ".join(tools))
