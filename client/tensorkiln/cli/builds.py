"""Runs `tensorkiln compile`: submits a job for each target, follows them, and saves the results."""

from __future__ import annotations

import argparse
import dataclasses
import json
import queue
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkiln.cli import verdict
from tensorkiln.cli.baseline import baseline_file, read_baseline
from tensorkiln.cli.depfile import depfile
from tensorkiln.cli.gates import Gates
from tensorkiln.cli.jobs import save_report
from tensorkiln.cli.printing import print_json, spell, summary
from tensorkiln.cli.progress import Meter, progress_meter
from tensorkiln.cli.sarif import sarif_log
from tensorkiln.cli.service import EXIT_GATE_FAILED, EXIT_JOB_FAILED, connect
from tensorkiln.contract.job import ACTIVE, Job, JobEvent
from tensorkiln.contract.plain_text import one_line
from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln.contract.report import Report
from tensorkiln.contract.spec import Spec
from tensorkiln.files.destinations import (
    check_apart,
    check_ours,
    check_writable,
    claim_places,
    remove_library,
)
from tensorkiln.files.reading import open_source
from tensorkiln.files.replacing import replacing
from tensorkiln.hosting.terminal import tell
from tensorkiln.sdk.client import Client
from tensorkiln.sdk.errors import WaitTimeoutError
from tensorkiln.sdk.model_files import files_of
from tensorkiln.sdk.operations import timed_out


@dataclasses.dataclass
class FinishedJob:
    job: Job
    report: Report
    missed: list[Diagnostic]
    files: list[Path]

    def as_json(self) -> dict[str, Any]:
        return {
            "job": self.job.model_dump(mode="json"),
            "report": self.report.model_dump(mode="json"),
            "missed_gates": [note.message for note in self.missed],
            "files": [str(path) for path in self.files],
        }

    def diagnostics(self) -> list[Diagnostic]:
        notes, error = verdict.diagnostics(self.report, self.job.spec) + self.missed, self.job.error
        if error and all(note.severity != "error" for note in notes):
            told = {"code": error.code, "message": error.detail, "fix": error.fix}
            notes.append(Diagnostic(severity="error", stage=error.stage or "", **told))
        return notes


def run_builds(options: argparse.Namespace, specs: list[Spec]) -> int:
    by_name = dict(zip(_folder_names(specs), specs, strict=True))
    folders = {name: name if len(specs) > 1 else "" for name in by_name}
    baseline = baseline_file(options, len(specs))
    others = filter(None, (options.calibration, options.spec, baseline))
    sources = [*files_of(options.model), *options.inputs, *others]
    _check_paths(options, sources, {folders[name]: spec for name, spec in by_name.items()})
    libraries = [_within(folder, options.output or Path(LIBRARY)) for folder in folders.values()]
    rule = b""
    if options.depfile and options.stamp:
        rule = depfile([options.stamp], sources + libraries)
    elif options.depfile:
        rule = depfile(libraries, sources)
    jobs: dict[str, Job] = {}
    with connect(options, workers=1) as client:
        limits = {gate.name: getattr(options, gate.name) for gate in dataclasses.fields(Gates)}
        limits["baseline"] = read_baseline(options, baseline, client)
        gates = Gates(**limits)
        try:
            with progress_meter(options.quiet) as meter:
                for name, spec in by_name.items():
                    jobs[name] = _submit(client, spec, options, name, meter)
                _follow(client, jobs, options.timeout, meter)
        except KeyboardInterrupt:
            if jobs and (not options.server or _wants_to_cancel(jobs)):
                _cancel(client, jobs)
            raise
        except KilnError as error:
            # A later target was refused, or the service ends with this call.
            if not options.server or (len(jobs) < len(specs) and error.problem.status < 500):
                _cancel(client, jobs)
            if isinstance(error, WaitTimeoutError) and not options.server:
                error.problem.detail = f"The build did not end in {options.timeout:g} s."
                error.problem.fix = "Raise --timeout. With a --server, the job would go on."
            raise
        finished = {
            name: _collect(client, client.wait(job), options, gates, folders[name])
            for name, job in jobs.items()
        }
    if options.sarif:
        notes = {name: each.diagnostics() for name, each in finished.items()}
        with replacing(options.sarif) as file:
            file.write(json.dumps(sarif_log(options.model.partition("?")[0], notes)).encode())
    if options.json:
        print_json({"builds": [each.as_json() for each in finished.values()]})
    if any(each.job.error for each in finished.values()):
        return EXIT_JOB_FAILED
    if any(each.missed for each in finished.values()):
        return EXIT_GATE_FAILED
    for path, content in ((options.depfile, rule), (options.stamp, b"")):
        if path:
            with replacing(path) as file:
                file.write(content)
    return 0


