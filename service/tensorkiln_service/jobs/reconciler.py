"""Mends what crashes leave: expired leases, missed deadlines, lost messages, unused files."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from sqlalchemy import select

from tensorkiln.contract.protocol import deadline_exceeded
from tensorkiln_service import webhooks
from tensorkiln_service.jobs import leases, lifecycle, retention
from tensorkiln_service.jobs.dispatch import Dispatcher
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

log = logging.getLogger(__name__)


class Reconciler:
    """Every API process runs one. Each step is safe beside the others'."""

    def __init__(self, service: Service, dispatcher: Dispatcher) -> None:
        self._service = service
        self._stopping = threading.Event()
        self._listening_since = self._last_round = time.time()
        settings = service.settings
        sweep_seconds = min(60, max(settings.blob_grace_seconds, settings.tick_seconds))
        duties = {
            "leases": (self._expire_leases, settings.tick_seconds),
            "queues": (dispatcher.resend, settings.tick_seconds),
            "retention": (lambda: retention.sweep(service), sweep_seconds),
        }
        if settings.webhook_hosts:
            duties["webhooks"] = (lambda: webhooks.deliver_due(service), settings.tick_seconds)
        self._threads = [
            threading.Thread(target=self._repeat, args=duty, name=name, daemon=True)
            for name, duty in duties.items()
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(5)

    def _repeat(self, duty: Callable[[], None], seconds: float) -> None:
        failing = False
        while not self._stopping.wait(seconds):
            try:
                duty()
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("Cannot reconcile %s: %s", threading.current_thread().name, error)
                failing = True

    def _expire_leases(self) -> None:
        settings, now = self._service.settings, time.time()
        if now > self._last_round + settings.lease_seconds / 2:
            # The service or its database was away, and workers could not renew their leases.
            self._listening_since = now
        late = (JobRow.lease_ends < now) | (JobRow.deadline < now - settings.lease_seconds)
        query = select(JobRow).where(JobRow.status == "running", late)
        with self._service.database.write() as session:
            jobs = session.scalars(query.with_for_update(skip_locked=True)).all()
            for job in jobs if now > self._listening_since + settings.lease_seconds else ():
                if (job.lease_ends or 0) < now:
                    cause = leases.worker_lost(job).problem
                    lifecycle.interrupt(session, job, cause, settings.max_attempts)
                else:
                    lifecycle.end(session, job, "failed", deadline_exceeded(job.stage).problem)
        self._last_round = now
