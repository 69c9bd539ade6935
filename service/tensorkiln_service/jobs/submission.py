"""From a request to a job: answered from the cache, joined to an identical one, or queued."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from functools import cache

from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.job import JobRequest, Webhook
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.spec import Spec, check_samples
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_service import model_urls, webhooks
from tensorkiln_service.blobs import hold, missing
from tensorkiln_service.jobs import idempotency, lifecycle
from tensorkiln_service.jobs.cache import fresh_build, request_key
from tensorkiln_service.jobs.repeats import hold_earlier_report
from tensorkiln_service.search import job_words
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow
from tensorkiln_service.tokens import Caller

JOB_ID_PATTERN = r"^[0-9a-f]{24}$"
_MAX_SIZE = 2**63 - 1


def check_queue(service: Service, project: str) -> None:
    most = service.settings.max_queued_jobs
    queued = select(func.count()).where(JobRow.project == project, JobRow.status == "queued")
    with service.database.read() as session:
        if (session.scalar(queued) or 0) >= most:
            detail = f"The project already has {most} queued jobs."
            fix = "Wait for some or cancel them, or raise TENSORKILN_MAX_QUEUED_JOBS."
            raise KilnError("queue_full", detail, fix, status=429)


def check_spec(service: Service, spec: Spec) -> tuple[Target, bool]:
    """The spec's target, and whether it is provisional because no worker is connected."""
    _check_sizes(spec)
    most = service.settings.max_tuning_seconds
    if (spec.tuning.seconds or 0) > most:
        detail = f"A tuning budget of {spec.tuning.seconds:g} s is over the limit of {most:g} s."
        fix = "Ask for less (a later job goes on from there), or raise"
        raise KilnError("budget_too_large", detail, f"{fix} TENSORKILN_MAX_TUNING_SECONDS.")
    fleet = service.fleet.hardware()
    if fleet:
        return resolve(spec.target, fleet), False
    with suppress(KilnError):
        return resolve(spec.target, []), False
    return resolve(spec.target, [_stand_in()]), True


def _check_sizes(spec: Spec) -> None:
    """Not a rule of `Spec` itself, since a stored job's spec must stay readable."""
    sizes = [(f"shape of {name!r}", size) for name, shape in spec.shapes.items() for size in shape]
    for name, bounds in spec.dims.items():
        sizes += [(f"`{bound}` of {name!r}", size) for bound, size in bounds]
    for place, size in sizes:
        if isinstance(size, int) and size > _MAX_SIZE:
            detail = f"The {place} has the size {size:,}, and none can be over {_MAX_SIZE:,}."
            fix = "Give the real size. For a size with no bound, leave out its `max`."
            raise KilnError("invalid_spec", detail, fix)


def submit(
    service: Service, caller: Caller, project: str, request: JobRequest, idempotency_key: str | None
) -> JobRow:
    key = idempotency.Key.of(idempotency_key, request) if idempotency_key else None
    if earlier := idempotency.earlier_job(service, project, key):
        return earlier
    target, provisional = check_spec(service, request.spec)
    check_samples(request.spec, bool(request.calibration), bool(request.inputs))
    if request.webhook:
        webhooks.check_url(service.settings, request.webhook)
    model, name = request.model, request.name
    if request.model_url:
        model, last = model_urls.fetch(service, project, request.model_url)
        name = last if name == "model" else name
    samples = {"inputs": request.inputs, "calibration": request.calibration}
    _accept_files(service, caller, project, model=model, **samples)
    while True:
        job = _new_row(
            project=project,
            name=_plain_name(name),
            model=model,
            **samples,
            spec=request.spec.model_dump(mode="json"),
            target=target.model_dump(mode="json"),
            provisional=provisional,
            labels=request.labels,
        )
        if key:
            job.idempotency_key, job.fingerprint = key.name, key.fingerprint
        if request.webhook:
            job.webhook, job.webhook_due = Webhook(url=request.webhook).model_dump(), job.created
        job.request_key = request_key(job)
        # Of two identical requests at once, the unique `flight` lets one in; the other goes again.
        with suppress(IntegrityError):
            if _place(service, job):
                return job
        if earlier := idempotency.earlier_job(service, project, key):
            return earlier


