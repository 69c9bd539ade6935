"""The database's tables. Times are Unix seconds. A change here needs a migration."""

from __future__ import annotations

from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, MetaData, Text, false
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

Json = dict[str, Any]


class Table(DeclarativeBase):
    metadata = MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_N_name)s"})
    type_annotation_map: ClassVar = {
        str: Text,
        int: BigInteger,
        float: Double,
        Json: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
    }


class JobRow(Table):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "project", "parent", "id"),
        Index(None, "project", "status", "parent", "id"),
        Index(None, "request_key", "status", "id"),
        Index(None, "status", "checked"),
        Index(None, "project", "idempotency_key", unique=True),
    )

    # Ids sort by time, so they also page the list.
    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    name: Mapped[str]
    model: Mapped[str]
    inputs: Mapped[str | None]
    calibration: Mapped[str | None]
    spec: Mapped[Json]
    target: Mapped[Json]
    # Resolved with no worker connected, and again when one claims the job.
    provisional: Mapped[bool] = mapped_column(default=False)
    request_key: Mapped[str]
    # The key again, while this is the one job that compiles it; identical jobs wait for its result.
    # Its own id, for a job that none waits for.
    flight: Mapped[str | None] = mapped_column(index=True, unique=True)
    # Tuning shared among workers: `parts` hidden jobs tune, and then their parent builds.
    parent: Mapped[str] = mapped_column(default="", index=True)
    part: Mapped[int] = mapped_column(default=0)
    parts: Mapped[int] = mapped_column(default=1)

    status: Mapped[str] = mapped_column(default="queued")
    stage: Mapped[str | None]
    progress: Mapped[float] = mapped_column(default=0)
    message: Mapped[str] = mapped_column(default="")
    error: Mapped[Json | None]
    cached: Mapped[bool] = mapped_column(default=False)
    version: Mapped[int] = mapped_column(default=0)
    created: Mapped[float]
    started: Mapped[float | None]
    finished: Mapped[float | None] = mapped_column(index=True)
    checked: Mapped[float]
    sent: Mapped[float]

    attempt: Mapped[int] = mapped_column(default=0)
    interruptions: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    lane: Mapped[str | None]
    heartbeat: Mapped[int] = mapped_column(default=0)
    lease_ends: Mapped[float | None]
    deadline: Mapped[float | None]
    tuned_seconds: Mapped[float] = mapped_column(default=0)
    tuned_trials: Mapped[int] = mapped_column(default=0, server_default="0")
    # The service never opens a model, so it learns this from a worker that lacks PyTorch.
    needs_torch: Mapped[bool] = mapped_column(default=False, server_default=false())

    verification: Mapped[str | None]
    toolchain: Mapped[str | None]
    tuning_toolchain: Mapped[str | None]
    on_target: Mapped[bool] = mapped_column(default=False)
    kernels: Mapped[list[str] | None] = mapped_column(deferred=True)
    records_state: Mapped[str | None]

    # `inspect`: a hidden job that only reads the model, and is removed once it has answered.
    kind: Mapped[str] = mapped_column(default="build", server_default="build")
    labels: Mapped[Json] = mapped_column(default=dict, server_default="{}")
    # What `search.job_words` makes of it.
    words: Mapped[Json] = mapped_column(default=dict, server_default="{}")
    idempotency_key: Mapped[str | None]
    fingerprint: Mapped[str | None]
    webhook: Mapped[Json | None]
    # While a delivery is owed: the time from which it may be tried, once the job has ended.
    webhook_due: Mapped[float | None] = mapped_column(index=True)


def _job_key() -> Mapped[str]:
    return mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)


class EventRow(Table):
    __tablename__ = "events"

    job: Mapped[str] = _job_key()
    version: Mapped[int] = mapped_column(primary_key=True)
    event: Mapped[Json]


class LogRow(Table):
    __tablename__ = "logs"

    job: Mapped[str] = _job_key()
    attempt: Mapped[int] = mapped_column(primary_key=True)
    heartbeat: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


class FileRow(Table):
    """A job's hold on a blob. Names that start with a dot are not offered for download."""

    __tablename__ = "files"
    __table_args__ = (Index(None, "project", "digest"),)

    job: Mapped[str] = _job_key()
    name: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str]
    digest: Mapped[str]
    size: Mapped[int]


class HostCheckRow(Table):
    __tablename__ = "host_checks"

    job: Mapped[str] = _job_key()
    host: Mapped[str] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(primary_key=True)
    received: Mapped[float]
    outcome: Mapped[Json]


class BlobRow(Table):
    __tablename__ = "blobs"

    project: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[int]
    # The row is written before the bytes, so that a crash between the two leaves nothing unlisted.
    stored: Mapped[bool]
    used: Mapped[float] = mapped_column(index=True)


class WorkerRow(Table):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    worker: Mapped[Json]
    seen: Mapped[float]


class RecordRow(Table):
    __tablename__ = "records"

    project: Mapped[str] = mapped_column(primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    toolchain: Mapped[str] = mapped_column(primary_key=True)
    kernel: Mapped[str] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(primary_key=True)
    record: Mapped[Json]
    updated: Mapped[float]
    # The job that tuned it, which may since have been deleted. None if it was imported.
    job: Mapped[str | None] = mapped_column(index=True)
    words: Mapped[str] = mapped_column(server_default="")


class TokenRow(Table):
    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str]
    name: Mapped[str]
    role: Mapped[str]
    project: Mapped[str]
    created: Mapped[float]
    revoked: Mapped[float | None]
