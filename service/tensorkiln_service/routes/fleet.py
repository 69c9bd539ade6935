"""Targets, workers and projects."""

from __future__ import annotations

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, Request
from sqlalchemy import select, union

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.job import Worker, WorkerId, WorkerStatus
from tensorkiln.contract.protocol import Welcome
from tensorkiln.contract.spec import Spec
from tensorkiln.hosting.broker import LOCAL_SCHEME
from tensorkiln.targets import TargetEntry, catalogue
from tensorkiln_service.jobs import submission
from tensorkiln_service.records import SHARED
from tensorkiln_service.routes.context import Stores, await_local_workers, caller_of
from tensorkiln_service.tables import JobRow, RecordRow, TokenRow

router = APIRouter(prefix="/v1")


@router.get("/targets", tags=["fleet"])
def list_targets(service: Stores) -> list[TargetEntry]:
    return catalogue(service.fleet.hardware())


@router.post("/targets/resolve", tags=["fleet"])
async def resolve_target(service: Stores, spec: Spec) -> Target:
    """What a job with this spec would be built for, or why it would be refused."""
    await await_local_workers(service)
    return (await to_thread.run_sync(submission.check_spec, service, spec))[0]


@router.get("/workers", tags=["fleet"])
def list_workers(
    service: Stores,
    lost: Annotated[
        bool, Query(description="Also those that fell silent in the last hour")
    ] = False,
) -> list[WorkerStatus]:
    return service.fleet.statuses(with_lost=lost)


@router.get("/projects", tags=["fleet"])
def list_projects(request: Request, service: Stores) -> list[str]:
    """Your own project. An admin gets all that have a token, a job or a tuning record."""
    caller = caller_of(request)
    if caller.role != "admin":
        return [caller.project]
    query = union(*(select(table.project).distinct() for table in (TokenRow, JobRow, RecordRow)))
    with service.database.read() as session:
        return sorted({caller.project, *session.scalars(query)} - {SHARED})


@router.post("/workers/register", tags=["for workers"])
def register_worker(service: Stores, worker: Worker) -> Welcome:
    member, broker = service.fleet.register(worker), service.settings.broker
    service.unheard.discard(worker.id)
    return Welcome(
        queues={lane: member.queue(lane) for lane in worker.lanes},
        interval=service.settings.lease_seconds / 4,
        local_broker=broker if broker.startswith(LOCAL_SCHEME) else None,
        stored_paths=[str(path) for path in service.stored_paths()],
    )


@router.delete("/workers/{id}", status_code=204, tags=["for workers"])
def remove_worker(service: Stores, id: WorkerId) -> None:
    service.fleet.remove(id)
