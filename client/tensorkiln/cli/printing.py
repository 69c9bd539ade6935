"""What the commands print as their results."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from tensorkiln.contract.plain_text import one_line
from tensorkiln.hosting.terminal import spell_problem

if TYPE_CHECKING:
    from tensorkiln.contract.problem import Diagnostic
    from tensorkiln.contract.report import Report


def say(*lines: str) -> None:
    print("\n".join(map(one_line, lines)))


def print_json(document: object) -> None:
    """In ASCII, as a terminal also obeys some characters that JSON does not have to escape."""
    print(json.dumps(document, indent=2))


def spell(note: Diagnostic) -> str:
    return one_line(" ".join(f"{note.severity} [{note.code}]: {note.message} {note.fix}".split()))


def summary(report: Report) -> str:
    """A few lines on what was built, or on why not."""
    lines, error = [f"{report.model.name} for {report.target.name}"], report.error
    for note in report.diagnostics:
        if note.severity != "info" and not (error and note.message in error.detail):
            lines.append(spell(note))
    if error:
        return "\n".join([*map(one_line, lines), spell_problem(error)])
    check, tuning, count = report.verification, report.tuning, len(report.kernels)
    seconds = sum(stage.seconds for stage in report.stages)
    lines.append(f"Built {count} kernel{'s' * (count != 1)} in {seconds:.1f} s")
    if tuning.trials or tuning.reused:
        lines.append(f"Tuning: {tuning.trials} trials, {tuning.reused} kernels from records")
    lines.append(f"Verification: {check.status}")
    lines[-1] += f" ({check.reference})" if check.reference else ""
    lines[-1] += f". {' '.join(check.reason.split())}" if check.reason else ""
    lines += _beside_float(report)
    if latency := report.latency:
        lines.append(f"Latency: {latency.spell()} on {latency.device}")
        if latency.reference_ms:
            original = "the float model" if report.quantization else check.reference
            lines[-1] += f" ({original} on the CPU: {latency.reference_ms:.4g} ms)"
        if latency.inputs:
            lines.append(f"Timed {latency.circumstances()}")
    for number, each in enumerate(report.latencies[1:], 2):
        lines.append(f"Set {number}: {each.spell()} {each.circumstances()}")
    return "\n".join(map(one_line, lines))


def _beside_float(report: Report) -> list[str]:
    if (found := report.quantization) is None:
        return []
    lines = [f"Layers: {found.spell_layers()}"] if found.layers else []
    if worst := found.worst_output:
        lines.append(
            f"Accuracy on {found.held_out_samples} held-out samples: cosine {worst.cosine:.5f}, "
            f"top1 {worst.top1:.3f}, relative_l2 {worst.relative_l2:.3g} (output {worst.name!r})"
        )
    if (other := found.baseline) and report.artifact:
        gains = [f"{report.artifact.size / other.size:.2f} of the size"]
        if other.ms and other.library_ms:
            gains.append(f"{other.library_ms / other.ms:.2f} of the time")
        lines.append(f"Beside a build {other.spell()}: {', '.join(gains)}")
    return lines
