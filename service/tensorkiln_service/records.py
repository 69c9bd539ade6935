"""The tuning records of each project, in the database."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pydantic import Field
from sqlalchemy import ColumnElement, Select, delete, select, tuple_

from tensorkiln.contract.protocol import best_records
from tensorkiln.contract.records import TuningRecord
from tensorkiln_service.database import Database
from tensorkiln_service.search import holds, record_words
from tensorkiln_service.tables import JobRow, RecordRow

# The project whose records every project reads. No token can have this name.
SHARED = "*"
_BATCH = 500
_KEY = ("target", "toolchain", "kernel", "device")
_PRIMARY_KEY = tuple(RecordRow.__table__.primary_key)
Item = TypeVar("Item")


class ListedRecord(TuningRecord):
    """A tuning record, with where this service has it from."""

    project: str = Field(description="`*` for one that all projects use")
    job: str | None = Field(description="The job that tuned it; null if it was imported")


class JobKernels(NamedTuple):
    """The kernels that a job built or tuned."""

    target: str
    # None until a worker has claimed the job.
    toolchain: str | None
    keys: Collection[str]


@dataclass(frozen=True)
class Selection:
    # None is every project's own records.
    project: str | None
    target: str | None = None
    toolchain: str | None = None
    device: str | None = None
    updated_before: float | None = None
    kernel: str | None = None
    search: str | None = None
    job: JobKernels | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        given = {name: getattr(self, name) for name in _KEY if getattr(self, name) is not None}
        conditions = [getattr(RecordRow, name) == value for name, value in given.items()]
        project = RecordRow.project
        conditions.append(project == self.project if self.project else project != SHARED)
        if self.updated_before is not None:
            conditions.append(RecordRow.updated < self.updated_before)
        if self.search:
            conditions.append(holds(RecordRow.words, self.search))
        if job := self.job:
            conditions += [RecordRow.target == job.target, RecordRow.kernel.in_(job.keys)]
            conditions += [RecordRow.toolchain == job.toolchain] * bool(job.toolchain)
        return conditions


class Records:
    def __init__(self, database: Database) -> None:
        self._database = database

    def put(self, project: str, records: Sequence[TuningRecord], job: str | None = None) -> int:
        """Keeps those that are new or supersede the stored one, and returns how many."""
        kept = 0
        with self._database.write() as session:
            # In one order, so that two transactions cannot each hold a row that the other needs.
            for record in sorted(records, key=lambda each: [getattr(each, n) for n in _KEY]):
                key = {"project": project} | {name: getattr(record, name) for name in _KEY}
                document = record.model_dump(mode="json")
                facts = {"record": document, "words": record_words(document), "job": job}
                new = self._database.upsert(RecordRow).values(**key, **facts, updated=time.time())
                if session.scalar(new.on_conflict_do_nothing().returning(RecordRow.updated)):
                    kept += 1
                    continue
                row = session.get_one(RecordRow, key, with_for_update=True)
                if record.supersedes(TuningRecord.model_validate(row.record)):
                    session.merge(RecordRow(**key, **facts, updated=time.time()))
                    kept += 1
        return kept

    def applicable(
        self, project: str, target: str, toolchain: str, kernels: Collection[str]
    ) -> list[TuningRecord]:
        """For these kernels, the project's own records and the shared ones."""
        return best_records(
            record
            for owner in (project, SHARED)
            for batch in _batches(sorted(set(kernels)))
            for record in self.find(owner, target, toolchain, batch)
        )

    def find(
        self, project: str, target: str, toolchain: str, kernels: Sequence[str]
    ) -> list[TuningRecord]:
        scope = Selection(project, target, toolchain).conditions()
        query = select(RecordRow.record).where(*scope, RecordRow.kernel.in_(kernels))
        with self._database.read() as session:
            return [TuningRecord.model_validate(record) for record in session.scalars(query)]

    def kernels_of(self, job: JobRow) -> JobKernels:
        with self._database.read() as session:
            built = session.scalar(select(JobRow.kernels).where(JobRow.id == job.id)) or []
            tuned = session.scalars(select(RecordRow.kernel).where(RecordRow.job == job.id))
            return JobKernels(job.target["key"], job.tuning_toolchain, {*built, *tuned})

    def page(self, selection: Selection, limit: int, offset: int = 0) -> list[ListedRecord]:
        return self._list(_in_order(selection).limit(limit).offset(offset))

    def pages(self, selection: Selection) -> Iterator[list[ListedRecord]]:
        """All of them, a few at a time. Those already given may be removed meanwhile."""
        query = first = _in_order(selection).limit(_BATCH)
        while page := self._list(query):
            yield page
            query = first.where(tuple_(*_PRIMARY_KEY) > _primary_key(page[-1]))

    def prune(self, selection: Selection) -> int:
        return sum(map(self.remove, self.pages(selection)))

    def remove(self, records: Sequence[ListedRecord]) -> int:
        with self._database.write() as session:
            for record in records:
                same = zip(_PRIMARY_KEY, _primary_key(record), strict=True)
                session.execute(delete(RecordRow).where(*(key == value for key, value in same)))
        return len(records)

    def share(self, selection: Selection) -> int:
        """Other projects learn nothing of the model or the job."""
        private = {"project", "job", "model"}
        return sum(
            self.put(SHARED, [TuningRecord(**each.model_dump(exclude=private)) for each in page])
            for page in self.pages(selection)
        )

    def check(self) -> None:
        """Raises if a store beside the database cannot be reached."""

    def _list(self, query: Select[RecordRow]) -> list[ListedRecord]:
        with self._database.read() as session:
            rows = session.scalars(query)
            return [ListedRecord(**row.record, project=row.project, job=row.job) for row in rows]


def _in_order(selection: Selection) -> Select[RecordRow]:
    return select(RecordRow).where(*selection.conditions()).order_by(*_PRIMARY_KEY)


def _primary_key(record: ListedRecord) -> tuple[str, ...]:
    return tuple(getattr(record, column.name) for column in _PRIMARY_KEY)


def _batches(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
