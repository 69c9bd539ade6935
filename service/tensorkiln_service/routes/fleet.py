"""Targets and workers."""

from __future__ import annotations

from fastapi import APIRouter

from tensorkiln.contract.job import Worker, WorkerId, WorkerStatus
from tensorkiln.contract.protocol import Welcome
from tensorkiln.hosting.broker import LOCAL_SCHEME
from tensorkiln.targets import TargetEntry, catalogue
from tensorkiln_service.routes.context import Stores

router = APIRouter(prefix="/v1")


@router.get("/targets", tags=["fleet"])
def list_targets(service: Stores) -> list[TargetEntry]:
    return catalogue(service.fleet.hardware())


@router.get("/workers", tags=["fleet"])
def list_workers(service: Stores) -> list[WorkerStatus]:
    return service.fleet.statuses()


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
