"""Jobs as the API shows them. This is the service's most frequent read."""

from __future__ import annotations

import asyncio
from typing import cast

from sqlalchemy import bindparam, select

from tensorkiln.contract.job import Job
from tensorkiln_service.jobs.lifecycle import describe
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

_COLUMNS = [
    column for column in JobRow.__table__.columns if column.name not in ("kernels", "words")
]
_BY_ID = select(*_COLUMNS).where(JobRow.id.in_(bindparam("ids", expanding=True)))
Found = dict[str, tuple[str, Job]]


def show(service: Service, job: JobRow) -> Job:
    shown = describe(job)
    if job.status == "queued":
        shown.waiting = service.fleet.obstacle(job)
        shown.waits_for = shown.waiting.detail if shown.waiting else service.fleet.delay(job)
    return shown


class StatusReader:
    """Requests that arrive during one query share the next, so load makes each read cheaper."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._wanted: set[str] = set()
        self._next: asyncio.Task[Found] | None = None
        self._turn = asyncio.Lock()

    async def read(self, identifier: str) -> tuple[str, Job] | None:
        """The job's project, and the job."""
        self._wanted.add(identifier)
        self._next = self._next or asyncio.create_task(self._read_wanted())
        return (await asyncio.shield(self._next)).get(identifier)

    async def _read_wanted(self) -> Found:
        async with self._turn:
            wanted, self._wanted, self._next = self._wanted, set(), None
            if self._service.database.is_sqlite:  # Its reads wait for nothing; a thread costs more.
                return self._query(list(wanted))
            return await asyncio.to_thread(self._query, list(wanted))

    def _query(self, identifiers: list[str]) -> Found:
        with self._service.database.engine.connect() as connection:
            rows = connection.execute(_BY_ID, {"ids": identifiers}).all()
        # A plain row has the same attributes, without the ORM's cost.
        return {row.id: (row.project, show(self._service, cast(JobRow, row))) for row in rows}
