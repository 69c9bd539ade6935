"""Times the exported library, whole and kernel by kernel, and says what would make it faster."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import KernelReport, Latency, Report
from tensorkiln.contract.spec import Spec
from tensorkiln_compiler.backends.lift_workspaces import SUFFIX
from tensorkiln_compiler.execution.timing import time_calls, time_kernel
from tensorkiln_compiler.frontends.model import Reference
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import Kernel
from tensorkiln_compiler.operators import Attention, Conv, Matmul

_MODEL_SECONDS, _KERNEL_SECONDS = 0.3, 0.003
# The original runtime is timed on the CPU, where more work than this takes seconds.
_REFERENCE_FLOPS = 1e11
_GENERIC_SOURCES = ("generic", "single_thread", "serial")


def profile_library(
    path: Path,
    device: tvm.runtime.Device,
    inputs: Iterable[np.ndarray],
    kernels: list[KernelReport],
) -> list[float]:
    """Fills in each kernel's time, and returns the seconds of some whole calls."""
    library = tvm.runtime.load_module(str(path))
    tensors = [tvm.runtime.tensor(array, device) for array in inputs]
    waiting = {kernel.name: kernel for kernel in kernels}

    # Each kernel is timed when first called, on the tensors that it really gets.
    def observe(function: Any, name: str, before: bool, _: Any, *arguments: Any) -> int:
        kernel = None if before else waiting.pop(name.removesuffix(SUFFIX), None)
        if kernel is not None:
            seconds = time_kernel(lambda: function(*arguments), device, _KERNEL_SECONDS)
            kernel.time_us = round(seconds * 1e6, 3)
        return int(relax.VMInstrumentReturnKind.NO_OP)

    main = relax.VirtualMachine(library, device)["main"]
    main(*tensors)
    device.sync()
    times = time_calls(lambda: main(*tensors), device, _MODEL_SECONDS)
    # A second machine, as the first now replays its CUDA graph without calling the kernels.
    observed = relax.VirtualMachine(library, device)
    observed.set_instrument(observe)
    observed["main"](*tensors)
    device.sync()
    total = sum((kernel.time_us or 0) * kernel.calls for kernel in kernels)
    for kernel in kernels:
        if kernel.time_us:
            kernel.share = round(kernel.time_us * kernel.calls / total, 4)
    return times


def latency(times: Sequence[float], device: str, dims: dict[str, int]) -> Latency:
    median, least = (round(f(times) * 1e3, 4) for f in (statistics.median, min))
    return Latency(median_ms=median, min_ms=least, runs=len(times), device=device, dims=dims)


def time_reference(
    reference: Reference, inputs: Sequence[np.ndarray], kernels: Sequence[KernelReport]
) -> float | None:
    """Milliseconds in the model's original runtime."""
    if sum((kernel.flops or 0) * kernel.calls for kernel in kernels) > _REFERENCE_FLOPS:
        return None
    reference = reference.for_timing()
    reference.run(inputs)
    times = time_calls(lambda: reference.run(inputs), tvm.cpu(), 0.3, 200)
    # Its best time: its threads suffer most from a busy worker, which would flatter the library.
    return round(min(times) * 1e3, 4)


def assess(report: Report, spec: Spec, fused: Sequence[Kernel]) -> None:
    """Adds each kernel's distance from the roofline, and what would make the model faster."""
    fp32_share = 0.0
    for entry, kernel in zip(report.kernels, fused, strict=True):
        anchor = find_anchor(kernel)
        half = False
        if anchor and isinstance(anchor.operator, Matmul | Conv | Attention):
            half = str(kernel.buffers[0].dtype) in HALVES
            fp32_share += 0 if half else entry.share or 0
        entry.roofline = _roofline(entry, report.target, half)
    report.diagnostics += _advice(report, spec, fp32_share)


def _roofline(kernel: KernelReport, target: Target, half: bool) -> float | None:
    """The time that the device's peak rates allow, over the time taken."""
    rate = target.limits.get("fp16_flops" if half else "fp32_flops")
    bandwidth = target.limits.get("memory_bytes_per_second")
    if not (kernel.time_us and rate and bandwidth):
        return None
    floor = max((kernel.flops or 0) / rate, (kernel.bytes or 0) / bandwidth)
    # Data that stays in the cache can beat the memory's rate.
    return round(min(1.0, floor * 1e6 / kernel.time_us), 3)


def _advice(report: Report, spec: Spec, fp32_share: float) -> Iterator[Diagnostic]:
    """`fp32_share` is the part of the kernels' time in fp32 products and convolutions."""

    def hint(code: str, message: str, fix: str, nodes: Sequence[str] = ()) -> Diagnostic:
        return Diagnostic(
            code=code, severity="info", stage="profile", message=message, fix=fix, nodes=[*nodes]
        )

    if report.latency is None or report.latency.median_ms < 0.1:
        return
    has_tensor_cores = "fp16_flops" in report.target.limits
    if has_tensor_cores and spec.precision == "model" and fp32_share > 0.5:
        yield hint(
            "faster_in_half_precision",
            f"{fp32_share:.0%} of the time is in fp32 products, which use no tensor cores.",
            'Set "precision" to "fp16", or to "tf32" to keep fp32\'s range.',
        )
    untuned = sum(kernel.share or 0 for kernel in report.kernels if not kernel.reused)
    if spec.tuning.mode != "tune" and untuned > 0.5:
        yield hint(
            "faster_when_tuned",
            f"{untuned:.0%} of the time is in kernels that a rule chose without timing them.",
            'Build with "tuning": {"seconds": 180}. Later builds reuse the results.',
        )
    for kernel in report.kernels:
        if kernel.source in _GENERIC_SOURCES and (kernel.share or 0) > 0.2:
            yield hint(
                "slow_generic_kernel",
                f"Kernel {kernel.name} has only a generic schedule and takes {kernel.share:.0%} "
                "of the time.",
                "Give it static shapes and a tuning budget, or use other operators for its nodes.",
                kernel.nodes,
            )
