"""A worker's hold on a job. The attempt number fences every heartbeat and result."""

from __future__ import annotations

import time
from contextlib import suppress

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session, aliased

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.job import ACTIVE
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import (
    LIBRARY,
    REPORT,
    Claim,
    Heartbeat,
    Lease,
    Outcome,
    is_storable,
)
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.spec import Spec, Tuning
from tensorkiln.targets import can_run, resolve
from tensorkiln_service.blobs import hold
from tensorkiln_service.fleet import Member, awaits_parts
from tensorkiln_service.jobs import lifecycle
from tensorkiln_service.jobs.cache import request_key
from tensorkiln_service.jobs.repeats import earlier_records
from tensorkiln_service.state import Service
from tensorkiln_service.tables import FileRow, JobRow, LogRow

PART_REPORT = ".part"
_SECONDS_A_TRIAL = 30
_Part = aliased(JobRow)
CLAIMABLE = (
    JobRow.status == "queued",
    JobRow.flight.is_not(None),
    ~exists().where(_Part.parent == JobRow.id, _Part.status.in_(ACTIVE)),
)


def _void(detail: str) -> KilnError:
    return KilnError("lease_refused", detail, "Drop the job.", status=409)


def claim(service: Service, identifier: str, claim: Claim) -> Lease:
    with service.database.read() as session:
        queued = session.scalar(select(JobRow).where(JobRow.id == identifier, *CLAIMABLE))
    if queued is None:
        raise _void("The job is not waiting for a worker.")
    member = _claimant(service, queued, claim)
    target = Target.model_validate(queued.target)
    if queued.provisional:
        with suppress(KilnError):
            target = resolve(target.given, [member.worker.hardware])
    spec = _remaining(queued)
    records = _repeated_records(service, queued) if spec.tuning.records_from else []
    seconds = service.settings.max_job_seconds + _tuning_allowance(service, spec)
    now = time.time()
    taken = update(JobRow).where(JobRow.id == identifier, JobRow.attempt == queued.attempt)
    taken = taken.where(JobRow.status == "queued").values(
        status="running",
        attempt=JobRow.attempt + 1,
        worker=claim.worker,
        lane=claim.lane,
        heartbeat=0,
        started=queued.started or now,
        lease_ends=now + service.settings.lease_seconds,
        deadline=now + seconds,
        target=target.model_dump(mode="json"),
        toolchain=member.toolchain,
        tuning_toolchain=member.worker.tuning_toolchain,
        on_target=can_run(target, member.worker.hardware),
    )
    with service.database.write() as session:
        job = session.scalar(taken.returning(JobRow))
        if job is None:
            raise _void("Another worker has the job.")
        lifecycle.announce(session, job, f"Attempt {job.attempt} on {member.worker.name}.")
    return Lease(
        job=job.id,
        attempt=job.attempt,
        project=job.project,
        name=job.name,
        model=job.model,
        inputs=job.inputs,
        calibration=job.calibration,
        spec=spec,
        target=target,
        part=(job.part, job.parts) if job.parent else (0, 1),
        records=records,
        limits=service.settings.limits,
        seconds=seconds,
        interval=service.settings.tick_seconds,
        inspect=job.kind == "inspect",
    )


def _repeated_records(service: Service, job: JobRow) -> list[TuningRecord]:
    """If they are lost, the job fails. It would otherwise stay queued for good."""
    try:
        return earlier_records(service, job)
    except KilnError as error:
        if error.problem.code != "blob_lost":
            raise
        fix = "Restore the blobs, or import that job's records.jsonl and leave out `records_from`."
        cause = error.problem.model_copy(update={"fix": fix})
    with service.database.write() as session:
        job = lifecycle.lock(session, job.id)
        if job.status == "queued":
            lifecycle.end(session, job, "failed", cause)
    raise _void("The job has failed.")


def _claimant(service: Service, job: JobRow, claim: Claim) -> Member:
    if all(member.worker.id != claim.worker for member in service.fleet.members()):
        service.fleet.refresh()  # It may just have registered with another process.
    route = service.fleet.route(job)
    for member in route.members:
        if member.worker.id == claim.worker and (route.any_lane or route.lane == claim.lane):
            return member
    raise _void("The job needs another worker.")


def _remaining(job: JobRow) -> Spec:
    """The spec, less the tuning that earlier attempts or the job's parts have done."""
    spec = Spec.model_validate(job.spec)
    if awaits_parts(job):
        spec.tuning = Tuning()
    if spec.tuning.seconds and job.tuned_seconds:
        spec.tuning.seconds = max(spec.tuning.seconds - job.tuned_seconds, 1)
    if spec.tuning.trials:
        spec.tuning.trials = max(spec.tuning.trials - job.tuned_trials, 1)
    return spec


