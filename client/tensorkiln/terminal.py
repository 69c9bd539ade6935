"""What the commands print for people: bars on a terminal, plain lines anywhere else."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from tensorkiln.report import Report


def harmless(text: str) -> str:
    """Names from a model must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


class Meter(Protocol):
    def __call__(self, subject: str, fraction: float, stage: str, message: str = "") -> None: ...


@contextmanager
def progress_meter(quiet: bool) -> Iterator[Meter]:
    if quiet or not sys.stderr.isatty() or os.environ.get("CI") or os.environ.get("TERM") == "dumb":
        said: dict[str, tuple[str, int]] = {}

        def write_line(subject: str, fraction: float, stage: str, message: str = "") -> None:
            # A line for each stage and for each tenth of a long one, so that CI sees life.
            if not quiet and said.get(subject) != (place := (stage, int(fraction * 10))):
                said[subject] = place
                tell(f"[{subject}] {fraction:4.0%} {stage} {message}".rstrip())

        yield write_line
        return
    from rich import progress
    from rich.console import Console

    words = (
        progress.TextColumn(f"{{task.{f}}}", markup=False) for f in ("description", "fields[doing]")
    )
    columns = (progress.BarColumn(24), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        next(words), *columns, next(words), console=Console(stderr=True), transient=True
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def move_bar(subject: str, fraction: float, stage: str, message: str = "") -> None:
            if subject not in tasks:
                tasks[subject] = bars.add_task(harmless(subject), total=1, doing="")
            bars.update(tasks[subject], completed=fraction, doing=harmless(f"{stage} {message}"))

        yield move_bar


def summary(report: Report) -> str:
    """A few lines on what was built, or on why not."""
    lines, error = [f"{report.model.name} for {report.target.name}"], report.error
    for note in report.diagnostics:
        if note.severity != "info" and not (error and note.message in error.detail):
            lines.append(f"{note.severity} [{note.code}]: {note.message} {note.fix}")
    if error:
        lines.append(f"error [{error.code}]: {error.detail}\n{error.fix}")
        return harmless("\n".join(lines))
    check, tuning, count = report.verification, report.tuning, len(report.kernels)
    seconds = sum(stage.seconds for stage in report.stages)
    lines.append(f"Built {count} kernel{'s' * (count != 1)} in {seconds:.1f} s")
    if tuning.trials or tuning.reused:
        lines.append(f"Tuning: {tuning.trials} trials, {tuning.reused} kernels from records")
    lines.append(f"Verification: {check.status} ({check.reason or check.reference})")
    if latency := report.latency:
        lines.append(f"Latency: {latency.median_ms:.4g} ms on {latency.device}")
        if latency.reference_ms:
            lines[-1] += f" ({check.reference} on the CPU: {latency.reference_ms:.4g} ms)"
    return harmless("\n".join(lines))
