"""What a job leaves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from tensorkiln.contract.job import StoredFile
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import LIBRARY, REPORT
from tensorkiln.contract.report import Report
from tensorkiln.contract.speed import SpeedVerdict, compare_speed
from tensorkiln_service.bundle import companions
from tensorkiln_service.jobs import lifecycle, results
from tensorkiln_service.routes.context import BINARY_ANSWER, FoundJob, Stores, find_job
from tensorkiln_service.routes.downloads import send_download
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

router = APIRouter(prefix="/v1/jobs/{id}", tags=["results"])
_BYTES = {"schema": {"type": "string", "format": "binary"}}


@router.get("/artifact", response_class=Response, responses=BINARY_ANSWER)
@router.head("/artifact", include_in_schema=False)
def get_artifact(request: Request, service: Stores, job: FoundJob) -> Response:
    """The library. Its ETag is its digest; If-None-Match and Range are honoured."""
    return send_library(service, job, request.headers)


def send_library(service: Service, job: JobRow, asked: Mapping[str, str] | None = None) -> Response:
    library = results.downloads(service, job).get(LIBRARY)
    if library is None:
        detail = f"The job {'was ' * (job.status == 'cancelled')}{job.status}, so has no library."
        raise KilnError("no_artifact", detail, f"See /v1/jobs/{job.id}/report.", status=409)
    return send_download(service, library, asked or {})


@router.get("/report")
def get_report(service: Stores, job: FoundJob) -> Report:
    """Of any job that has ended, also a failed or cancelled one."""
    return results.report_of(service, job)


@router.get("/speed")
def compare_with_baseline(
    request: Request,
    service: Stores,
    job: FoundJob,
    baseline: Annotated[str, Query(description="The id of another job")],
) -> SpeedVerdict:
    """Whether its library is faster or slower than the baseline's, if the two can be compared."""
    reports = (results.report_of(service, each) for each in (find_job(request, baseline), job))
    return compare_speed(*reports)


@router.get("/log", response_class=PlainTextResponse)
def get_log(service: Stores, job: FoundJob) -> str:
    """What the compiler has printed so far."""
    return results.log_of(service, job)


@router.get("/inputs", response_class=Response, responses=BINARY_ANSWER)
def get_inputs(request: Request, service: Stores, job: FoundJob) -> Response:
    """The sample inputs that the job was given."""
    return _send_given(request, service, job, lifecycle.INPUTS, "sample inputs")


@router.get("/calibration", response_class=Response, responses=BINARY_ANSWER)
def get_calibration(request: Request, service: Stores, job: FoundJob) -> Response:
    """The calibration samples that the job was given."""
    return _send_given(request, service, job, lifecycle.CALIBRATION, "calibration samples")


def _send_given(request: Request, service: Service, job: JobRow, name: str, what: str) -> Response:
    file = results.files_of(service, job).get(name)
    if file is None:
        fix = f"Its `{name.removeprefix('.')}` field says whether a job has any."
        raise KilnError("not_found", f"The job was given no {what}.", fix, status=404)
    return send_download(service, file, request.headers)


@router.get("/files")
def list_files(service: Stores, job: FoundJob) -> list[StoredFile]:
    files = results.downloads(service, job).values()
    return [StoredFile(name=file.name, digest=file.digest, size=file.size) for file in files]


@router.get("/files/{name}", response_class=Response, responses=BINARY_ANSWER)
def get_file(request: Request, service: Stores, job: FoundJob, name: str) -> Response:
    files = results.downloads(service, job)
    if name not in files:
        fix = f"Its files are: {', '.join(files) or 'none'}."
        raise KilnError("not_found", f"The job has no file {name[:100]!r}.", fix, status=404)
    return send_download(service, files[name], request.headers)


@router.get(
    "/bundle", response_class=Response, responses={200: {"content": {"application/zip": _BYTES}}}
)
def get_bundle(service: Stores, job: FoundJob) -> Response:
    """The job's files, report, log, manifest and examples in one zip archive."""
    report = results.report_of(service, job)
    texts = {
        REPORT: report.model_dump_json(indent=2),
        "report.html": results.report_page(service, job, report),
        "log.txt": results.log_of(service, job),
    }
    files = results.downloads(service, job)
    texts |= companions(job.id, report, {name: file.digest for name, file in files.items()})
    members = {name: service.blobs.read(file) for name, file in files.items()}
    members |= {name: iter([text.encode()]) for name, text in texts.items()}
    headers = {"Content-Disposition": f'attachment; filename="{job.id}.zip"'}
    return StreamingResponse(results.zipped(members), headers=headers, media_type="application/zip")
