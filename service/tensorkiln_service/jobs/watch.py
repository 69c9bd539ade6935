"""Lets requests wait for a job to change, in this process or another."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anyio import to_thread
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from tensorkiln_service.database import Database
from tensorkiln_service.tables import JobRow

_POLL_SECONDS = 0.25


class Watcher:
    """One query covers all waiting requests, however many there are."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[str, set[asyncio.Event]] = {}
        self._versions: dict[str, int | None] = {}
        self.closing = False

    @contextmanager
    def watching(self, job: str) -> Iterator[asyncio.Event]:
        """An event that is set when the job may have changed. Clear it, then read the job."""
        changed = asyncio.Event()
        self._waiters.setdefault(job, set()).add(changed)
        try:
            yield changed
        finally:
            self._waiters[job].discard(changed)
            if not self._waiters[job]:
                del self._waiters[job]
                self._versions.pop(job, None)

    def on_change(self, jobs: list[JobRow]) -> None:
        for job in jobs:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._wake, job.id, job.version)

    def close(self) -> None:
        """Sends everyone away, so that the server can stop."""
        self.closing = True
        for job in self._waiters:
            self._wake(job, -1)

    def _wake(self, job: str, version: int | None) -> None:
        if job in self._waiters:
            self._versions[job] = version
            for changed in self._waiters[job]:
                changed.set()

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if jobs := list(self._waiters):
                with suppress(SQLAlchemyError):
                    versions = await to_thread.run_sync(self._read_versions, jobs)
                    for job in jobs:
                        if self._versions.get(job, -1) != versions.get(job):
                            self._wake(job, versions.get(job))

    def _read_versions(self, jobs: list[str]) -> dict[str, int]:
        with self._database.read() as session:
            rows = session.execute(select(JobRow.id, JobRow.version).where(JobRow.id.in_(jobs)))
            return {row.id: row.version for row in rows}