def submit_inspection(
    service: Service, caller: Caller, project: str, model: str, name: str
) -> JobRow:
    _accept_files(service, caller, project, model=model)
    spec = Spec.model_validate({"target": "native", "verify": "off", "tuning": {"mode": "off"}})
    job = _new_row(kind="inspect", project=project, name=_plain_name(name), model=model)
    job.spec = spec.model_dump(mode="json")
    job.target = resolve(spec.target, [_stand_in().without_tools()]).model_dump(mode="json")
    job.flight = job.request_key = job.id
    with service.database.write() as session:
        _insert(session, job)
        lifecycle.announce(session, job, "")
    return job


def _accept_files(service: Service, caller: Caller, project: str, **files: str | None) -> None:
    for name, digest in files.items():
        if digest and not service.blobs.is_intact(project, digest):
            raise missing(name, digest)
        if digest and service.embedded and caller.role == "admin":
            service.fleet.own_files.add(digest)


def _place(service: Service, job: JobRow) -> bool:
    looked, refreshes = time.time(), job.spec["cache"] == "refresh"
    build = None if refreshes else fresh_build(service, job)
    parts = _parts_for(service, job)
    with service.database.write() as session:
        same = select(JobRow).where(JobRow.flight == job.request_key)
        leader = None if refreshes else session.scalar(same.with_for_update())
        if build and session.get(JobRow, build.id, with_for_update=True) is None:
            return False
        if not (build or leader or refreshes) and _built_since(session, job, looked):
            return False
        job.flight = job.id if refreshes else None if build or leader else job.request_key
        _insert(session, job)
        if build:
            lifecycle.adopt(session, job, build)
        elif leader:
            lifecycle.announce(session, job, f"Waiting for the identical job {leader.id}.")
        elif parts > 1:
            _split(session, job, parts)
        else:
            lifecycle.announce(session, job, "")
    return True


def _built_since(session: Session, job: JobRow, moment: float) -> bool:
    same = (JobRow.request_key == job.request_key, JobRow.status == "succeeded")
    latest = select(JobRow.finished).where(*same, ~JobRow.cached).order_by(JobRow.id.desc())
    return moment <= (session.scalar(latest.limit(1)) or 0) <= time.time()


def _parts_for(service: Service, job: JobRow) -> int:
    tuning = job.spec["tuning"]
    if tuning["workers"] == 1:
        return 1
    route = service.fleet.route(job)
    if route.lane != "tune" or not route.on_target:
        return 1
    return int(min(tuning["workers"], len(route.members), tuning["trials"] or len(route.members)))


def _split(session: Session, job: JobRow, parts: int) -> None:
    job.parts = parts
    for index in range(parts):
        tuning = dict(job.spec["tuning"])
        if tuning["trials"]:
            tuning["trials"] = len(range(index, tuning["trials"], parts))
        shared = ("project", "name", "model", "inputs", "calibration")
        same = {name: getattr(job, name) for name in shared}
        spec = job.spec | {"tuning": tuning, "verify": "off"}
        part = _new_row(**same, spec=spec, target=job.target, parent=job.id, part=index)
        part.parts = parts
        part.flight = part.request_key = part.id
        _insert(session, part)
        lifecycle.announce(session, part, "")
    lifecycle.announce(session, job, f"Tuning on {parts} workers.")


def _new_row(**fields: object) -> JobRow:
    now = time.time()
    identifier = f"{int(now * 1e6):014x}{secrets.token_hex(5)}"
    return JobRow(id=identifier, created=now, checked=now, sent=now, parts=1, **fields)


def _insert(session: Session, job: JobRow) -> None:
    job.words = job_words(job.name, job.labels or {}, job.target)
    session.add(job)
    session.flush()
    files = {
        lifecycle.MODEL: job.model,
        lifecycle.INPUTS: job.inputs,
        lifecycle.CALIBRATION: job.calibration,
    }
    for name, digest in files.items():
        if digest:
            hold(session, job.id, job.project, name, digest)
    if earlier := job.spec["tuning"].get("records_from"):
        hold_earlier_report(session, job, earlier)


def _plain_name(name: str) -> str:
    last = name.replace("\\", "/").rpartition("/")[2]
    return "".join(character for character in last if character.isprintable()) or "model"


@cache
def _stand_in() -> Hardware:
    """Lets `native` be queued before any worker is here. `cuda` still has to name a card."""
    return probe().model_copy(update={"gpus": []})
