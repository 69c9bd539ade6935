"""Conditions that a build must meet. What was not measured does not pass."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.cli import verdict
from tensorkiln.contract.job import StoredFile
from tensorkiln.contract.manifest import WEIGHTS_FILE
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln.contract.report import Report
from tensorkiln.contract.spec import Spec
from tensorkiln.contract.speed import compare_speed

_USUAL_SLOWDOWN = 1.1
_UNTIMED = "A library is timed only after it is verified on a worker with the target's hardware."


@dataclass(frozen=True)
class Gates:
    max_latency_ms: float | None = None
    min_speedup: float | None = None
    max_size_mb: float | None = None
    require_verified: bool = False
    fail_on_warning: bool = False
    baseline: Report | None = None
    max_slowdown: float | None = None

    def missed(self, report: Report, spec: Spec, files: list[StoredFile]) -> list[Diagnostic]:
        latency, faults = report.latency, []
        tune = "Tune with --tune SECONDS, or lower --precision."
        if latency and latency.unreliable:
            tune = "Other work disturbed the measurement. Measure again with --cache refresh."
        if self.max_latency_ms is not None:
            if latency is None:
                faults.append(("--max-latency-ms needs a latency, and there is none.", _UNTIMED))
            elif latency.median_ms > self.max_latency_ms:
                limit = f"--max-latency-ms {self.max_latency_ms:g}"
                faults.append((f"The latency is {latency.spell()}, over {limit}.", tune))
        if self.min_speedup is not None:
            if latency is None or not latency.reference_ms:
                faults.append(("--min-speedup needs both runtimes timed.", _UNTIMED))
            elif latency.reference_ms < self.min_speedup * latency.median_ms:
                gain = f"{latency.reference_ms / latency.median_ms:.3g} times the original's speed"
                faults.append((f"It has {gain}, under --min-speedup {self.min_speedup:g}.", tune))
        if self.baseline is not None:
            most, speed = self.max_slowdown or _USUAL_SLOWDOWN, compare_speed(self.baseline, report)
            if speed.ratio is None:
                fix = (
                    "Give a baseline of the same sizes and device. --cache refresh measures again."
                )
                faults.append((f"It cannot be held to --baseline. {speed.reason}", fix))
            elif speed.ratio > most and (speed.outcome == "slower" or most < 1):
                faults.append((f"{speed.reason} That is over --max-slowdown {most:g}.", tune))
        size = sum(file.size for file in files if file.name in (LIBRARY, WEIGHTS_FILE)) / 1e6
        if self.max_size_mb is not None and size > self.max_size_mb:
            what = "with its weights " * (spec.weights == "separate")
            limit = f"--max-size-mb {self.max_size_mb:g}"
            message = f"The library {what}has {size:.4g} MB, over {limit}."
            faults.append((message, "Lower --precision, or use a smaller model."))
        if self.require_verified and report.verification.status != "passed":
            message = f"Its verification is {report.verification.status}, not passed."
            warning = verdict.unverified(report, spec)
            fix = warning.fix if warning else "Start a worker on the target's hardware."
            faults.append((message, fix))
        notes = verdict.diagnostics(report, spec)
        warnings = sorted({note.code for note in notes if note.severity == "warning"})
        if self.fail_on_warning and warnings:
            faults.append((f"There are warnings: {', '.join(warnings)}.", "Follow their fixes."))
        return [
            Diagnostic(code="gate_failed", severity="error", stage="gate", message=text, fix=fix)
            for text, fix in faults
        ]