def _tuning_allowance(service: Service, spec: Spec) -> float:
    if spec.tuning.mode != "tune":
        return 0
    by_trials = (spec.tuning.trials or 0) * _SECONDS_A_TRIAL
    return spec.tuning.seconds or min(by_trials, service.settings.max_tuning_seconds)


def leased(service: Service, identifier: str, attempt: int) -> JobRow:
    """The job, while this attempt runs it or may still leave the report of a cancelled one."""
    with service.database.read() as session:
        job = session.get(JobRow, identifier)
    if job is None or job.attempt != attempt or job.status not in ("running", "cancelled"):
        raise _void("The attempt is over.")
    return job


def heartbeat(service: Service, identifier: str, attempt: int, beat: Heartbeat) -> bool:
    """Whether the worker should go on."""
    try:
        job = leased(service, identifier, attempt)
    except KilnError:
        return False
    scope = (job.target["key"], job.tuning_toolchain)
    if records := [r for r in beat.records if (r.target, r.toolchain) == scope and is_storable(r)]:
        service.records.put(job.project, records, job.parent or job.id)
    renewal = service.settings.lease_seconds
    quiet = not (beat.steps or beat.log or beat.tuning_seconds or beat.tuning_trials)
    # Most heartbeats only ask whether the job is cancelled, and need no write.
    if quiet and (job.lease_ends or 0) > time.time() + renewal * 0.75:
        return job.status == "running"
    with service.database.write() as session:
        job = lifecycle.lock(session, identifier)
        if job.attempt != attempt:
            return False
        is_new = beat.number > job.heartbeat
        job.heartbeat = max(job.heartbeat, beat.number)
        if is_new and beat.log:
            text = beat.log.replace("\0", "")
            session.add(LogRow(job=job.id, attempt=attempt, heartbeat=beat.number, text=text))
        if job.status != "running":
            return False
        job.lease_ends = time.time() + renewal
        if is_new:
            job.tuned_seconds += beat.tuning_seconds
            job.tuned_trials += beat.tuning_trials
            for step in beat.steps:
                job.stage, job.progress = step.stage, max(job.progress, step.progress)
                lifecycle.announce(session, job, step.message)
    return True


def finish(service: Service, identifier: str, attempt: int, outcome: Outcome) -> None:
    """Safe to repeat: only the first result of the present attempt counts."""
    with service.database.write() as session:
        job = lifecycle.lock(session, identifier)
        if job.attempt != attempt or job.status not in ("running", "cancelled"):
            raise _void("The attempt is over.")
        succeeded = job.status == "running" and outcome.status == "succeeded"
        builds = job.kind == "build" and not job.parent
        if succeeded and builds and not {LIBRARY, REPORT} <= outcome.files.keys():
            fix = "Upload both before the result."
            raise KilnError("invalid_request", "A success needs a library and a report.", fix)
        for name, digest in outcome.files.items():
            if succeeded or name != LIBRARY:
                hold(session, job.id, job.project, name, digest)
        if job.status == "running":
            _conclude(service, session, job, outcome)


def _conclude(service: Service, session: Session, job: JobRow, outcome: Outcome) -> None:
    cause = outcome.error or worker_lost(job).problem
    job.verification = outcome.verification
    if outcome.status == "released":
        lifecycle.requeue(session, job, "Its worker was stopped. Trying again.")
    elif outcome.status == "interrupted":
        lifecycle.interrupt(session, job, cause, service.settings.max_attempts)
    elif cause.code == "torch_not_installed" and _may_move_to_torch(service, job):
        job.needs_torch = True
        session.execute(delete(FileRow).where(FileRow.job == job.id, FileRow.name == REPORT))
        lifecycle.requeue(session, job, "The model needs a worker with PyTorch. Trying again.")
    elif outcome.status == "failed":
        lifecycle.end(session, job, "failed", cause)
    else:
        job.kernels, job.records_state = outcome.kernels, outcome.records_state
        of_parts = select(JobRow.part, FileRow.digest).join(FileRow, FileRow.job == JobRow.id)
        reports = session.execute(of_parts.where(JobRow.parent == job.id, FileRow.name == REPORT))
        for part, digest in reports.all():
            hold(session, job.id, job.project, f"{PART_REPORT}{part}", digest)
        lifecycle.end(session, job, "succeeded")
        if job.provisional:
            job.provisional = False
            job.request_key = request_key(job)


def _may_move_to_torch(service: Service, job: JobRow) -> bool:
    return not job.needs_torch and any(member.has_torch for member in service.fleet.members())


def worker_lost(job: JobRow) -> KilnError:
    where = f" during {job.stage}" if job.stage else ""
    fix = "See that worker's log. If the model exhausts its memory, lower"
    fix += " TENSORKILN_MAX_JOB_MEMORY or use a larger worker."
    return KilnError("worker_lost", f"Worker {job.worker} went silent{where}.", fix, status=500)
