"""The connected workers, and which of them may take a job."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import delete, select

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.job import Lane, Worker, WorkerStatus
from tensorkiln.contract.problem import KilnError, Problem
from tensorkiln.contract.spec import Spec
from tensorkiln.targets import can_build, can_run
from tensorkiln_service.database import Database
from tensorkiln_service.problems import unreachable
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import JobRow, WorkerRow

_HOW_TO_START = (
    "`tensorkiln worker` needs the service's address in TENSORKILN_SERVER and, if it has tokens, "
    "one of the worker role in TENSORKILN_TOKEN."
)


def digest_of(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


class Member:
    def __init__(self, document: dict[str, Any], seen: float) -> None:
        self.document, self.seen = document, seen
        self.worker = Worker.model_validate(document)
        self.toolchain = digest_of(self.worker.toolchain)
        self.has_torch = "torch" in self.worker.toolchain
        # Workers that can take the same jobs share their queues.
        self.pool = digest_of([self.worker.hardware.model_dump(), self.has_torch])[:16]

    def queue(self, lane: Lane) -> str:
        return f"{lane}-{self.pool}"


@dataclass(frozen=True)
class Route:
    lane: Lane
    members: list[Member]
    on_target: bool
    any_lane: bool = False

    @property
    def queues(self) -> set[str]:
        if self.any_lane:
            return {member.queue(lane) for member in self.members for lane in member.worker.lanes}
        return {member.queue(self.lane) for member in self.members}


class Fleet:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        self._silence_seconds = settings.lease_seconds
        self._refresh_seconds = settings.tick_seconds
        self._members: dict[str, Member] = {}
        # For each worker, the lane of each job that it has in hand.
        self._in_hand: dict[str, list[Lane]] = {}
        self._lock, self._patience = threading.RLock(), settings.store_timeout_seconds
        self._read_at = -float("inf")
        # In an embedded service: the digests of the files that its own user has submitted to it.
        self.own_files: set[str] = set()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Its holder may be waiting for the database, and those behind it must not add up."""
        if not self._lock.acquire(timeout=self._patience):
            raise unreachable("The database")
        try:
            yield
        finally:
            self._lock.release()

    def register(self, worker: Worker) -> Member:
        row: dict[str, Any] = {"worker": worker.model_dump(mode="json"), "seen": time.time()}
        with self._database.write() as session:
            new = self._database.upsert(WorkerRow).values(id=worker.id, **row)
            session.execute(new.on_conflict_do_update(index_elements=["id"], set_=row))
        with self._turn():
            member = self._member(worker.id, row["worker"], row["seen"])
            # A new dict, because other threads may be going through the old one.
            self._members = self._members | {worker.id: member}
        return member

    def _member(self, identifier: str, document: dict[str, Any], seen: float) -> Member:
        """A worker registers every few seconds, and mostly has nothing new to say."""
        known = self._members.get(identifier)
        if known is None or known.document != document:
            return Member(document, seen)
        known.seen = seen
        return known

    def remove(self, identifier: str) -> None:
        with self._database.write() as session:
            session.execute(delete(WorkerRow).where(WorkerRow.id == identifier))
        self.refresh()

    def forget_silent(self) -> None:
        with self._database.write() as session:
            session.execute(delete(WorkerRow).where(WorkerRow.seen < time.time() - 3600))

    def refresh(self) -> None:
        live = select(WorkerRow.id, WorkerRow.worker, WorkerRow.seen).order_by(WorkerRow.id)
        live = live.where(WorkerRow.seen > time.time() - self._silence_seconds)
        running = select(JobRow.worker, JobRow.lane).where(JobRow.status == "running")
        in_hand: dict[Any, list[Any]] = {}
        with self._turn(), self._database.read() as session:
            self._members = {row.id: self._member(*row) for row in session.execute(live)}
            for worker, lane in session.execute(running):
                in_hand.setdefault(worker, []).append(lane or "build")
            self._in_hand = in_hand
        self._read_at = time.monotonic()

    def members(self) -> list[Member]:
        """Those that take jobs."""
        with self._turn():
            if time.monotonic() > self._read_at + self._refresh_seconds:
                self.refresh()
        return [member for member in self._members.values() if member.worker.state != "draining"]

    def hardware(self) -> list[Hardware]:
        """One of each kind."""
        return list({member.pool: member.worker.hardware for member in self.members()}.values())

    def statuses(self, *, with_lost: bool = False) -> list[WorkerStatus]:
        self.refresh()
        members = dict(self._members)
        if with_lost:
            with self._database.read() as session:
                for row in session.scalars(select(WorkerRow).order_by(WorkerRow.id)):
                    members[row.id] = members.get(row.id) or Member(row.worker, row.seen)
        # A worker registers four times in that silence.
        overdue = time.time() - 0.4 * self._silence_seconds
        return [
            WorkerStatus(
                **dict(member.worker),
                seen=datetime.fromtimestamp(member.seen, UTC),
                running=len(self._in_hand.get(identifier, ())),
                busy_lanes=sorted(set(self._in_hand.get(identifier, ()))),
                in_touch=member.seen > overdue,
            )
            for identifier, member in members.items()
        ]

    def is_own(self, job: JobRow) -> bool:
        files = (job.model, job.inputs, job.calibration)
        return all(digest in self.own_files for digest in files if digest)

    def route(self, job: JobRow) -> Route:
        """Tuning and verification go to the target's hardware if any is here; the rest anywhere."""
        spec, members = Spec.model_validate(job.spec), self.members()
        members = [member for member in members if member.has_torch or not job.needs_torch]
        if not self.is_own(job):
            members = [member for member in members if not member.worker.own_files_only]
        tunes = spec.tuning.mode == "tune" and not awaits_parts(job)
        lane: Lane = "tune" if tunes else "build"
        if job.kind == "inspect":  # It is brief, and someone is waiting.
            return Route(lane, members, on_target=False, any_lane=True)
        if job.provisional:
            return Route(lane, _in_lane(members, lane), on_target=False)
        target = Target.model_validate(job.target)
        builders = _fit(members, can_build, target)
        if tunes or spec.verify != "off":
            matching = _fit(builders, can_run, target)
            if matching or spec.verify == "require":
                return Route(lane, _in_lane(matching, lane), on_target=True)
        return Route("build", _in_lane(builders, "build"), on_target=False)

    def obstacle(self, job: JobRow) -> Problem | None:
        """Why no worker can take this job, if so."""
        route = self.route(job)
        if route.members:
            return None
        if job.needs_torch and not any(member.has_torch for member in self.members()):
            detail = "No connected worker has PyTorch, which this model needs."
            fix = "Start a worker that has the `torch` extra."
        elif route.on_target and self.members():
            detail = f"No worker with a {route.lane} lane can run {job.target['name']}."
            fix = "Start a worker on that hardware"
            fix += ', or set "verify" to "auto".' if job.spec["verify"] == "require" else "."
        else:
            detail = f"No worker with a {route.lane} lane and the target's tools is connected."
            fix = "Start a worker, or the service with --workers 1."
        return KilnError("no_worker", detail, f"{fix} {_HOW_TO_START}", status=503).problem

    def delay(self, job: JobRow) -> str:
        """What a queued job waits for, if there is no obstacle."""
        if job.flight is None:
            return "An identical job is building it."
        if awaits_parts(job):
            return f"It is built once {job.parts} workers have tuned their shares."
        route = self.route(job)
        ready = [member.worker for member in route.members if member.worker.state == "ready"]
        if not ready:
            return "Its worker is starting."
        if all(route.lane in self._in_hand.get(worker.id, ()) for worker in ready):
            who = ready[0].name if len(ready) == 1 else f"all {len(ready)} workers that can take it"
            return f"The {route.lane} lane is busy on {who}."
        return "Waiting for a worker to take it."


def awaits_parts(job: JobRow) -> bool:
    """Whether other jobs tune for this one, which then only builds."""
    return job.parts > 1 and not job.parent


def _fit(
    members: list[Member], test: Callable[[Target, Hardware], bool], target: Target
) -> list[Member]:
    pools = {member.pool: member.worker.hardware for member in members}
    fit = {pool for pool, hardware in pools.items() if test(target, hardware)}
    return [member for member in members if member.pool in fit]


def _in_lane(members: list[Member], lane: Lane) -> list[Member]:
    return [member for member in members if lane in member.worker.lanes]
