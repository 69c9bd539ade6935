"""What the commands print for people: bars on a terminal, plain lines anywhere else."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from tensorkiln.contract.problem import Diagnostic, Problem
    from tensorkiln.contract.report import Report


def harmless(text: str) -> str:
    """Names from a model must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def one_line(text: str) -> str:
    """Nor may they forge lines of their own."""
    return "".join(c if c.isprintable() else "?" for c in text)


def say(*lines: str) -> None:
    print("\n".join(map(one_line, lines)))


def tell(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    """In ASCII, as a terminal also obeys some characters that JSON does not have to escape."""
    print(json.dumps(document, indent=2))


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
                tell(one_line(f"[{subject}] {fraction:4.0%} {stage} {message}".rstrip()))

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
                tasks[subject] = bars.add_task(one_line(subject), total=1, doing="")
            bars.update(tasks[subject], completed=fraction, doing=one_line(f"{stage} {message}"))

        yield move_bar


def spell(note: Diagnostic) -> str:
    return one_line(" ".join(f"{note.severity} [{note.code}]: {note.message} {note.fix}".split()))


def spell_problem(problem: Problem) -> str:
    """Further lines are indented, as a name in the message may have begun them."""
    parts = (f"error [{problem.code}]: {problem.detail}", problem.fix)
    return harmless("\n".join(part.replace("\n", "\n  ") for part in parts))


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
    if latency := report.latency:
        lines.append(f"Latency: {latency.median_ms:.4g} ms on {latency.device}")
        if latency.reference_ms:
            lines[-1] += f" ({check.reference} on the CPU: {latency.reference_ms:.4g} ms)"
    return "\n".join(map(one_line, lines))
