"""Tuning records in Redis, beside the database's durable copy."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tensorkiln.contract.protocol import best_records
from tensorkiln.contract.records import TuningRecord
from tensorkiln_service.database import Database
from tensorkiln_service.records import ListedRecord, Records

log = logging.getLogger(__name__)


class RedisRecords(Records):
    """For each project, target and toolchain: a hash by kernel and device, and a set of devices.

    Redis may be wiped, or miss a write while it is down. So a look-up reads its kernels from both
    stores, and gives each what only the other has.
    """

    def __init__(self, database: Database, url: str) -> None:
        super().__init__(database)
        self._redis: Any = redis.Redis.from_url(
            url, socket_timeout=2, socket_connect_timeout=1, retry=Retry(NoBackoff(), 1)
        )

    def put(self, project: str, records: Sequence[TuningRecord], job: str | None = None) -> int:
        kept = super().put(project, records, job)
        groups: dict[str, list[TuningRecord]] = {}
        for record in records:
            groups.setdefault(_hash(project, record.target, record.toolchain), []).append(record)
        try:
            for name, group in groups.items():
                self._store(name, group)
        except redis.RedisError as error:
            log.warning("Redis missed tuning records, which the database keeps: %s", error)
        return kept

    def find(
        self, project: str, target: str, toolchain: str, kernels: Sequence[str]
    ) -> list[TuningRecord]:
        name = _hash(project, target, toolchain)
        durable, cached = super().find(project, target, toolchain, kernels), []
        with suppress(redis.RedisError):
            devices = self._devices(name)
            cached = _read(self._redis, name, [_field(k, d) for k in kernels for d in devices])
            self._store(name, _lacking(cached, durable))
        if news := _lacking(durable, cached):
            super().put(project, news)
        return best_records(durable + cached)

    def remove(self, records: Sequence[ListedRecord]) -> int:
        # Redis first: what stayed there would come back at the next look-up.
        removal = self._redis.pipeline()
        for record in records:
            name = _hash(record.project, record.target, record.toolchain)
            removal.hdel(name, _field(record.kernel, record.device))
        removal.execute()
        return super().remove(records)

    def check(self) -> None:
        self._redis.ping()

    def _devices(self, name: str) -> set[str]:
        """The set is made again from the hash, if Redis has only that."""
        if known := self._redis.smembers(f"{name}:devices"):
            return {device.decode() for device in known}
        fields = (field for field, _ in self._redis.hscan_iter(name, "\\[*", count=5000))
        if devices := {json.loads(field)[1] for field in fields}:
            self._redis.sadd(f"{name}:devices", *devices)
        return devices

    def _store(self, name: str, records: list[TuningRecord]) -> None:
        def keep_best(pipe: Any) -> None:
            stored = _read(pipe, name, [_field(each.kernel, each.device) for each in records])
            best = best_records(stored + records)
            pipe.multi()
            pipe.hset(name, mapping={_field(r.kernel, r.device): r.model_dump_json() for r in best})
            pipe.sadd(f"{name}:devices", *devices)

        if records:
            devices = self._devices(name) | {record.device for record in records}
            self._redis.transaction(keep_best, name)


def _read(connection: Any, name: str, fields: list[str]) -> list[TuningRecord]:
    values = connection.hmget(name, fields) if fields else []
    return [TuningRecord.model_validate_json(value) for value in values if value]


def _lacking(held: list[TuningRecord], offered: list[TuningRecord]) -> list[TuningRecord]:
    """Those of the offered records that a store which has `held` would keep."""
    known = {(record.kernel, record.device): record for record in held}
    rivals = ((record, known.get((record.kernel, record.device))) for record in offered)
    return [record for record, rival in rivals if rival is None or record.supersedes(rival)]


def _hash(project: str, target: str, toolchain: str) -> str:
    return f"tensorkiln:records:1:{json.dumps([project, target, toolchain])}"


def _field(kernel: str, device: str) -> str:
    return json.dumps([kernel, device])
