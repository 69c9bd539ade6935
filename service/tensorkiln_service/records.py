"""The tuning records of each project: in the database, or in Redis with the database's copy."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from sqlalchemy import ColumnElement, delete, select

from tensorkiln.contract.protocol import best_records
from tensorkiln.contract.records import TuningRecord
from tensorkiln_service.database import Database
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import RecordRow

# The project whose records every project reads. No token can have this name.
SHARED = "*"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    project: str
    target: str | None = None
    toolchain: str | None = None
    device: str | None = None
    updated_before: float | None = None
    kernel: str | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        names = ("project", "target", "toolchain", "device", "kernel")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        conditions = [getattr(RecordRow, name) == value for name, value in given.items()]
        if self.updated_before is not None:
            conditions.append(RecordRow.updated < self.updated_before)
        return conditions


class RecordStore(Protocol):
    def put(self, project: str, records: Sequence[TuningRecord]) -> int:
        """Keeps those that are new or supersede the stored one, and returns how many."""

    def find(self, project: str, target: str, toolchain: str) -> list[TuningRecord]: ...

    def page(
        self, selection: Selection, limit: int | None = None, offset: int = 0
    ) -> list[TuningRecord]: ...

    def prune(self, selection: Selection) -> int: ...

    def check(self) -> None:
        """Raises if the store cannot be reached."""


def applicable(store: RecordStore, project: str, target: str, toolchain: str) -> list[TuningRecord]:
    """A project's own records and the shared ones."""
    own, shared = (store.find(owner, target, toolchain) for owner in (project, SHARED))
    return best_records(own + shared)


class DatabaseRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, project: str, records: Sequence[TuningRecord]) -> int:
        kept = 0
        with self._database.write() as session:
            # In one order, so that two transactions cannot each hold a row that the other needs.
            for record in sorted(records, key=lambda record: tuple(_key(record).values())):
                key, document = {"project": project, **_key(record)}, record.model_dump(mode="json")
                new = self._database.upsert(RecordRow).values(
                    **key, record=document, updated=time.time()
                )
                if session.scalar(new.on_conflict_do_nothing().returning(RecordRow.updated)):
                    kept += 1
                    continue
                row = session.get_one(RecordRow, key, with_for_update=True)
                if record.supersedes(TuningRecord.model_validate(row.record)):
                    row.record, row.updated = document, time.time()
                    kept += 1
        return kept

    def find(self, project: str, target: str, toolchain: str) -> list[TuningRecord]:
        return self.page(Selection(project, target, toolchain))

    def page(
        self, selection: Selection, limit: int | None = None, offset: int = 0
    ) -> list[TuningRecord]:
        query = select(RecordRow.record).where(*selection.conditions())
        query = query.order_by(*RecordRow.__table__.primary_key).limit(limit).offset(offset)
        with self._database.read() as session:
            return [TuningRecord.model_validate(record) for record in session.scalars(query)]

    def prune(self, selection: Selection) -> int:
        with self._database.write() as session:
            removal = delete(RecordRow).where(*selection.conditions())
            return len(session.scalars(removal.returning(RecordRow.kernel)).all())

    def check(self) -> None:
        pass


class RedisRecords(DatabaseRecords):
    """One hash for each project, target and toolchain. Builds read it; it may be lost at any time.

    A hash and the database are merged, both ways, when the hash lacks its mark (Redis was wiped),
    and again every minute (a write may have missed Redis while it was down).
    """

    _MERGE_SECONDS = 60

    def __init__(self, database: Database, url: str) -> None:
        super().__init__(database)
        self._redis: Any = redis.Redis.from_url(
            url, socket_timeout=2, socket_connect_timeout=1, retry=Retry(NoBackoff(), 1)
        )
        self._merged: dict[str, float] = {}

    def put(self, project: str, records: Sequence[TuningRecord]) -> int:
        kept = super().put(project, records)
        groups: dict[str, list[TuningRecord]] = {}
        for record in records:
            groups.setdefault(_hash(project, record.target, record.toolchain), []).append(record)
        try:
            for name, group in groups.items():
                self._store(name, group)
        except redis.RedisError as error:
            self._merged.clear()
            log.warning("Redis missed tuning records, which the database keeps: %s", error)
        return kept

    def find(self, project: str, target: str, toolchain: str) -> list[TuningRecord]:
        name = _hash(project, target, toolchain)
        try:
            fields = self._redis.hgetall(name)
            marked = fields.pop(b"merged", None)
            found = [TuningRecord.model_validate_json(value) for value in fields.values()]
            if marked and time.time() < self._merged.get(name, 0) + self._MERGE_SECONDS:
                return found
            durable = super().find(project, target, toolchain)
            known = {record.model_dump_json() for record in durable}
            if news := [record for record in found if record.model_dump_json() not in known]:
                super().put(project, news)
            self._store(name, durable)
            self._redis.hset(name, "merged", 1)
            self._merged[name] = time.time()
            return best_records(durable + found)
        except redis.RedisError:
            return super().find(project, target, toolchain)

    def prune(self, selection: Selection) -> int:
        # Redis first: what stayed there would come back at the next merge.
        removal = self._redis.pipeline()
        for record in self.page(selection):
            removal.hdel(_hash(selection.project, record.target, record.toolchain), _field(record))
        removal.execute()
        return super().prune(selection)

    def check(self) -> None:
        self._redis.ping()

    def _store(self, name: str, records: list[TuningRecord]) -> None:
        def keep_best(pipe: Any) -> None:
            values = pipe.hmget(name, [_field(record) for record in records])
            stored = [TuningRecord.model_validate_json(value) for value in values if value]
            best = best_records(stored + records)
            pipe.multi()
            pipe.hset(name, mapping={_field(record): record.model_dump_json() for record in best})

        if records:
            self._redis.transaction(keep_best, name)


def _key(record: TuningRecord) -> dict[str, str]:
    return {name: getattr(record, name) for name in ("target", "toolchain", "kernel", "device")}


def _hash(project: str, target: str, toolchain: str) -> str:
    return f"tensorkiln:records:1:{json.dumps([project, target, toolchain])}"


def _field(record: TuningRecord) -> str:
    return json.dumps([record.kernel, record.device])


def open_records(settings: Settings, database: Database) -> RecordStore:
    if settings.tuning_url:
        return RedisRecords(database, settings.tuning_url)
    return DatabaseRecords(database)
