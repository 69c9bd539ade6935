"""Says from the times of a library's kernels what would make it faster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Kernel, Report
from tensorkiln.contract.spec import Spec
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.ir.dtypes import HALVES
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.operators import Attention, Conv, Matmul
from tensorkiln_compiler.schedules.choice import Option
from tensorkiln_compiler.tuning.plan import is_tunable
from tensorkiln_compiler.tuning.search import Search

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
    symbolic = {kernel.name for kernel in fused if kernel.symbols}
    tunable = {
        kernel.name
        for entry, kernel in zip(report.kernels, fused, strict=True)
        if _has_other_options(entry, kernel, report.target)
    }
    report.diagnostics += _advice(report, spec, fp32_share, tunable, symbolic)


def _has_other_options(entry: Kernel, kernel: FusedKernel, target: Target) -> bool:
    if not entry.share or not is_tunable(kernel):
        return False
    search = Search.start(kernel, target, Option(entry.source, entry.settings), None)
    return bool(search.listed) or (search.evolves and not search.default.is_specialized)


def _roofline(kernel: Kernel, target: Target, half: bool) -> float | None:
    """The time that the device's peak rates allow, over the time taken."""
    rate = target.limits.get("fp16_flops" if half else "fp32_flops")
    bandwidth = target.limits.get("memory_bytes_per_second")
    if not (kernel.time_us and rate and bandwidth):
        return None
    floor = max((kernel.flops or 0) / rate, (kernel.bytes or 0) / bandwidth)
    # Data that stays in the cache can beat the memory's rate.
    return round(min(1.0, floor * 1e6 / kernel.time_us), 3)


def _advice(
    report: Report, spec: Spec, fp32_share: float, tunable: Set[str], symbolic: Set[str]
) -> Iterator[Diagnostic]:
    """`fp32_share` is the part of the kernels' time in fp32 products and convolutions."""

    def hint(code: str, message: str, fix: str, nodes: Sequence[str] = ()) -> Diagnostic:
        return Diagnostic(
            code=code, severity="info", stage="profile", message=message, fix=fix, nodes=[*nodes]
        )

    if report.latency is None or report.latency.median_ms < 0.1:
        return
    ours, theirs = report.latency.spread_ms, report.latency.reference_spread_ms
    if ours and theirs and ours[0] > theirs[1] and not report.latency.unreliable:
        costliest = max(report.kernels, key=lambda kernel: kernel.share or 0, default=None)
        yield hint(
            "slower_than_original",
            f"The library takes {report.latency.spell()}, and the original on the CPU only "
            f"{theirs[0]:.4g} to {theirs[1]:.4g} ms."
            + (
                f" Kernel {costliest.name} has {costliest.share or 0:.0%} of that."
                if costliest
                else ""
            ),
            "Keep the original runtime at these sizes, or change the nodes that take the time.",
            costliest.nodes if costliest else (),
        )
    has_tensor_cores = "fp16_flops" in report.target.limits
    if has_tensor_cores and spec.precision == "model" and fp32_share > 0.5:
        yield hint(
            "faster_in_half_precision",
            f"{fp32_share:.0%} of the time is in fp32 products, which use no tensor cores.",
            'Set "precision" to "fp16", or to "tf32" to keep fp32\'s range.',
        )
    untuned = sum(k.share or 0 for k in report.kernels if k.name in tunable and not k.reused)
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
                "Give it a tuning budget, or use other operators for its nodes."
                if kernel.name in tunable and spec.tuning.mode != "tune"
                else "Give it static shapes, or use other operators for its nodes."
                if kernel.name in symbolic
                else "Use other operators for its nodes.",
                kernel.nodes,
            )
