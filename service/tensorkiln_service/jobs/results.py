"""What a job leaves: its report, log and files."""

from __future__ import annotations

import io
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sqlalchemy import select

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.job import ACTIVE
from tensorkiln.contract.plain_text import harmless
from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln.contract.protocol import REPORT
from tensorkiln.contract.report import ModelInfo, Report, TuningSummary
from tensorkiln.contract.spec import Spec
from tensorkiln_service.jobs import lifecycle
from tensorkiln_service.jobs.leases import PART_REPORT
from tensorkiln_service.state import Service
from tensorkiln_service.tables import FileRow, JobRow, LogRow
from tensorkiln_service.web.report import render_report


def files_of(service: Service, job: JobRow) -> dict[str, FileRow]:
    with service.database.read() as session:
        rows = session.scalars(select(FileRow).where(FileRow.job == job.id).order_by(FileRow.name))
        return {row.name: row for row in rows}


def downloads(service: Service, job: JobRow) -> dict[str, FileRow]:
    """The library, and whatever else the compiler left for the user."""
    require_ended(job)
    files = files_of(service, job).items()
    return {name: file for name, file in files if name != REPORT and not name.startswith(".")}


def require_ended(job: JobRow) -> None:
    if job.status in ACTIVE:
        fix = f"Wait for it with GET /v1/jobs/{job.id}?wait=30."
        raise KilnError("job_not_finished", f"The job is still {job.status}.", fix, status=409)


def report_of(service: Service, job: JobRow) -> Report:
    """The worker's report, told as this job's; or what is known of a job that left none."""
    require_ended(job)
    files, target = files_of(service, job), Target.model_validate(job.target)
    if REPORT in files:
        report = _read_report(service, files[REPORT])
    else:
        digest, size = job.model.removeprefix("sha256:"), files[lifecycle.MODEL].size
        report = Report(model=ModelInfo(name=job.name, sha256=digest, size=size), target=target)
        report.verification.reason = "The job ended before verification."
    if job.cached:
        others = [note for note in report.diagnostics if note not in report.target.repairs]
        report.diagnostics = target.repairs + others
        report.model.name, report.target = job.name, target
    for name, file in files.items():
        if name.startswith(PART_REPORT):
            _add_part(report.tuning, _read_report(service, file).tuning)
    report.error = Problem.model_validate(job.error) if job.error else None
    return report


def report_page(service: Service, job: JobRow, report: Report) -> str:
    files, spec = downloads(service, job), Spec.model_validate(job.spec)
    return render_report(report, service.blobs, files, spec, has_inputs=bool(job.inputs))


def _read_report(service: Service, file: FileRow) -> Report:
    return Report.model_validate_json(b"".join(service.blobs.read(file)))


def _add_part(whole: TuningSummary, part: TuningSummary) -> None:
    whole.mode = "tune"
    whole.trials += part.trials
    whole.failed += part.failed
    whole.failures = dict(Counter(whole.failures) + Counter(part.failures))
    whole.seconds = max(whole.seconds, part.seconds)
    whole.kernels += part.kernels


def log_of(service: Service, job: JobRow) -> str:
    parts = select(JobRow.id).where(JobRow.parent == job.id)
    order = (LogRow.job.desc(), LogRow.attempt, LogRow.heartbeat)
    with service.database.read() as session:
        owners = [job.id, *session.scalars(parts)]
        text = "".join(
            session.scalars(select(LogRow.text).where(LogRow.job.in_(owners)).order_by(*order))
        )
    if job.status not in ACTIVE:
        text = f"{text}{job.status}. {job.message}".strip() + "\n"
    return harmless(text)  # It quotes the model's names, and is read on terminals.


class _Outflow(io.RawIOBase):
    """Collects what ZipFile writes, to be sent on."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: Any) -> int:
        self._chunks.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def zipped(members: dict[str, Iterator[bytes]]) -> Iterator[bytes]:
    """A zip archive, made as it is read. Weights hardly compress, so nothing is."""
    outflow = _Outflow()
    with zipfile.ZipFile(outflow, "w") as archive:
        for name, chunks in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    yield outflow.take()
    yield outflow.take()
