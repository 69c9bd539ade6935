"""Shows how far a job is: bars on a terminal, plain lines anywhere else."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tensorkiln.contract.plain_text import one_line
from tensorkiln.hosting.terminal import tell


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
