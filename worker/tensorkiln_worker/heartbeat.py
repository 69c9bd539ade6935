"""Keeps a lease alive from its own thread, and carries progress, log and records to the service."""

from __future__ import annotations

import logging
import threading
import time

from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import Heartbeat, Lease, Step
from tensorkiln.contract.records import TuningRecord
from tensorkiln_worker.uplink import Uplink, persist

log = logging.getLogger(__name__)
# A job goes on through an outage of the service, but not for ever.
_PATIENCE_SECONDS = 600
_MIN_GAP_SECONDS = 0.2
_MAX_STEPS, _MAX_RECORDS = 50, 200


class Pulse:
    def __init__(self, uplink: Uplink, lease: Lease) -> None:
        self._uplink, self._lease = uplink, lease
        self._turn = threading.Lock()
        self._news, self._closing = threading.Event(), threading.Event()
        self._steps: list[Step] = []
        self._log: list[str] = []
        self._records: list[TuningRecord] = []
        self._trials: dict[tuple[str, str], int] = {}
        self._number = 0
        self._answered = self._counted = time.monotonic()
        self._give_up_at = float("inf")
        self.stage: str | None = None
        # Set once the job is cancelled, or no longer ours.
        self.void = False
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def step(self, step: Step) -> None:
        with self._turn:
            unsent = self._steps
            if len(unsent) >= _MAX_STEPS or [s.stage for s in unsent[-2:]] == [step.stage] * 2:
                unsent.pop()
            unsent.append(step)
        if step.stage != self.stage:
            self._news.set()
        self.stage = step.stage

    def write(self, text: str) -> None:
        with self._turn:
            self._log.append(text)

    def record(self, record: TuningRecord) -> None:
        with self._turn:
            self._records.append(record)
        self._news.set()

    def count_from(self, stored: list[TuningRecord]) -> None:
        """The trials behind these records are not this attempt's."""
        with self._turn:
            self._trials |= {(each.device, each.kernel): each.trials for each in stored}

    def close(self, patience: float | None = None) -> None:
        """Sends what is left. With no `patience`, it waits as long as an outage is borne."""
        if patience is not None:
            self._give_up_at = time.monotonic() + patience
        self._closing.set()
        self._news.set()
        self._thread.join(patience)

    @property
    def in_touch(self) -> bool:
        return time.monotonic() < min(self._answered + _PATIENCE_SECONDS, self._give_up_at)

    def _run(self) -> None:
        try:
            while True:
                self._news.wait(self._lease.interval - _MIN_GAP_SECONDS)
                self._news.clear()
                last = self._closing.is_set()
                self._send(self._collect())
                if last and not self._records:
                    return
                self._closing.wait(_MIN_GAP_SECONDS)
        except KilnError as error:
            log.warning("Lost the lease: %s", error, extra={"job": self._lease.job})
            self.void = True

    def _collect(self) -> Heartbeat:
        now, self._number = time.monotonic(), self._number + 1
        with self._turn:
            beat = Heartbeat(
                number=self._number,
                steps=self._steps,
                log="".join(self._log),
                records=self._records[:_MAX_RECORDS],
                tuning_seconds=now - self._counted if self.stage == "tune" else 0,
                tuning_trials=min(sum(map(self._new_trials, self._records[:_MAX_RECORDS])), 10**6),
            )
            self._steps, self._log, self._counted = [], [], now
            del self._records[:_MAX_RECORDS]
        return beat

    def _new_trials(self, record: TuningRecord) -> int:
        """A record counts all the trials that its kernel has ever had on its device."""
        key = record.device, record.kernel
        before = self._trials.get(key, 0)
        self._trials[key] = max(before, record.trials)
        return self._trials[key] - before

    def _send(self, beat: Heartbeat) -> None:
        if not persist(lambda: self._uplink.heartbeat(self._lease, beat), lambda: self.in_touch):
            self.void = True
        self._answered = time.monotonic()
