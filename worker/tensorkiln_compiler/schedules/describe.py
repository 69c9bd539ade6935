"""The report's account of each kernel's schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.report import Kernel, Report
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.schedules.choice import Choice, Option
from tensorkiln_compiler.schedules.gpu import SingleThread

# Below this many steps a single GPU thread takes no longer than a launch.
_FEW_STEPS = 1024


def describe_kernels(
    choices: Sequence[Choice], stored: Mapping[str, Option], report: Report
) -> None:
    """Replaces the report's kernels. `stored` has, by key, what tuning records said to use."""
    report.kernels = [
        Kernel(
            name=choice.kernel.name,
            source=choice.option.source,
            key=choice.kernel.key,
            # A trace is pages long, and is in the tuning record.
            settings={k: v for k, v in choice.option.settings.items() if k != "trace"},
            nodes=list(choice.kernel.nodes),
            calls=choice.kernel.calls,
            flops=choice.kernel.flops,
            bytes=choice.kernel.bytes,
            reused=stored.get(choice.kernel.key) == choice.option,
        )
        for choice in choices
    ]
    report.tuning.reused = sum(kernel.reused for kernel in report.kernels)
    for choice in choices:
        for diagnostic in _warnings(choice, stored.get(choice.kernel.key)):
            if diagnostic not in report.diagnostics:
                report.diagnostics.append(diagnostic)


def unusable_record(kernel: FusedKernel, key: str, reason: str) -> Diagnostic:
    return Diagnostic(
        code="tuning_record_unusable",
        severity="warning",
        stage="schedule",
        message=f"The stored record for {kernel.name} was not used, as {reason}.",
        fix=f"Run `tensorkiln tuning prune --kernel {key}`, and tune again.",
        nodes=list(kernel.nodes),
    )


def _warnings(choice: Choice, stored: Option | None) -> list[Diagnostic]:
    kernel = choice.kernel
    unusable = [
        unusable_record(kernel, kernel.key, f"it does not build: {reason}")
        for option, reason in choice.rejected
        if option == stored
    ]
    found = [
        (
            "schedule_replaced",
            f"The {option.source} schedule of {kernel.name} does not compile ({reason}), so "
            f"{choice.option.source} is used.",
            "The result is not affected. If the kernel is slow, report this message.",
        )
        for option, reason in choice.demoted
    ]
    if choice.option.source == SingleThread.source and kernel.flops > _FEW_STEPS:
        message = f"Kernel {kernel.name} has no independent loop, so one GPU thread runs it."
        found.append(("serial_kernel", message, "If it is slow, use other operators for it."))
    return unusable + [
        Diagnostic(
            code=code,
            severity="warning",
            stage="schedule",
            message=message,
            fix=fix,
            nodes=list(kernel.nodes),
        )
        for code, message, fix in found
    ]
