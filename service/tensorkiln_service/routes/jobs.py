"""Submitting, following and ending jobs."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.sse import EventSourceResponse
from pydantic import Field, TypeAdapter, ValidationError
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from tensorkiln.contract.job import (
    ACTIVE,
    DIGEST_PATTERN,
    LABEL_KEY,
    LABEL_PATTERN,
    Job,
    JobRequest,
    Status,
)
from tensorkiln.contract.problem import KilnError, invalid, validated
from tensorkiln.contract.spec import Spec
from tensorkiln.files.reading import decode_text
from tensorkiln_service import uploads
from tensorkiln_service.guard import is_multipart, readmit
from tensorkiln_service.jobs import lifecycle, submission
from tensorkiln_service.jobs.status import StatusReader, show
from tensorkiln_service.jobs.watch import Watcher
from tensorkiln_service.routes.context import (
    FoundJob,
    Project,
    Stores,
    caller_of,
    find_job,
    plausible,
    service_of,
)
from tensorkiln_service.state import Service
from tensorkiln_service.tables import EventRow, JobRow

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
_OBJECT = TypeAdapter(dict[str, Any])
_MAX_WAIT_SECONDS = 600
_KEEP_ALIVE_SECONDS = 15
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "model": _FILE | {"description": "ONNX or .pt2, recognised by content"},
        "spec": {"type": "string", "description": "A Spec, as JSON"},
        "target": {"type": "string", "description": "Short for a spec with only a target"},
        "inputs": _FILE | {"description": "An .npz file, for verification and timing"},
        "model_url": {"type": "string", "description": "In place of `model`: where to fetch it"},
        "label": {"type": "string", "description": "KEY=VALUE. It may be repeated"},
        "webhook": {"type": "string", "description": "A URL that is told when the job ends"},
    },
}
_SUBMISSION = {
    "multipart/form-data": {"schema": _FORM},
    "application/json": {"schema": {"$ref": "#/components/schemas/JobRequest"}},
}
SUBMISSION_BODY = {"requestBody": {"required": True, "content": _SUBMISSION}}
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,255}$",
        description="The same request under the same key gets the same job",
    ),
]
_LabelFilter = Annotated[str, Field(pattern=rf"^{LABEL_KEY}(=[^\x00-\x1f]*)?$")]


def json_object(text: str | bytes | bytearray, *within: str) -> dict[str, Any]:
    try:
        return _OBJECT.validate_json(text)
    except ValidationError as error:
        raise invalid(error.errors(), within) from None


def _spec_of(form: uploads.Form) -> Spec:
    # With curl, either may be the content of a file.
    spec, target = (
        decode_text(bytes(form.texts.get(n, b"")), n).strip() for n in ("spec", "target")
    )
    if not spec and not target:
        raise uploads.malformed("The form has neither `spec` nor `target`.")
    fields = json_object(spec, "spec") if spec else {}
    if target.startswith("{"):
        fields.setdefault("target", json_object(target, "spec", "target"))
    elif target:
        fields.setdefault("target", target)
    return validated(Spec, fields, "spec")


def _store_form(service: Service, project: str, form: uploads.Form) -> JobRequest:
    if "model" not in form.files and "model_url" not in form.texts:
        raise uploads.malformed("The form has no `model`.")
    spec = _spec_of(form)
    submission.check_spec(service, spec)
    # A browser sends an empty part for a file that was not chosen.
    files = {
        name: upload
        for name, upload in form.files.items()
        if name == "model" or upload.size or form.file_names[name]
    }
    for upload in files.values():
        uploads.store(service, project, upload)
    digests = {name: upload.digest for name, upload in files.items()}
    texts = {name: text.decode(errors="replace") for name, text in form.texts.items()}
    labels = dict(line.partition("=")[::2] for line in texts.get("label", "").split("\n") if line)
    urls = {name: texts[name].strip() for name in ("model_url", "webhook") if texts.get(name)}
    name = form.file_names.get("model", "model")[-255:]
    return validated(JobRequest, digests | urls | {"spec": spec, "name": name, "labels": labels})


async def await_local_workers(service: Service) -> None:
    """Targets and cached builds depend on the workers, which register just after the start."""
    patience = time.monotonic() + 60
    while service.unheard and time.monotonic() < patience:
        await asyncio.sleep(0.05)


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
    if is_multipart(request.headers):
        with ExitStack() as cleanup:
            form = await uploads.receive_form(service, request, cleanup)
            asked = await to_thread.run_sync(_store_form, service, project, form)
    elif (body := await request.body()).lstrip().startswith(b"{"):
        asked = validated(JobRequest, json_object(body))
    else:
        raise uploads.malformed("The body is neither a multipart form nor a JSON object.")
    arguments = (service, caller_of(request), project, asked, idempotency_key)
    job = await to_thread.run_sync(lambda: show(service, submission.submit(*arguments)))
    response.status_code = 200 if job.done else 202
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("")
def list_jobs(
    request: Request,
    response: Response,
    service: Stores,
    project: Project,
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
) -> list[Job]:
    """The project's jobs, newest first. After a full page, the `Link` header names the next."""
    query = select(JobRow).where(JobRow.project == project, JobRow.parent == "")
    query = query.where(JobRow.kind == "build")
    for key, equals, value in (each.partition("=") for each in label or ()):
        stored = JobRow.labels[key].as_string()
        query = query.where(stored == value if equals else stored.is_not(None))
    if name:
        query = query.where(JobRow.name.icontains(name, autoescape=True))
    if model:
        query = query.where(JobRow.model == model)
    if status:
        query = query.where(JobRow.status == status)
    if before:
        query = query.where(JobRow.id < before)
    with service.database.read() as session:
        jobs = session.scalars(query.order_by(JobRow.id.desc()).limit(limit)).all()
    if len(jobs) == limit:
        following = request.url.include_query_params(before=jobs[-1].id).query
        response.headers["Link"] = f'</v1/jobs?{following}>; rel="next"'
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
    return EventSourceResponse(events)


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
