"""Wakes workers through Celery. Any message may be lost or doubled; the claim decides."""

from __future__ import annotations

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import select, update

from tensorkiln.contract.job import ACTIVE
from tensorkiln.hosting.broker import LOCAL_SCHEME, TASK, celery_app
from tensorkiln_service.jobs import lifecycle
from tensorkiln_service.jobs.leases import CLAIMABLE
from tensorkiln_service.privacy import shut_others_out
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

log = logging.getLogger(__name__)
_BATCH = 500
# A queue that never empties may still have lost a message.
_OVERDUE_SECONDS = 600


class Dispatcher:
    def __init__(self, service: Service) -> None:
        self._service = service
        url = service.settings.broker
        if url.startswith(LOCAL_SCHEME):
            folder = Path(url.removeprefix(LOCAL_SCHEME))
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            # One that the operator names may be shared with a worker's user on purpose.
            if not service.settings.broker_url:
                shut_others_out(folder)
        self._app = celery_app(url)
        # A request never waits for the broker.
        self._sender = ThreadPoolExecutor(1, "dispatch")
        self._down = threading.Event()
        self._started = time.time()

    def on_change(self, jobs: list[JobRow]) -> None:
        ready = [job.id for job in jobs if job.status == "queued" and job.flight]
        ready += [job.parent for job in jobs if job.parent and job.status not in ACTIVE]
        if ready and not self._down.is_set():
            self._sender.submit(self._wake, ready)

    def _wake(self, identifiers: list[str]) -> None:
        try:
            with self._service.database.read() as session:
                query = select(JobRow).where(JobRow.id.in_(identifiers), *CLAIMABLE)
                jobs = session.scalars(query).all()
            for job in jobs:
                if not self._down.is_set():
                    self._send(job, self._service.fleet.route(job).queues)
        except Exception as error:
            self._down.set()
            log.warning("Cannot wake a worker, and will try again: %s", error)

    def _send(self, job: JobRow, queues: set[str]) -> None:
        for queue in queues:
            self._app.send_task(TASK, args=[job.id], queue=queue, ignore_result=True)

    def resend(self) -> None:
        """Sends queued jobs again to the queues that are empty, which have lost their messages."""
        service, now = self._service, time.time()
        due = JobRow.checked < now - 2 * service.settings.tick_seconds
        query = select(JobRow).where(*CLAIMABLE, due).order_by(JobRow.checked).limit(_BATCH)
        with service.database.read() as session:
            jobs = sorted(session.scalars(query), key=lambda job: job.id)
        if not jobs:
            return
        routes = {job.id: service.fleet.route(job).queues for job in jobs}
        empty = self._empty(set().union(*routes.values()))
        self._down.clear()
        sent = []
        for job in jobs:
            queues = routes[job.id]
            if not queues and self._has_waited_enough(job):
                self._give_up(job)
            elif chosen := queues if job.sent < now - _OVERDUE_SECONDS else queues & empty:
                self._send(job, chosen)
                sent.append(job.id)
        with service.database.write() as session:
            for identifiers, column in ((list(routes), "checked"), (sent, "sent")):
                # Skipping what is locked cannot deadlock; the next round comes back to it.
                free = select(JobRow.id).where(JobRow.id.in_(identifiers))
                rows = update(JobRow).where(JobRow.id.in_(free.with_for_update(skip_locked=True)))
                session.execute(rows.values({column: now}))

    def _empty(self, queues: set[str]) -> set[str]:
        with self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel = connection.default_channel
            return {queue for queue in queues if not channel.queue_declare(queue).message_count}

    def _has_waited_enough(self, job: JobRow) -> bool:
        service = self._service
        if service.embedded and not service.fleet.is_own(job):
            return False  # That is for the service that took the job to say.
        # No worker could come while the service was stopped.
        return time.time() > max(job.sent, self._started) + service.settings.max_queue_seconds

    def _give_up(self, job: JobRow) -> None:
        obstacle = self._service.fleet.obstacle(job)
        with self._service.database.write() as session:
            job = lifecycle.lock(session, job.id)
            if obstacle and job.status == "queued":
                lifecycle.end(session, job, "failed", obstacle)

    def check(self) -> None:
        self._empty({"ready"})

    def close(self) -> None:
        self._sender.shutdown(cancel_futures=True)
        self._app.close()
