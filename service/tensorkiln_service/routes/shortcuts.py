"""Routes that run a job and answer with its result, in one call."""

from __future__ import annotations

import time
from contextlib import ExitStack

from anyio import CancelScope, to_thread
from fastapi import APIRouter, Request, Response

from tensorkiln.contract.job import InspectionRequest, Job
from tensorkiln.contract.problem import KilnError, Problem, validated
from tensorkiln.contract.report import Inspection
from tensorkiln_service import model_data, model_urls, problems, uploads
from tensorkiln_service.guard import is_multipart
from tensorkiln_service.jobs import results, submission
from tensorkiln_service.routes import jobs, submitted
from tensorkiln_service.routes.context import (
    BINARY_ANSWER,
    Project,
    Stores,
    base_of,
    caller_of,
    find_job,
)
from tensorkiln_service.routes.results import send_library
from tensorkiln_service.state import Service

router = APIRouter(prefix="/v1", tags=["jobs"])
_INSPECTION_SECONDS = 120
_MODEL_FORM = {"type": "object", "properties": {"model": submitted.MODEL_FILES}}
_INSPECTED = {
    "multipart/form-data": {"schema": _MODEL_FORM},
    "application/json": {"schema": {"$ref": "#/components/schemas/InspectionRequest"}},
}


async def _await_end(request: Request, identifier: str, seconds: float = float("inf")) -> Job:
    """Gives up early if the caller has left, or the service is stopping."""
    until = time.monotonic() + seconds
    while True:
        job = await jobs.get_job(request, identifier, wait=2)
        is_over = request.app.state.watcher.closing or time.monotonic() > until
        if job.done or is_over or await request.is_disconnected():
            return job


@router.post(
    "/compile",
    response_class=Response,
    responses=BINARY_ANSWER,
    openapi_extra=submitted.SUBMISSION_BODY,
)
async def compile_model(
    request: Request, service: Stores, project: Project, idempotency_key: jobs.IdempotencyKey = None
) -> Response:
    """Takes what `POST /v1/jobs` takes, waits, and answers with the library.

    A failed build is answered with 422 and its problem. The `TensorKiln-Job` header names the job.
    """
    job = await jobs.submit_job(request, Response(), service, project, idempotency_key)
    job = await _await_end(request, job.id)
    if job.status == "succeeded":
        answer = await to_thread.run_sync(lambda: send_library(service, find_job(request, job.id)))
    elif job.error:
        answer = problems.respond(_failure(job.error))
    else:
        fix = "Send the same request again: the job goes on, and is not repeated."
        answer = problems.respond(
            KilnError("unavailable", "The service is stopping.", fix, status=503)
        )
    answer.headers["TensorKiln-Job"] = job.id
    answer.headers["Link"] = f'<{base_of(request)}/v1/jobs/{job.id}/report>; rel="describedby"'
    return answer


def _failure(problem: Problem) -> KilnError:
    """Always 422: with a job's own 500 or 504, `curl --retry` would build it again and again."""
    error = KilnError(problem.code, problem.detail, problem.fix)
    error.problem.stage = problem.stage
    return error


@router.post("/inspect", openapi_extra={"requestBody": {"required": True, "content": _INSPECTED}})
async def inspect_model(request: Request, service: Stores, project: Project) -> Inspection:
    """A model's inputs, outputs and unsupported operators, without a build.

    A worker reads the file, in the same confinement as a build.
    """
    await to_thread.run_sync(submission.check_queue, service, project)
    await jobs.await_local_workers(service)
    digest, name = await _receive_model(request, service, project)
    row = await to_thread.run_sync(
        submission.submit_inspection, service, caller_of(request), project, digest, name
    )
    try:
        job = await jobs.get_job(request, row.id)
        job = job if job.waiting else await _await_end(request, row.id, _INSPECTION_SECONDS)
        if not job.done:
            detail = job.waiting.detail if job.waiting else "Every worker is busy."
            fix = job.waiting.fix if job.waiting else "Try again, or build without looking first."
            raise KilnError("no_worker", detail, fix, status=503)
        if job.error:
            raise _failure(job.error)
        report = await to_thread.run_sync(
            lambda: results.report_of(service, find_job(request, row.id))
        )
        return Inspection.of(report)
    finally:
        with CancelScope(shield=True):
            await to_thread.run_sync(jobs.delete_job, service, row)


async def _receive_model(request: Request, service: Service, project: str) -> tuple[str, str]:
    if not is_multipart(request.headers):
        asked = validated(InspectionRequest, submitted.json_object(await request.body()))
        if asked.model_url:
            return await to_thread.run_sync(model_urls.fetch, service, project, asked.model_url)
        return await to_thread.run_sync(model_data.joined, service, project, asked), asked.name
    with ExitStack() as cleanup:
        form = await uploads.receive_form(service, request, cleanup)
        return await to_thread.run_sync(model_data.store_model, service, project, form)
