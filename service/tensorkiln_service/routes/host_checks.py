"""What hosts say of a job's library."""

from __future__ import annotations

from datetime import UTC, datetime

from fastapi import APIRouter, Request
from sqlalchemy import Select, select

from tensorkiln.contract.host_check import HostCheck, ReceivedCheck
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import LIBRARY
from tensorkiln_service.jobs import lifecycle, results
from tensorkiln_service.routes.context import FoundJob, Stores, caller_of
from tensorkiln_service.tables import HostCheckRow

router = APIRouter(prefix="/v1/jobs/{id}/checks", tags=["results"])
_MOST_HOSTS = 100


@router.post("", status_code=201)
def attach_check(
    request: Request, service: Stores, job: FoundJob, check: HostCheck
) -> ReceivedCheck:
    """An outcome of `tensorkiln verify`. It replaces that host's last, and a job keeps 100."""
    library = results.downloads(service, job).get(LIBRARY)
    if library is None or library.digest != check.library:
        detail = f"The job's library is not the one that was checked, {check.library}."
        fix = "`tensorkiln inspect LIBRARY --server` finds the jobs that built a library."
        raise KilnError("other_library", detail, fix, status=409)
    now, token = datetime.now(UTC), caller_of(request).token
    received = ReceivedCheck(**check.model_dump(), received=now, token=token)
    with service.database.write() as session:
        lifecycle.lock(session, job.id)
        session.merge(
            HostCheckRow(
                job=job.id,
                host=check.host,
                device=check.device,
                received=now.timestamp(),
                outcome=received.model_dump(mode="json"),
            )
        )
        session.flush()
        for row in session.scalars(_newest_first(job.id).offset(_MOST_HOSTS)).all():
            session.delete(row)
    return received


@router.get("")
def list_checks(service: Stores, job: FoundJob) -> list[ReceivedCheck]:
    """Newest first. Each is that host's own word."""
    with service.database.read() as session:
        rows = session.scalars(_newest_first(job.id)).all()
    return [ReceivedCheck.model_validate(row.outcome) for row in rows]


def _newest_first(job: str) -> Select[HostCheckRow]:
    rows = select(HostCheckRow).where(HostCheckRow.job == job)
    return rows.order_by(HostCheckRow.received.desc())
