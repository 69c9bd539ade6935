"""Whether the stores and the local workers can serve a job now."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from sqlalchemy import select

from tensorkiln.contract.problem import KilnError
from tensorkiln_service.jobs.dispatch import Dispatcher
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 3


class Readiness:
    """Requests share each probe that is under way, so a stalled store holds only one thread."""

    def __init__(self, service: Service, dispatcher: Dispatcher) -> None:
        self._service = service
        self._probes: dict[str, Callable[[], None]] = {
            "database": self._check_database,
            "blobs": service.blobs.storage.check,
            "broker": dispatcher.check,
            "tuning": service.records.check,
            "local_workers": self._check_local_workers,
        }
        self._under_way: dict[str, asyncio.Future[str | None]] = {}

    async def faults(self) -> dict[str, str | None]:
        """For each dependency None, or its fault in a word. It is public, so names no host."""
        for name in self._probes:
            if name not in self._under_way or self._under_way[name].done():
                found: Future[str | None] = Future()
                threading.Thread(target=self._probe, args=(name, found), daemon=True).start()
                self._under_way[name] = asyncio.wrap_future(found)
        probes = dict(self._under_way)
        await asyncio.wait(probes.values(), timeout=_PATIENCE_SECONDS)
        return {name: each.result() if each.done() else "silent" for name, each in probes.items()}

    def _probe(self, name: str, found: Future[str | None]) -> None:
        try:
            self._probes[name]()
        except Exception as error:
            level = logging.DEBUG if name == "local_workers" else logging.WARNING
            log.log(level, "Not ready: %s: %s", name, error)
            found.set_result(error.problem.code if isinstance(error, KilnError) else "unavailable")
        else:
            found.set_result(None)

    def _check_database(self) -> None:
        with self._service.database.read() as session:
            session.execute(select(JobRow.id).limit(1))

    def _check_local_workers(self) -> None:
        service = self._service
        if service.settings.workers:
            ready = {m.worker.id for m in service.fleet.members() if m.worker.state == "ready"}
            if len(ready & service.local_workers) < service.settings.workers:
                raise RuntimeError("not all are ready")
