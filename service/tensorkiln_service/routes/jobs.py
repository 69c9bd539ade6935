"""Submitting, following and ending jobs."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from tensorkiln.contract.job import (
    ACTIVE,
    DIGEST_PATTERN,
    LABEL_KEY,
    LABEL_PATTERN,
    Job,
    Status,
)
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln_service.guard import readmit
from tensorkiln_service.jobs import lifecycle, submission
from tensorkiln_service.jobs.status import StatusReader, show
from tensorkiln_service.jobs.watch import Watcher
from tensorkiln_service.routes.context import (
    FoundJob,
    Project,
    Projects,
    Stores,
    await_local_workers,
    base_of,
    caller_of,
    find_job,
    plausible,
    service_of,
)
from tensorkiln_service.routes.submitted import SUBMISSION_BODY, receive_request
from tensorkiln_service.search import holds, target_terms
from tensorkiln_service.tables import EventRow, FileRow, JobRow

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_MAX_WAIT_SECONDS = 600
_KEEP_ALIVE_SECONDS = 15
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,255}$",
        description="The same request under the same key gets the same job",
    ),
]
_LabelFilter = Annotated[str, Field(pattern=rf"^{LABEL_KEY}(=[^\x00-\x1f]*)?$")]


@router.post(
    "",
    status_code=202,
    responses={200: {"model": Job, "description": "Answered from the build cache"}},
    openapi_extra=SUBMISSION_BODY,
)
async def submit_job(
    request: Request,
    response: Response,
    service: Stores,
    project: Project,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Upload a model as a form, or name stored blobs in JSON."""
    await to_thread.run_sync(submission.check_queue, service, project)
    await await_local_workers(service)
    asked = await receive_request(service, request, project)
    arguments = (service, caller_of(request), project, asked, idempotency_key)
    job = await to_thread.run_sync(lambda: show(service, submission.submit(*arguments)))
    response.status_code = 200 if job.done else 202
    response.headers["Location"] = f"{base_of(request)}/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    request: Request,
    response: Response,
    service: Stores,
    project: Projects,
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    before: Annotated[
        str | None, Query(pattern=submission.JOB_ID_PATTERN, description="The last id of a page")
    ] = None,
    label: Annotated[
        list[_LabelFilter] | None,
        Query(max_length=32, description="KEY=VALUE, or KEY for any value. All must hold"),
    ] = None,
    name: Annotated[
        str | None, Query(pattern=LABEL_PATTERN, description="A part of the model's name")
    ] = None,
    model: Annotated[str | None, Query(pattern=DIGEST_PATTERN)] = None,
    library: Annotated[
        str | None, Query(pattern=DIGEST_PATTERN, description="The digest of the library it built")
    ] = None,
    target: Annotated[
        str | None, Query(pattern=LABEL_PATTERN, description="A part of the target's name")
    ] = None,
    search: Annotated[
        str | None,
        Query(pattern=LABEL_PATTERN, description="Words of its name, target or labels, or its id"),
    ] = None,
) -> list[Job]:
    """The project's jobs, newest first. After a full page, the `Link` header names the next."""
    query = select(JobRow).where(JobRow.parent == "", JobRow.kind == "build")
    if project:
        query = query.where(JobRow.project == project)
    for key, equals, value in (each.partition("=") for each in label or ()):
        stored = JobRow.labels[key].as_string()
        query = query.where(stored == value if equals else stored.is_not(None))
    if name:
        query = query.where(holds(JobRow.words["name"].as_string(), name))
    if target:
        query = query.where(holds(JobRow.words["target"].as_string(), target_terms(target)))
    if search:
        found = holds(JobRow.words["all"].as_string(), search)
        # Fewer digits would be a part of most ids.
        part = re.search(r"\b[0-9a-f]{8,24}\b", search.lower())
        query = query.where(found | JobRow.id.contains(part[0]) if part else found)
    if model:
        query = query.where(JobRow.model == model)
    if library:
        held = select(FileRow.job).where(FileRow.digest == library, FileRow.name == LIBRARY)
        query = query.where(
            JobRow.id.in_(held.where(FileRow.project == project) if project else held)
        )
    if status:
        query = query.where(JobRow.status == status)
    if before:
        query = query.where(JobRow.id < before)
    with service.database.read() as session:
        jobs = session.scalars(query.order_by(JobRow.id.desc()).limit(limit)).all()
    if len(jobs) == limit:
        following = request.url.include_query_params(before=jobs[-1].id).query
        response.headers["Link"] = f'<{base_of(request)}/v1/jobs?{following}>; rel="next"'
    return [show(service, job) for job in jobs]


@router.get("/{id}")
async def get_job(
    request: Request,
    id: str,
    wait: Annotated[
        float, Query(ge=0, description="Seconds to hold the answer until the job ends, up to 600")
    ] = 0,
) -> Job:
    watcher: Watcher = request.app.state.watcher
    reader: StatusReader = request.app.state.reader
    until = time.monotonic() + min(wait, _MAX_WAIT_SECONDS)
    with watcher.watching(plausible(id)) as changed:
        while True:
            changed.clear()
            await readmit(service_of(request), request.scope)
            found = await reader.read(id)
            if found is None or not caller_of(request).sees(found[0]):
                raise lifecycle.not_found(id)
            job = found[1]
            left = until - time.monotonic()
            if job.done or left <= 0 or watcher.closing:
                return job
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), left)


@router.get(
    "/{id}/events",
    response_class=Response,
    responses={200: {"content": {"text/event-stream": {}}, "description": "Each holds a JobEvent"}},
)
async def follow_job(
    request: Request,
    job: FoundJob,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> Response:
    """Server-sent events from the job's start, or after `Last-Event-ID`, until it ends."""
    if job.status not in ACTIVE and last_event_id >= job.version:
        return Response(status_code=204)  # Tells a browser to stop reconnecting.
    events = _events(request, job.id, last_event_id)
    # Or nginx holds the events back until its buffer is full.
    return EventSourceResponse(events, headers={"X-Accel-Buffering": "no"})


async def _events(request: Request, job: str, version: int) -> AsyncIterator[str]:
    watcher: Watcher = request.app.state.watcher

    def read_news() -> list[tuple[int, dict[str, Any]]]:
        news = select(EventRow).where(EventRow.job == job, EventRow.version > version)
        with service_of(request).database.read() as session:
            rows = session.scalars(news.order_by(EventRow.version)).all()
        if not rows:
            find_job(request, job)
        return [(row.version, row.event) for row in rows]

    # If the job, the token or the database goes, the stream ends and the client asks again.
    with watcher.watching(job) as changed, suppress(KilnError, SQLAlchemyError):
        while not watcher.closing:
            changed.clear()
            await readmit(service_of(request), request.scope)
            for version, event in await to_thread.run_sync(read_news):
                yield f"id: {version}\ndata: {json.dumps(event)}\n\n"
                if event["status"] not in ACTIVE:
                    return
            while not changed.is_set():
                try:
                    await asyncio.wait_for(changed.wait(), _KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    yield ": waiting\n\n"


@router.post("/{id}/cancel")
def cancel_job(service: Stores, job: FoundJob) -> Job:
    """A job that has already ended stays as it is."""
    with service.database.write() as session:
        job = lifecycle.lock(session, job.id)
        lifecycle.cancel(session, job)
    return show(service, job)


@router.delete("/{id}", status_code=204)
def delete_job(service: Stores, job: FoundJob) -> None:
    """Cancels the job if need be. Its files go once no other job holds them."""
    with service.database.write() as session:
        lifecycle.remove(session, lifecycle.lock(session, job.id))
