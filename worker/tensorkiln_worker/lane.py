"""A lane: one process, which runs a Celery worker on one queue and takes one job at a time."""

from __future__ import annotations

import logging
import os
import signal
import time

from tensorkiln.contract.problem import KilnError
from tensorkiln.hosting.broker import TASK, celery_app
from tensorkiln_worker.attempt import Attempt, Slot
from tensorkiln_worker.sandbox import linux
from tensorkiln_worker.uplink import Uplink

log = logging.getLogger(__name__)


class _Lane:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._uplink = Uplink(slot.settings)
        self._busy = False

    def stop(self, stop_signal: int, _: object) -> None:
        """SIGTERM lets the job in hand end, if it can in time. SIGINT gives it back at once."""
        grace = self._slot.settings.drain_seconds if stop_signal == signal.SIGTERM else 0
        self._slot.release_at = min(self._slot.release_at, time.monotonic() + grace)
        if not self._busy:
            os._exit(0)

    def run_job(self, job: str) -> None:
        self._busy = True
        try:
            self._attempt(job)
        finally:
            self._busy = False
            if self._slot.release_at < float("inf"):
                os._exit(0)

    def _attempt(self, job: str) -> None:
        try:
            lease = self._uplink.claim(job, self._slot.lane)
        except KilnError as error:
            # A job that is still queued will be sent again.
            level = logging.DEBUG if error.problem.code == "lease_refused" else logging.WARNING
            log.log(level, "Not claimed: %s", error.problem.detail, extra={"job": job})
            return
        Attempt(self._slot, self._uplink, lease).run()


def run_lane(slot: Slot, broker: str, queue: str, worker_pid: int) -> None:
    linux.name_process(f"kiln-{slot.lane}")
    linux.die_with_parent(worker_pid)
    lane = _Lane(slot)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lane.stop)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    app = celery_app(broker)
    app.conf.task_default_queue = queue

    @app.task(name=TASK)
    def run_job(job: str) -> None:
        lane.run_job(job)

    # The solo pool runs a task in the consumer's own thread, so a busy lane takes no message.
    app.WorkController(
        hostname=f"{slot.lane}@{slot.worker.id}",
        pool_cls="solo",
        concurrency=1,
        without_heartbeat=True,
        without_mingle=True,
        without_gossip=True,
    ).start()
