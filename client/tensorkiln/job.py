"""Jobs and workers, as the API shows them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tensorkiln.hardware import Hardware
from tensorkiln.problem import Problem
from tensorkiln.spec import Spec, Strict

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE: tuple[Status, ...] = ("queued", "running")
DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
WorkerId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
LABEL_PATTERN = r"^[^\x00-\x1f]{1,200}$"
Label = Annotated[str, Field(pattern=LABEL_PATTERN)]
# A worker has one slot in each of its lanes, so a short build never waits behind tuning.
Lane = Literal["build", "tune"]


class JobRequest(Strict):
    """A job whose files are already stored as blobs."""

    model: Digest
    spec: Spec
    inputs: Digest | None = None
    name: str = Field("model", max_length=255, description="The model's file name, for reports")


class Job(BaseModel):
    id: str
    status: Status
    stage: str | None = None
    progress: float = Field(0, description="From 0 to 1")
    message: str = ""
    cached: bool = Field(False, description="Answered with another job's build")
    error: Problem | None = None
    waiting: Problem | None = Field(None, description="Why no worker can take a queued job")
    name: str
    model: Digest
    spec: Spec
    target: str = Field(description="The resolved target's name")
    verification: str | None = Field(None, description="The report's `verification.status`")
    attempts: int = 0
    worker: str | None = None
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None

    @property
    def done(self) -> bool:
        return self.status not in ACTIVE


class JobEvent(BaseModel):
    """One step of a job. The last event of every job has a final status."""

    time: datetime
    status: Status
    stage: str | None = None
    progress: float = 0
    message: str = ""
    error: Problem | None = None


class Blob(BaseModel):
    digest: Digest
    size: int


class StoredFile(Blob):
    name: str


class Worker(BaseModel):
    id: WorkerId
    name: Label
    state: Literal["starting", "ready", "draining"]
    hardware: Hardware
    lanes: list[Lane]
    toolchain: dict[str, str]
    tuning_toolchain: Label
    sandbox: str | None = Field(None, description="The confinement that its jobs were seen to get")


class WorkerStatus(Worker):
    seen: datetime
    running: int = Field(description="Jobs in hand")
