"""What a worker calls while it runs a job. It reaches no blob but that job's."""

from __future__ import annotations

from typing import Annotated, Literal

from anyio import to_thread
from fastapi import APIRouter, Path, Request, Response

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import Claim, Heartbeat, Lease, LookUp, Outcome, Verdict
from tensorkiln.contract.records import TuningRecord
from tensorkiln_service.jobs import leases, results
from tensorkiln_service.jobs.cache import records_for
from tensorkiln_service.jobs.submission import JOB_ID_PATTERN
from tensorkiln_service.routes.context import BINARY, BINARY_BODY, DigestPath, Stores, send_file
from tensorkiln_service.uploads import receive_blob

router = APIRouter(prefix="/v1/leases/{job}", tags=["for workers"])
JobId = Annotated[str, Path(pattern=JOB_ID_PATTERN)]


@router.post("", status_code=201)
def claim_job(service: Stores, job: JobId, claim: Claim) -> Lease:
    return leases.claim(service, job, claim)


@router.get(
    "/{attempt}/files/{name}", response_class=Response, responses={200: {"content": {BINARY: {}}}}
)
def fetch_file(
    service: Stores, job: JobId, attempt: int, name: Literal["model", "inputs", "calibration"]
) -> Response:
    file = results.files_of(service, leases.leased(service, job, attempt)).get(f".{name}")
    if file is None:
        raise KilnError("not_found", f"The job has no {name}.", "See the lease.", status=404)
    return send_file(service, file)


@router.put("/{attempt}/blobs/{digest}", status_code=204, openapi_extra=BINARY_BODY)
async def store_result(
    request: Request, service: Stores, job: JobId, attempt: int, digest: DigestPath
) -> None:
    row = await to_thread.run_sync(leases.leased, service, job, attempt)
    # An accepted job may finish over the quota; the next sweep makes up for it.
    await receive_blob(service, request, row.project, digest, within_quota=False)


@router.post("/{attempt}/records")
def look_up_records(service: Stores, job: JobId, attempt: int, asked: LookUp) -> list[TuningRecord]:
    return records_for(service, leases.leased(service, job, attempt), asked.kernels)


@router.post("/{attempt}/heartbeat")
def heartbeat(service: Stores, job: JobId, attempt: int, beat: Heartbeat) -> Verdict:
    return Verdict(proceed=leases.heartbeat(service, job, attempt, beat))


@router.post("/{attempt}/outcome", status_code=204)
def finish_job(service: Stores, job: JobId, attempt: int, outcome: Outcome) -> None:
    leases.finish(service, job, attempt, outcome)
