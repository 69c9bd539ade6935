"""What routes take from a request."""

from __future__ import annotations

import asyncio
import re
import time
from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse

from tensorkiln.contract.job import DIGEST_PATTERN
from tensorkiln_service.guard import forbidden
from tensorkiln_service.jobs import lifecycle
from tensorkiln_service.jobs.submission import JOB_ID_PATTERN
from tensorkiln_service.state import Service
from tensorkiln_service.tables import FileRow, JobRow
from tensorkiln_service.tokens import PROJECT_PATTERN, Caller

BINARY = "application/octet-stream"
BINARY_BODY = {
    "requestBody": {"content": {BINARY: {"schema": {"type": "string", "format": "binary"}}}}
}
BINARY_ANSWER: dict[int | str, dict[str, Any]] = {200: BINARY_BODY["requestBody"]}
DigestPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def base_of(request: Request) -> str:
    """The path prefix under which a proxy shows the service. Mostly it is empty."""
    prefix: str = request.scope.get("root_path", "")
    return prefix.rstrip("/")


async def await_local_workers(service: Service) -> None:
    """Targets and cached builds depend on the workers, which register just after the start."""
    patience = time.monotonic() + 60
    while service.unheard and time.monotonic() < patience:
        await asyncio.sleep(0.05)


def require_admin(request: Request) -> None:
    if caller_of(request).role != "admin":
        raise forbidden(caller_of(request), "admin")


def plausible(identifier: str) -> str:
    """Keeps from the database what no job's id could be. PostgreSQL raises on a NUL."""
    if not re.fullmatch(JOB_ID_PATTERN, identifier):
        raise lifecycle.not_found(identifier[:64])
    return identifier


def find_job(request: Request, id: str) -> JobRow:
    with service_of(request).database.read() as session:
        job = session.get(JobRow, plausible(id))
    if job is None or not caller_of(request).sees(job.project):
        raise lifecycle.not_found(id)
    return job


# FastAPI would give each plain function a thread.
async def _service(request: Request) -> Service:
    return service_of(request)


async def _project(
    request: Request,
    project: Annotated[
        str | None, Query(pattern=PROJECT_PATTERN, description="For admins: act as this project")
    ] = None,
) -> str:
    if project not in (None, caller_of(request).project):
        require_admin(request)
    return project or caller_of(request).project


async def _projects(
    request: Request,
    project: Annotated[
        str | None,
        Query(
            pattern=rf"{PROJECT_PATTERN}|^\*$",
            description="For admins: act as this project, or `*` for all",
        ),
    ] = None,
) -> str | None:
    chosen = await _project(request, project)
    return None if chosen == "*" else chosen


Stores = Annotated[Service, Depends(_service)]
Project = Annotated[str, Depends(_project)]
# None is every project.
Projects = Annotated[str | None, Depends(_projects)]
FoundJob = Annotated[JobRow, Depends(find_job)]


def send_file(service: Service, file: FileRow) -> Response:
    headers = {
        "ETag": f'"{file.digest}"',
        "Content-Disposition": f'attachment; filename="{file.name.lstrip(".")}"',
    }
    path = service.blobs.storage.local_path(service.blobs.key(file.project, file.digest))
    if path is None:
        headers["Content-Length"] = str(file.size)
        return StreamingResponse(service.blobs.read(file), headers=headers, media_type=BINARY)
    service.blobs.require_intact(file)
    return FileResponse(path, headers=headers, media_type=BINARY)
