"""A job's changes of state. Each takes a locked row, inside the caller's transaction."""

from __future__ import annotations

import time
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from tensorkiln.contract.job import ACTIVE, Job, JobEvent, Status
from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln_service.tables import EventRow, FileRow, JobRow

# The files that a job is given. All its others are its results.
MODEL, INPUTS, CALIBRATION, EARLIER_REPORT = ".model", ".inputs", ".calibration", ".earlier-report"
GIVEN = MODEL, INPUTS, CALIBRATION, EARLIER_REPORT
_SHOWN = Job.model_fields.keys() - {"target", "attempts", "waiting", "waits_for"}
_RESULT = (
    *("target", "verification", "toolchain", "tuning_toolchain"),
    *("on_target", "kernels", "records_state", "stage"),
)


def not_found(identifier: str) -> KilnError:
    fix = "GET /v1/jobs lists the jobs of your project."
    return KilnError("job_not_found", f"There is no job {identifier}.", fix, status=404)


def lock(session: Session, identifier: str) -> JobRow:
    job = session.get(JobRow, identifier, with_for_update=True)
    if job is None:
        raise not_found(identifier)
    return job


def describe(job: JobRow) -> Job:
    fields = {name: getattr(job, name) for name in _SHOWN}
    return Job(**fields, target=job.target["name"], attempts=job.attempt)


def announce(session: Session, job: JobRow, message: str) -> None:
    """Adds the job's present state to its events."""
    job.message = message.replace("\0", "")
    job.version += 1
    state = {name: getattr(job, name) for name in JobEvent.model_fields if name != "time"}
    event = JobEvent(time=datetime.now(UTC), **state).model_dump(mode="json")
    session.add(EventRow(job=job.id, version=job.version, event=event))
    session.info.setdefault("changed", {})[job.id] = job


def end(session: Session, job: JobRow, status: Status, error: Problem | None = None) -> None:
    """Ends a job, and settles the identical ones that waited for it."""
    led = job.flight not in (None, job.id)
    _close(session, job, status, error, error.detail if error else "")
    for part in _locked(session, JobRow.parent == job.id, JobRow.status.in_(ACTIVE)):
        _close(session, part, "cancelled", None, "")
    if not led:
        return
    same = (JobRow.request_key == job.request_key, JobRow.flight.is_(None))
    waiting = _locked(session, *same, JobRow.status == "queued")
    if status != "cancelled":
        for follower in waiting:
            adopt(session, follower, job)
    elif waiting:
        waiting[0].flight = job.request_key
        announce(session, waiting[0], "")


def cancel(session: Session, job: JobRow) -> None:
    if job.status in ACTIVE:
        detail, fix = "The job was cancelled.", "Submit it again; its tuning records are kept."
        end(session, job, "cancelled", KilnError("cancelled", detail, fix, status=409).problem)


def remove(session: Session, job: JobRow) -> None:
    cancel(session, job)
    session.flush()
    session.execute(delete(JobRow).where((JobRow.id == job.id) | (JobRow.parent == job.id)))


def requeue(session: Session, job: JobRow, message: str) -> None:
    job.status, job.stage, job.progress, job.lease_ends = "queued", None, 0, None
    announce(session, job, message)


def interrupt(session: Session, job: JobRow, cause: Problem, max_attempts: int) -> None:
    """Tries the job again, unless it has been cut short so often that it must be the cause."""
    job.interruptions += 1
    if job.interruptions < max_attempts:
        requeue(session, job, f"{cause.detail} Trying again.")
    else:
        detail = f"{cause.detail} Gave up after {job.interruptions} attempts."
        end(session, job, "failed", cause.model_copy(update={"detail": detail}))


def adopt(session: Session, job: JobRow, source: JobRow) -> None:
    """Ends a job with the result of an identical one."""
    for name in _RESULT:
        # The target as this job named it stays, with its own repairs.
        if name != "target" or job.provisional:
            setattr(job, name, getattr(source, name))
    for file in session.scalars(select(FileRow).where(FileRow.job == source.id)).all():
        if file.name not in GIVEN:
            same = {"name": file.name, "project": file.project, "digest": file.digest}
            session.add(FileRow(job=job.id, size=file.size, **same))
    job.cached = True
    error = Problem.model_validate(source.error) if source.error else None
    status: Status = "succeeded" if source.status == "succeeded" else "failed"
    _close(session, job, status, error, f"Answered with the result of job {source.id}.")


def _close(
    session: Session, job: JobRow, status: Status, error: Problem | None, message: str
) -> None:
    job.status, job.finished, job.flight, job.lease_ends = status, time.time(), None, None
    if error:
        job.error = error.model_dump(mode="json") | {"stage": error.stage or job.stage}
    if status == "succeeded":
        job.progress = 1
    announce(session, job, message)
    session.flush()


def _locked(session: Session, *conditions: ColumnElement[bool]) -> list[JobRow]:
    query = select(JobRow).where(*conditions).order_by(JobRow.id)
    return list(session.scalars(query.with_for_update()))
