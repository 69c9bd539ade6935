"""Prometheus metrics, and the log line for each job that ends."""

from __future__ import annotations

import logging
from collections import Counter as Tally
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from sqlalchemy import func, select

from tensorkiln.contract.job import ACTIVE
from tensorkiln_service.state import Service
from tensorkiln_service.tables import JobRow

log = logging.getLogger(__name__)
_JOB_BUCKETS = (0.1, 0.5, 1, 2, 5, 15, 60, 300, 1800, 7200)


class Metrics:
    """Counters and histograms are this process's; gauges are the whole service's."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "tensorkiln", "registry": self._registry}
        self.requests = Histogram(
            "request_seconds", "Until an answer starts", ["method", "route", "status"], **own
        )
        self._ended = Counter("jobs_ended", "Jobs that ended", ["status", "cached"], **own)
        self._waits = Histogram("job_wait_seconds", "Until a claim", buckets=_JOB_BUCKETS, **own)
        self._runs = Histogram("job_run_seconds", "From the claim", buckets=_JOB_BUCKETS, **own)
        self._jobs = Gauge("jobs", "Jobs in hand", ["status"], **own)
        self._workers = Gauge("workers", "Connected workers", ["state"], **own)
        self._stored = Gauge("stored_bytes", "In blobs", **own)

    def on_change(self, jobs: list[JobRow]) -> None:
        for job in jobs:
            if job.finished is None or job.kind != "build":
                continue
            self._ended.labels(job.status, str(job.cached).lower()).inc()
            if job.started:
                self._waits.observe(job.started - job.created)
                self._runs.observe(job.finished - job.started)
            fields = {"job": job.id, "project": job.project}
            log.info(f"Job {job.status}. {job.message}".strip(), extra=fields)

    def render(self, service: Service) -> bytes:
        with service.database.read() as session:
            for status in ACTIVE:
                count = session.scalar(select(func.count()).where(JobRow.status == status))
                self._jobs.labels(status).set(count or 0)
        states = Tally(worker.state for worker in service.fleet.statuses())
        for state in ("starting", "ready", "draining"):
            self._workers.labels(state).set(states[state])
        self._stored.set(service.blobs.total_bytes())
        return generate_latest(self._registry)