def _check_paths(
    options: argparse.Namespace, sources: list[Path], by_folder: dict[str, Spec]
) -> None:
    """Before the build, which may be long."""
    for source in sources:
        if not source.is_fifo():
            open_source(source).close()
    library = options.output or Path(LIBRARY)
    outputs = [path for path in (options.sarif, options.depfile, options.stamp) if path]
    for path in (library, *options.report, *outputs):
        check_writable(path)
    for folder, spec in by_folder.items():
        outputs += claim_places(_within(folder, library), spec)
        outputs += [_within(folder, path) for path in options.report]
        if not options.output:
            check_ours(_within(folder, library), LIBRARY)
    check_apart(outputs, sources)


def _within(folder: str, path: Path) -> Path:
    return path.parent / folder / path.name


def _folder_names(specs: list[Spec]) -> list[str]:
    names: list[str] = []
    for number, spec in enumerate(specs, 1):
        words = [spec.target] if isinstance(spec.target, str) else spec.target.values()
        name = re.sub(r"\W+", "-", " ".join(map(str, words)).lower()).strip("-")[:60] or "target"
        names.append(f"{name}-{number}" if name in names else name)
    return names


def _submit(
    client: Client, spec: Spec, options: argparse.Namespace, name: str, meter: Meter
) -> Job:
    def on_upload(sent: int, size: int) -> None:
        meter("upload", sent / size, f"{size / 1e6:.3g} MB")

    job = client.submit(
        options.model,
        spec,
        inputs=options.inputs,
        calibration=options.calibration,
        labels=dict(options.label),
        webhook=options.webhook,
        on_upload=on_upload,
    )
    if options.server and not options.quiet:
        tell(f"[{name}] {client.url}/jobs/{job.id}")
    if job.waiting:
        tell(f"[{name}] Waiting. {job.waiting.detail} {job.waiting.fix}")
    return job


def _follow(client: Client, jobs: dict[str, Job], timeout: float | None, meter: Meter) -> None:
    news: queue.Queue[tuple[str, JobEvent | Exception]] = queue.Queue()

    def listen(name: str) -> None:
        try:
            for event in client.events(jobs[name]):
                news.put((name, event))
        except Exception as error:
            news.put((name, error))

    active = [name for name, job in jobs.items() if not job.done]
    for name in active:
        threading.Thread(target=listen, args=[name], daemon=True).start()
    until = None if timeout is None else time.monotonic() + timeout
    while active:
        try:
            name, event = news.get(timeout=until and max(until - time.monotonic(), 0))
        except queue.Empty:
            raise timed_out(client.job(jobs[active[0]])) from None
        if isinstance(event, Exception):
            raise event
        if event.status in ACTIVE:
            meter(name, event.progress, event.stage or event.status, event.message)
        else:
            meter(name, event.progress, event.status)
            active.remove(name)


def _wants_to_cancel(jobs: dict[str, Job]) -> bool:
    if not sys.stdin.isatty():
        return True
    print(f"\nCancel the job{'s' * (len(jobs) > 1)}? [Y/n] ", end="", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        if sys.stdin.readline().strip().lower().startswith("n"):
            tell("It goes on. The same command again waits for it and saves the result.")
            return False
    return True


def _cancel(client: Client, jobs: dict[str, Job]) -> None:
    for job in jobs.values():
        with suppress(KilnError):
            if client.cancel(job).status == "cancelled":
                tell(f"Cancelled job {job.id}.")


def _collect(
    client: Client, job: Job, options: argparse.Namespace, gates: Gates, folder: str
) -> FinishedJob:
    def placed(path: Path) -> Path:
        with suppress(OSError):  # Writing the file then says why.
            (path.parent / folder).mkdir(exist_ok=True)
        return _within(folder, path)

    report = client.report(job)
    missed = [] if job.error else gates.missed(report, job.spec, client.files(job))
    files = [placed(path) for path in options.report]
    for path in files:
        save_report(client, job, path)
    if missed:
        remove_library(_within(folder, options.output or Path(LIBRARY)))
    elif not job.error:
        files += client.save(job, placed(options.output or Path(LIBRARY)))
    lines = [summary(report), *["Answered from the build cache"] * (job.cached and not job.error)]
    lines += map(spell, missed)
    lines += [one_line(f"Wrote {path} ({path.stat().st_size:,} bytes)") for path in files]
    if job.error or missed:
        tell("\n".join(lines))
    elif not (options.json or options.quiet):
        print("\n".join(lines), flush=True)
    # Last, and whatever the flags are, so that it is not overlooked.
    if warning := verdict.unverified(report, job.spec):
        tell(spell(warning))
    return FinishedJob(job, report, missed, files)
