"""Says from the times of a library's kernels what would make it faster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Kernel, Report
from tensorkiln.contract.spec import Spec
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Attention, Conv, Matmul

_GENERIC_SOURCES = ("generic", "single_thread", "serial")


def assess(report: Report, spec: Spec, fused: Sequence[FusedKernel]) -> None:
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


def _roofline(kernel: Kernel, target: Target, half: bool) -> float | None:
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
