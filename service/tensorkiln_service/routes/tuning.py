"""Tuning records. What GET answers, POST takes: that is export and import."""

from __future__ import annotations

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel

from tensorkiln.contract.job import LABEL_PATTERN
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import is_storable
from tensorkiln.contract.records import RECORD_FORMAT, TuningRecord
from tensorkiln_service.jobs.submission import JOB_ID_PATTERN
from tensorkiln_service.records import SHARED, ListedRecord, Selection
from tensorkiln_service.routes.context import (
    Project,
    Projects,
    Stores,
    find_job,
    require_admin,
    service_of,
)

router = APIRouter(prefix="/v1/tuning", tags=["tuning"])
Filter = Annotated[str | None, Query(pattern=LABEL_PATTERN)]


class Count(BaseModel):
    records: int


def _selection(
    request: Request,
    project: Projects,
    target: Filter = None,
    toolchain: Filter = None,
    device: Filter = None,
    kernel: Filter = None,
    search: Annotated[
        str | None,
        Query(pattern=LABEL_PATTERN, description="Words of its kernel, model, shapes or hardware"),
    ] = None,
    job: Annotated[
        str | None,
        Query(pattern=JOB_ID_PATTERN, description="Those that it tuned, and those of its kernels"),
    ] = None,
    older_than_days: Annotated[float | None, Query(ge=0, le=1e6)] = None,
    shared: Annotated[bool, Query(description="The records that all projects use")] = False,
) -> Selection:
    if shared and request.method != "GET":
        require_admin(request)
    before = None if older_than_days is None else time.time() - older_than_days * 86400
    kernels = service_of(request).records.kernels_of(find_job(request, job)) if job else None
    owner = SHARED if shared else project
    return Selection(owner, target, toolchain, device, before, kernel, search, kernels)


Selected = Annotated[Selection, Depends(_selection)]
Limit = Annotated[int, Query(ge=1, le=10_000)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]


@router.get("")
def list_records(
    service: Stores, selection: Selected, limit: Limit = 1000, offset: Offset = 0
) -> list[TuningRecord]:
    return list(service.records.page(selection, limit, offset))


@router.get("/origins")
def list_record_origins(
    service: Stores, selection: Selected, limit: Limit = 1000, offset: Offset = 0
) -> list[ListedRecord]:
    """The same records, each with its project and the job that tuned it."""
    return service.records.page(selection, limit, offset)


@router.post("")
def import_records(service: Stores, project: Project, records: list[TuningRecord]) -> Count:
    """Counts those kept: a record replaces a stored one only if it is faster."""
    for index, record in enumerate(records):
        if not is_storable(record):
            detail = f"Record {index} is not a tuning record of format {RECORD_FORMAT}."
            raise KilnError("invalid_request", detail, "Send what GET /v1/tuning answers.")
        if fault := record.fault():
            detail = f"Record {index}, of kernel {record.kernel}, cannot be used: {fault}."
            fix = "Leave that record out, or export it again from the service that tuned it."
            raise KilnError("invalid_request", detail, fix)
    return Count(records=service.records.put(project, records))


@router.delete("")
def prune_records(service: Stores, selection: Selected) -> Count:
    """With no filter, removes all of the project's records."""
    return Count(records=service.records.prune(selection))


@router.post("/share")
def share_records(request: Request, service: Stores, selection: Selected) -> Count:
    """For admins: copies a project's records to where every project's builds read them."""
    require_admin(request)
    return Count(records=service.records.share(selection))
